"""A process that stands by until an election gives it a seat, or the job ends."""

import contextlib

from torch.distributed import Store

from fabric_pg._elastic.membership import Membership
from fabric_pg._elastic.quorum import Ballot
from fabric_pg._elastic.standby_store import Followers, NextStore, Notice, adopt
from fabric_pg._errors import PeerFailedError
from fabric_pg._network.ports import Address
from fabric_pg._process import clock
from fabric_pg._process.clock import PauseDetector

_PAUSE = 0.04
# After this long without an answer from rank 0, it asks the other ranks.
_SILENCE_SECONDS = 0.5
_SECONDS_BETWEEN_LOOKS = 1.0


class Dismissed(SystemExit):
    """The job has finished without needing this process, which exits with 0."""


def stand_by(membership: Membership, patience: float, store_timeout: float) -> Store | Address:
    """Returns like `Election.hold`. The job counts as gone if no rank has answered for `patience`."""
    own, timer = membership.own, PauseDetector()
    heard_at = looked_at = 0.0
    with (
        contextlib.closing(NextStore(own.address)) as next_store,
        contextlib.closing(Followers(membership, _PAUSE, is_spare=True)) as followers,
    ):
        while True:
            timer.tick()
            now, is_settled = timer.running_time, False
            for peer, follower in followers.items():
                if (notice := follower.notice) is None:
                    continue
                if _read(membership, notice):
                    return next_store.for_generation(membership, notice, store_timeout)
                if clock.now() - follower.heard_at < _SILENCE_SECONDS:
                    heard_at = now
                    is_current = notice.generation == membership.generation and notice.port is not None
                    is_settled |= is_current and peer == membership.members[0]
            ballot = Ballot(membership.generation, [], [], [], 1, False, next_store.port, [], True, own)
            followers.follow(membership.members[:1] if is_settled else membership.members, now, lambda _: True, ballot)
            if now - max(heard_at, looked_at) > _SECONDS_BETWEEN_LOOKS:
                looked_at = now
                _require_job(membership, now - heard_at > patience)
            clock.sleep(_PAUSE)


def _read(membership: Membership, notice: Notice) -> bool:
    """Returns whether it gives this process a seat."""
    if notice.generation < membership.generation:
        return False
    if notice.refusal is not None:
        if notice.refusal.reason == "finished":
            raise Dismissed(0)
        why = notice.refusal.detail if notice.refusal.reason == "failed" else "its ranks could not recover."
        raise PeerFailedError(f"The job has ended while this process stood by as a spare: {why}", op="recover")
    if notice.generation > membership.generation and notice.port is not None:
        adopt(membership, notice)
    return membership.is_seated


def _require_job(membership: Membership, is_overdue: bool) -> None:
    """A rank that is alive on this host may only be busy."""
    local = [id_ for id_ in membership.members if id_ in membership.processes.local_pids]
    if len(membership.processes.exited(local)) == len(local) and (is_overdue or local == membership.members):
        message = "The job has ended while this process stood by as a spare: all its ranks are gone."
        raise PeerFailedError(message, ranks=range(len(membership.members)), op="recover")
