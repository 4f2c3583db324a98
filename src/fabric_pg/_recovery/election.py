"""How the survivors agree on who is left.

The job's store may be gone, so they meet in a standby store. A rank opens its own unless it finds that of a lower rank
open, and hands its ballot only to lower ranks. So the lowest that has come gets all ballots, and decides.
"""

import time
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from torch.distributed import Store

from fabric_pg import _compat
from fabric_pg._errors import PeerFailedError
from fabric_pg._network import standby
from fabric_pg._recovery import quorum
from fabric_pg._recovery.chair import Chair, Contact, Notice, Refusal
from fabric_pg._recovery.lineage import Lineage
from fabric_pg._recovery.quorum import Ballot, Count
from fabric_pg._recovery.witness import Witness
from fabric_pg._threads import Deadline

_PAUSE = 0.003
# Larger jobs pause for longer, so that the chair sees no more requests than from this many ranks.
_RANKS_AT_FULL_RATE = 16
# Time for a lower rank to open its store first, and for the others to find a new one.
_COURTESY_SECONDS = 1.0
# How many ranks one asks at a time.
_WINDOW = 8


class StopRequested(Exception):
    """Some survivor would rather stop than go on."""


class Terms(NamedTuple):
    min_ranks: int
    timeout: float
    # After this long without an answer, a chair counts as frozen.
    patience: float
    # For the store of the next generation.
    store_timeout: float
    wants_to_stop: Callable[[], bool]
    # Raises `ValueError` for a number of ranks with which the job cannot run.
    require_fit: Callable[[int], object]


class Election:
    """`hold` may be called again, if the generation that it has chosen fails to open."""

    def __init__(self, lineage: Lineage, witness: Witness, terms: Terms) -> None:
        self._chair: Chair | None = None
        self._lineage = lineage
        self._witness = witness
        self._terms = terms
        self._pause = _PAUSE * max(len(lineage.members) / _RANKS_AT_FULL_RATE, 1)
        self._contacts: dict[int, Contact] = {}
        self._suspects: set[int] = set()
        self._waited = 0.0
        self._chaired_since = 0.0
        self._was_sure = witness.is_sure

    def hold(self, suspects: Iterable[int]) -> Store | standby.Address:
        """Adopt the next generation. Returns its store on the rank that hosts that, and else where it is."""
        self._suspects, self._waited, start = set(suspects), 0.0, self._witness.clock()
        try:
            while (outcome := self._take_turn()) is None:
                time.sleep(self._pause)
                self._waited = self._witness.clock() - start
            return outcome
        finally:
            self._keep_contacts(())

    def close(self) -> None:
        if self._chair is not None:
            self._chair.close()

    def _take_turn(self) -> Store | standby.Address | None:
        lineage = self._lineage
        ended = lineage.roster.ended(lineage.addresses)
        if self._witness.is_sure:
            lineage.note_deaths(ended)
        open_chairs = []
        for peer, contact in sorted(self._contacts.items()):
            if contact.is_lost:
                self._suspects.add(peer)
            if (notice := contact.notice) is None:
                continue
            if (address := self._heed(peer, notice)) is not None:
                return address
            if notice.meeting is None:
                continue
            if time.monotonic() - contact.heard_at > self._terms.patience:
                self._suspects.add(peer)
            elif peer < lineage.own_id:
                open_chairs.append(peer)
        ballot = self._ballot(ended)
        others = [peer for peer in lineage.members if peer != lineage.own_id and peer not in ended]
        lower = [peer for peer in others if peer < lineage.own_id]
        if open_chairs:
            self._ask([open_chairs[0], *(peer for peer in lower if peer < open_chairs[0])], ballot)
            self._close_meeting()
            return None
        # A higher rank may have word that the job has gone on without this one.
        self._ask(others if self._waited > _COURTESY_SECONDS or not self._witness.is_sure else lower, ballot)
        if self._waited < _COURTESY_SECONDS and not (self._witness.is_sure and self._suspects.issuperset(lower)):
            return None
        return self._preside(ballot, ended)

    def _heed(self, peer: int, notice: Notice) -> standby.Address | None:
        lineage = self._lineage
        if lineage.own_id in notice.lost:
            lineage.is_left_out = True
            message = f"The job has gone on without {self._describe([lineage.own_id])}, which it took for lost."
            raise PeerFailedError(message, ranks=self._ranks([lineage.own_id]), op="recover")
        if notice.refusal is not None:
            raise self._error_for(notice.refusal)
        if notice.generation <= lineage.generation or notice.port is None:
            return None
        self._close_meeting()
        lineage.adopt(notice.generation, notice.lost)
        return standby.Address(lineage.addresses[peer].host, notice.port)

    def _ballot(self, ended: list[int]) -> Ballot:
        lineage, terms = self._lineage, self._terms
        dead, suspects = sorted(lineage.dead), sorted(self._suspects.union(ended))
        return Ballot(lineage.generation, lineage.memberships, dead, suspects, terms.min_ranks, terms.wants_to_stop())

    def _ask(self, peers: list[int], ballot: Ballot) -> None:
        """The first few all the time, and the rest in turns."""
        lineage, rest = self._lineage, peers[_WINDOW:]
        start = int(self._waited / _COURTESY_SECONDS) * _WINDOW % len(rest) if rest else 0
        self._keep_contacts(chosen := [*peers[:_WINDOW], *(rest * 2)[start : start + _WINDOW]])
        for peer in chosen:
            if peer not in self._contacts:
                self._contacts[peer] = Contact(lineage.addresses[peer], lineage.token, lineage.own_id, self._pause)
            self._contacts[peer].ballot = ballot if peer < lineage.own_id else None

    def _keep_contacts(self, peers: Iterable[int]) -> None:
        dropped = [self._contacts.pop(peer) for peer in self._contacts.keys() - set(peers)]
        for contact in dropped:
            contact.stop()
        # One that waits for a frozen rank is left behind.
        deadline = Deadline(10 * _PAUSE)
        for contact in dropped:
            contact.task.poll(deadline.remaining)

    def _close_meeting(self) -> None:
        if self._chair is not None and self._chair.notice.meeting is not None:
            self._chair.announce(self._chair.notice._replace(meeting=None))

    def _preside(self, own: Ballot, ended: list[int]) -> Store | None:
        lineage, terms = self._lineage, self._terms
        address = lineage.addresses[lineage.own_id]
        chair = self._chair = self._chair or Chair(address, lineage.token)
        if chair.notice.meeting is None:
            chair.open_meeting(Notice(lineage.generation, lineage.memberships[-1]))
            self._chaired_since = self._waited
        members = set(lineage.members)
        ballots = {peer: it for peer, it in chair.ballots().items() if peer in members} | {lineage.own_id: own}
        count = quorum.count(ballots, members, ended, len(lineage.addresses))
        is_overdue = self._waited > max(terms.timeout, self._chaired_since + _COURTESY_SECONDS)
        refusal = self._find_objection(count, ballots.values())
        could_change = refusal is not None and refusal.reason != "stop" and count.missing
        if not is_overdue and (count.expected or could_change):
            return None
        if refusal is not None:
            lineage.is_left_out = not (count.has_quorum or self._was_sure)
            chair.announce(chair.notice._replace(meeting=None, refusal=refusal))
            Deadline(_COURTESY_SECONDS).poll_until(lambda: chair.readers_of_refusal() >= len(count.present) - 1)
            raise self._error_for(refusal)
        listener = standby.listen(address._replace(port=0))
        generation, port = max(it.generation for it in ballots.values()) + 1, listener.getsockname()[1]
        store = _compat.serve_store(listener, terms.store_timeout)
        lineage.adopt(generation, lineage.without(count.present))
        chair.announce(Notice(generation, lineage.memberships[-1], port))
        return store

    def _find_objection(self, count: Count, ballots: Collection[Ballot]) -> Refusal | None:
        members, size = self._lineage.members, len(count.present)
        lost = sorted(set(members) - set(count.present))
        prefix = "The job cannot go on" + (f" without {self._describe(lost)}" if lost else "")
        if any(ballot.wants_to_stop for ballot in ballots):
            return Refusal("stop", "", [])
        if not (count.has_quorum or self._was_sure):
            who = self._describe([self._lineage.own_id])
            return Refusal(
                "too few",
                f"{who} was suspended or late, and finds no majority. The job may have gone on without it.",
                lost,
            )
        if not count.has_quorum:
            problem = (
                f"{size} of {len(members)} ranks are no majority, and those that are missing are not known to be dead, "
                "so they may be going on by themselves."
            )
            return Refusal("too few", f"{prefix}: {problem}", lost)
        if size < (needed := max(ballot.min_ranks for ballot in ballots)):
            return Refusal(
                "too few", f"{prefix}: `min_ranks` is {needed}, and {size} {'is' if size == 1 else 'are'} left.", lost
            )
        try:
            self._terms.require_fit(size)
        except ValueError as misfit:
            return Refusal("misfit", f"{prefix}: {misfit}", lost)
        return None

    def _error_for(self, refusal: Refusal) -> Exception:
        if refusal.reason == "too few":
            return PeerFailedError(refusal.message, ranks=self._ranks(refusal.lost), op="recover")
        return StopRequested() if refusal.reason == "stop" else ValueError(refusal.message)

    def _ranks(self, ids: Iterable[int]) -> list[int]:
        wanted = set(ids)
        return [rank for rank, peer in enumerate(self._lineage.members) if peer in wanted]

    def _describe(self, ids: Iterable[int]) -> str:
        lineage = self._lineage
        return lineage.roster.renumbered(lineage.members).describe(self._ranks(ids))
