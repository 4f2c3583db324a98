"""How the survivors agree on who is left.

The job's store may be gone, so they meet in a standby store. A rank opens its own unless it finds that of a lower rank
open, and submits its ballot only to lower ranks. So the lowest survivor gets all ballots, and decides as the leader.
"""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from torch.distributed import Store

from fabric_pg._c10d.stores import serve_store
from fabric_pg._diagnosis.messages import describe_ranks
from fabric_pg._elastic import quorum
from fabric_pg._elastic.membership import Membership
from fabric_pg._elastic.quorum import Ballot, Count
from fabric_pg._elastic.recovery_clock import RecoveryClock
from fabric_pg._elastic.standby_store import Follower, Leader, Notice, Refusal
from fabric_pg._errors import PeerFailedError
from fabric_pg._network.ports import Address, listen
from fabric_pg._process import clock
from fabric_pg._process.clock import Deadline

_PAUSE = 0.003
# Larger jobs pause for longer, so that the leader gets no more requests than from this many ranks.
_RANKS_AT_FULL_RATE = 16
# Time for a lower rank to open its store first, and for the others to find a new one.
_GRACE_SECONDS = 1.0
# How many ranks one follows at a time.
_WINDOW = 8


class StopRequested(Exception):
    """Some survivor would rather stop than continue."""


class Rules(NamedTuple):
    """The conditions of one recovery."""

    min_ranks: int
    timeout: float
    # After this long without an answer, a leader counts as frozen.
    patience: float
    # For the store of the next generation.
    store_timeout: float
    wants_to_stop: Callable[[], bool]
    # Raises `ValueError` for a number of ranks with which the job cannot run.
    require_fit: Callable[[int], object]


class Election:
    """One rank's part in an election. `hold` may be called again, if the generation that it chose fails to open."""

    def __init__(self, membership: Membership, timer: RecoveryClock, rules: Rules) -> None:
        self._membership = membership
        self._timer = timer
        self._rules = rules
        self._pause = _PAUSE * max(len(membership.members) / _RANKS_AT_FULL_RATE, 1)
        self._leader: Leader | None = None
        self._followers: dict[int, Follower] = {}
        self._suspects: set[int] = set()
        self._waited = 0.0
        self._leading_since = 0.0
        self._was_sure = timer.can_confirm_deaths

    def hold(self, suspects: Iterable[int]) -> Store | Address:
        """Adopt the next generation. Returns its store on the rank that hosts it, and else its address."""
        self._suspects, self._waited, start = set(suspects), 0.0, self._timer.running_time
        try:
            while (outcome := self._step()) is None:
                clock.sleep(self._pause)
                self._waited = self._timer.running_time - start
            return outcome
        finally:
            self._stop_following(but=())

    def close(self) -> None:
        if self._leader is not None:
            self._leader.close()

    def _step(self) -> Store | Address | None:
        membership, own_id = self._membership, self._membership.own_id
        exited = membership.processes.exited(membership.known)
        if is_sure := self._timer.can_confirm_deaths:
            membership.note_deaths(exited)
        leaders = []
        for peer, follower in sorted(self._followers.items()):
            if follower.is_lost:
                self._suspects.add(peer)
            if (notice := follower.notice) is None:
                continue
            if (address := self._read_notice(peer, notice)) is not None:
                return address
            if notice.ballot_key is None:
                continue
            if clock.now() - follower.heard_at > self._rules.patience:
                self._suspects.add(peer)
            elif peer < own_id:
                leaders.append(peer)
        ballot = self._ballot(exited)
        others = [peer for peer in membership.members if peer != own_id and peer not in exited]
        lower = [peer for peer in others if peer < own_id]
        if leaders:
            self._follow([leaders[0], *(peer for peer in lower if peer < leaders[0])], ballot)
            self._step_down()
            return None
        # A higher rank may know that the job has continued without this one.
        self._follow(others if self._waited > _GRACE_SECONDS or not is_sure else lower, ballot)
        if self._waited < _GRACE_SECONDS and not (self._timer.can_confirm_deaths and self._suspects.issuperset(lower)):
            return None
        return self._lead(ballot, exited)

    def _read_notice(self, peer: int, notice: Notice) -> Address | None:
        membership = self._membership
        if membership.own_id not in notice.members:
            membership.leave()
            message = f"The job has continued without {self._describe([membership.own_id])}, which it took for lost."
            raise PeerFailedError(message, ranks=membership.ranks_of([membership.own_id]), op="recover")
        if notice.refusal is not None:
            raise self._error_for(notice.refusal)
        if notice.generation <= membership.generation or notice.port is None:
            return None
        self._step_down()
        membership.adopt(notice.generation, notice.members)
        return Address(membership.known[peer].address.host, notice.port)

    def _ballot(self, exited: list[int]) -> Ballot:
        membership, rules = self._membership, self._rules
        memberships = membership.unconfirmed | {frozenset(membership.members)}
        dead, suspects = sorted(membership.dead), sorted(self._suspects.union(exited))
        return Ballot(membership.generation, memberships, dead, suspects, rules.min_ranks, rules.wants_to_stop())

    def _follow(self, peers: list[int], ballot: Ballot) -> None:
        """The first few all the time, and the rest in turns."""
        membership, rest = self._membership, peers[_WINDOW:]
        start = int(self._waited / _GRACE_SECONDS) * _WINDOW % len(rest) if rest else 0
        chosen = [*peers[:_WINDOW], *(rest * 2)[start : start + _WINDOW]]
        self._stop_following(but=chosen)
        for peer in chosen:
            if peer not in self._followers:
                address = membership.known[peer].address
                self._followers[peer] = Follower(address, membership.token, membership.own_id, self._pause)
            self._followers[peer].vote(ballot if peer < membership.own_id else None)

    def _stop_following(self, but: Iterable[int]) -> None:
        dropped = [self._followers.pop(peer) for peer in self._followers.keys() - set(but)]
        for follower in dropped:
            follower.stop()
        # One that waits for a frozen rank is left behind.
        deadline = Deadline(10 * _PAUSE)
        for follower in dropped:
            follower.task.poll(deadline.remaining)

    def _step_down(self) -> None:
        if self._leader is not None and self._leader.notice.ballot_key is not None:
            self._leader.announce(self._leader.notice._replace(ballot_key=None))

    def _lead(self, own: Ballot, exited: list[int]) -> Store | None:
        membership, members = self._membership, frozenset(self._membership.members)
        address = membership.known[membership.own_id].address
        leader = self._leader = self._leader or Leader(address, membership.token)
        if leader.notice.ballot_key is None:
            leader.take_ballots(Notice(membership.generation, members))
            self._leading_since = self._waited
        ballots = {peer: ballot for peer, ballot in leader.ballots().items() if peer in members}
        ballots[membership.own_id] = own
        count = quorum.count(ballots, members, exited)
        is_overdue = self._waited > max(self._rules.timeout, self._leading_since + _GRACE_SECONDS)
        refusal = self._find_refusal(count, ballots.values())
        could_change = refusal is not None and refusal.reason != "stop" and count.missing
        if not is_overdue and (count.expected or could_change):
            return None
        if refusal is not None:
            if not (count.has_quorum or self._was_sure):
                membership.leave()
            leader.announce(leader.notice._replace(ballot_key=None, refusal=refusal))
            Deadline(_GRACE_SECONDS).poll_until(lambda: leader.count_readers_of_refusal() >= len(count.present) - 1)
            raise self._error_for(refusal)
        listener = listen(address._replace(port=0))
        generation, port = max(ballot.generation for ballot in ballots.values()) + 1, listener.getsockname()[1]
        store = serve_store(listener, self._rules.store_timeout)
        membership.adopt(generation, count.present)
        leader.announce(Notice(generation, frozenset(count.present), port))
        return store

    def _find_refusal(self, count: Count, ballots: Collection[Ballot]) -> Refusal | None:
        lost = sorted(set(self._membership.members) - set(count.present))
        if any(ballot.wants_to_stop for ballot in ballots):
            return Refusal("stop", [])
        if not count.has_quorum:
            return Refusal("no quorum" if self._was_sure else "leader unsure", lost, self._membership.own_id)
        if len(count.present) < (min_ranks := max(ballot.min_ranks for ballot in ballots)):
            return Refusal("too few", lost, min_ranks)
        try:
            self._rules.require_fit(len(count.present))
        except ValueError as misfit:
            return Refusal("misfit", lost, str(misfit))
        return None

    def _error_for(self, refusal: Refusal) -> Exception:
        size, lost = len(self._membership.members), self._membership.ranks_of(refusal.lost)
        title = f"The job cannot continue without {self._describe(refusal.lost)}" if lost else "The job cannot continue"
        left = size - len(lost)
        match refusal.reason:
            case "stop":
                return StopRequested()
            case "misfit":
                return ValueError(f"{title}: {refusal.detail}")
            case "too few":
                message = f"{title}: `min_ranks` is {refusal.detail}, and {left} {'is' if left == 1 else 'are'} left."
            case "no quorum":
                message = (
                    f"{title}: {left} of {size} ranks are no majority, and those that are missing are not known to be "
                    "dead, so they may be continuing by themselves."
                )
            case "leader unsure":
                leader = self._describe([int(refusal.detail)])
                message = f"{leader} was paused or late, and finds no majority. The job may have continued without it."
        return PeerFailedError(message, ranks=lost, op="recover")

    def _describe(self, ids: Iterable[int]) -> str:
        membership = self._membership
        return describe_ranks(membership.ranks_of(ids), membership.processes.renumbered(membership.members))
