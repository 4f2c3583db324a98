"""How the survivors agree on who is left.

The job's store may be gone, so they meet in a standby store. A rank opens its own unless it finds that of a lower rank
open, and submits its ballot only to lower ranks. So the lowest survivor gets all ballots, and decides as the leader.
"""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from torch.distributed import Store

from fabric_pg._control.plane import tick_of
from fabric_pg._diagnosis.messages import describe_ranks
from fabric_pg._elastic import quorum
from fabric_pg._elastic.membership import Member, Membership
from fabric_pg._elastic.quorum import Ballot, Count
from fabric_pg._elastic.recovery_clock import RecoveryClock
from fabric_pg._elastic.seating import Rows, Seats, occupants, reseat
from fabric_pg._elastic.standby_store import Followers, Leader, NextStore, Notice, Refusal, adopt
from fabric_pg._errors import PeerFailedError
from fabric_pg._network.ports import Address
from fabric_pg._process import clock
from fabric_pg._process.clock import Deadline

_PAUSE = 0.003
# Larger jobs pause for longer, so that the leader gets no more requests than from this many ranks.
_RANKS_AT_FULL_RATE = 16
# Time for a lower rank to open its store first, and for the others to find a new one.
_GRACE_SECONDS = 1.0
# For a spare that is needed. It may have died unseen.
_SPARE_SECONDS = 5.0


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
    rows: Rows
    # Says why so many ranks are too few for one row.
    explain_misfit: Callable[[int], str]


class Election:
    """One rank's part in an election. `hold` may be called again, if the generation that it chose fails to open."""

    def __init__(self, membership: Membership, timer: RecoveryClock, rules: Rules, leader: Leader | None) -> None:
        """`leader` is this rank's standby store, if that is still open from the last recovery."""
        self._membership = membership
        self._timer = timer
        self._rules = rules
        self._pause = _PAUSE * max(len(membership.members) / _RANKS_AT_FULL_RATE, 1)
        # The ranks hear of a failure up to a tick apart.
        self._grace = max(_GRACE_SECONDS, 3 * tick_of(len(membership.members)))
        self._leader = leader
        self._followers = Followers(membership, self._pause)
        self._port = 0
        self._suspects: set[int] = set()
        self._waited = 0.0
        self._leading_since = 0.0
        self._was_sure = timer.can_confirm_deaths

    def hold(self, suspects: Iterable[int]) -> Store | Address:
        """Adopt the next generation. Returns its store on the rank that hosts it, and else its address."""
        membership = self._membership
        self._suspects, self._waited, start = set(suspects), 0.0, self._timer.running_time
        next_store = NextStore(membership.own.address)
        with contextlib.closing(next_store), contextlib.closing(self._followers):
            self._port = next_store.port
            while (decision := self._step()) is None:
                clock.sleep(self._pause)
                self._waited = self._timer.running_time - start
            return next_store.for_generation(membership, decision, self._rules.store_timeout)

    def take_leader(self) -> Leader | None:
        """This rank's standby store, if it has opened one. The caller closes it."""
        leader, self._leader = self._leader, None
        return leader

    def close(self) -> None:
        if leader := self.take_leader():
            leader.close()

    def _step(self) -> Notice | None:
        membership, own_id = self._membership, self._membership.own_id
        exited = membership.processes.exited(membership.known)
        if is_sure := self._timer.can_confirm_deaths:
            membership.note_deaths(exited)
        leaders = []
        for peer, follower in self._followers.items():
            if follower.is_lost:
                self._suspects.add(peer)
            if (notice := follower.notice) is None:
                continue
            if self._adopt_if_decided(notice):
                return notice
            if notice.ballot_key is None:
                continue
            if clock.now() - follower.heard_at > self._rules.patience:
                self._suspects.add(peer)
            elif peer < own_id:
                leaders.append(peer)
        ballot = self._ballot(exited)
        others = [peer for peer in sorted(membership.members) if peer != own_id and peer not in exited]
        lower = [peer for peer in others if peer < own_id]
        if leaders:
            self._follow([leaders[0], *(peer for peer in lower if peer < leaders[0])], ballot)
            self._step_down()
            return None
        if self._waited > self._grace or not is_sure:
            # A higher rank may know that the job has continued without this one.
            self._follow(others, ballot)
        else:
            likeliest = next((index for index, peer in enumerate(lower) if peer not in self._suspects), len(lower))
            self._follow(lower[likeliest : likeliest + 1] if len(lower) > _RANKS_AT_FULL_RATE else lower, ballot)
        if self._waited < self._grace and not (self._timer.can_confirm_deaths and self._suspects.issuperset(lower)):
            return None
        return self._lead(ballot, exited)

    def _adopt_if_decided(self, notice: Notice) -> bool:
        membership = self._membership
        is_named = membership.own_id in notice.seats or membership.own_id in notice.spares
        if not is_named and notice.generation >= membership.generation:
            membership.leave()
            message = f"The job has continued without {self._describe([membership.own_id])}, which it took for lost."
            raise PeerFailedError(message, ranks=membership.ranks_of([membership.own_id]), op="recover")
        if notice.refusal is not None:
            raise self._error_for(notice.refusal)
        if notice.generation <= membership.generation or notice.port is None:
            return False
        self._step_down()
        adopt(membership, notice)
        return True

    def _ballot(self, exited: list[int]) -> Ballot:
        membership, rules = self._membership, self._rules
        memberships = membership.unconfirmed | {frozenset(membership.members)}
        dead, suspects = sorted(membership.dead), sorted(self._suspects.union(exited))
        limits, own = (rules.min_ranks, rules.wants_to_stop()), membership.own
        spares = sorted(membership.spares)
        return Ballot(membership.generation, memberships, dead, suspects, *limits, self._port, spares, False, own)

    def _follow(self, peers: list[int], ballot: Ballot) -> None:
        self._followers.follow(peers, self._waited, lambda peer: peer < self._membership.own_id, ballot)

    def _step_down(self) -> None:
        if self._leader is not None and self._leader.notice.ballot_key is not None:
            self._leader.announce(self._leader.notice._replace(ballot_key=None))

    def _lead(self, own: Ballot, exited: list[int]) -> Notice | None:
        membership, members = self._membership, frozenset(self._membership.members)
        leader = self._leader = self._leader or Leader(membership.own.address, membership.charter.token)
        if leader.notice.ballot_key is None:
            leader.take_ballots(Notice.of(membership))
            self._leading_since = self._waited
        received = leader.ballots() | {membership.own_id: own}
        ballots = {peer: ballot for peer, ballot in received.items() if peer in members}
        count = quorum.count(ballots, members, exited)
        spares, silent_spares = self._find_spares(received, exited)
        seats = reseat(membership.seats, count.present, spares, self._rules.rows, membership.charter.launched)
        is_overdue = self._waited > max(self._rules.timeout, self._leading_since + self._grace)
        refusal = self._find_refusal(count, ballots.values(), seats)
        could_change = refusal is not None and refusal.reason != "stop" and count.missing
        if not is_overdue and (count.expected or could_change):
            return None
        if None in seats and silent_spares:
            if self._waited < self._leading_since + _SPARE_SECONDS:
                return None
            silent_spares = set()
        if refusal is not None:
            if not (count.has_quorum or self._was_sure):
                membership.leave()
            leader.announce(leader.notice._replace(ballot_key=None, refusal=refusal))
            readers = len(count.present) + len(spares) - 1
            Deadline(_GRACE_SECONDS).poll_until(lambda: leader.count_readers_of_refusal() >= readers)
            raise self._error_for(refusal)
        generation = max(ballot.generation for ballot in received.values()) + 1
        membership.adopt(generation, seats, spares.union(count.present, silent_spares).difference(seats))
        leader.announce(Notice.of(membership, received[membership.members[0]].port))
        return leader.notice

    def _find_spares(self, ballots: Mapping[int, Ballot], exited: list[int]) -> tuple[set[int], set[int]]:
        """Those that have voted, and those that may yet. Another leader may have given one a seat in vain."""
        membership = self._membership
        others = ballots.keys() - set(membership.members)
        voters = {peer for peer in others if ballots[peer].is_spare or ballots[peer].generation > membership.generation}
        membership.meet({peer: Member.decode(ballots[peer].sender) for peer in voters})
        known = {peer for ballot in ballots.values() for peer in ballot.spares}
        return voters.difference(exited), known.difference(voters, exited, membership.members)

    def _find_refusal(self, count: Count, ballots: Collection[Ballot], seats: Seats) -> Refusal | None:
        lost, size = sorted(set(self._membership.members) - set(count.present)), len(occupants(seats))
        if any(ballot.wants_to_stop for ballot in ballots):
            return Refusal("stop", [])
        if not count.has_quorum:
            return Refusal("no quorum" if self._was_sure else "leader unsure", lost, self._membership.own_id)
        min_ranks = max(ballot.min_ranks for ballot in ballots)
        if (size or len(count.present)) < min_ranks:
            return Refusal("too few", lost, min_ranks)
        return None if size else Refusal("misfit", lost, self._rules.explain_misfit(len(count.present)))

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
                if left >= int(refusal.detail):
                    message += " They fill too few whole rows of the mesh."
            case "no quorum":
                message = (
                    f"{title}: {left} of {size} ranks are no majority, and those that are missing are not known to be "
                    "dead, so they may be continuing by themselves."
                )
            case _:
                leader = self._describe([int(refusal.detail)])
                message = f"{leader} was paused or late, and finds no majority. The job may have continued without it."
        return PeerFailedError(message, ranks=lost, op="recover")

    def _describe(self, ids: Iterable[int]) -> str:
        membership = self._membership
        return describe_ranks(membership.ranks_of(ids), membership.processes.renumbered(membership.members))
