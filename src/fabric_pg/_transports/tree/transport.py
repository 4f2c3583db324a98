"""The transport of a group whose members do not all share memory."""

import functools
from collections.abc import Callable, Generator, Sequence

from fabric_pg._transports.check import raise_disagreement
from fabric_pg._transports.gloo.mesh import Mesh
from fabric_pg._transports.p2p.channel import Channel
from fabric_pg._transports.protocol import (
    BrokenConnectionError,
    Call,
    Capabilities,
    MultiStepTransfer,
    Request,
    Steps,
    Transfer,
)
from fabric_pg._transports.tree.envelopes import Envelope, Envelopes, Verdict
from fabric_pg._transports.tree.shape import Hosts, place_of
from fabric_pg._transports.tree.two_levels import TwoLevels


class TreeTransport:
    """Every call begins with envelopes on a tree. Data that does not fit then moves in two levels, or on the mesh."""

    capabilities = Capabilities()

    def __init__(
        self, name: str, channel: Channel, hosts: Hosts, is_checked: bool, mesh: Mesh, two_levels: TwoLevels | None
    ) -> None:
        self.name = name
        self._channel = channel
        self._mesh = mesh
        self._two_levels = two_levels
        ranks = channel.ranks
        member = ranks.index(channel.rank)
        place = place_of(member, hosts)
        above = place.parent if place.twin is None else place.twin
        self._above = [] if above is None else [ranks[above]]
        self._children = [ranks[child] for child in place.children]
        # None unless it has a twin.
        self._is_first_twin = None if place.twin is None else member < place.twin
        self._envelopes = Envelopes(member, len(ranks), is_checked)
        channel.mailbox.connect_to([*self._above, *self._children])

    def start(self, request: Request, call: Call, seconds: float) -> Transfer:
        return MultiStepTransfer(self._collective(request, call, seconds))

    def abort(self) -> None:
        self._channel.close()
        self._mesh.abort()
        if self._two_levels is not None:
            self._two_levels.abort()

    def close(self) -> None:
        self._channel.close()
        self._mesh.close()
        if self._two_levels is not None:
            self._two_levels.close()

    def _collective(self, request: Request, call: Call, seconds: float) -> Steps:
        envelopes = self._envelopes
        answer = yield from self._combine(envelopes.seal(call, request), request)
        verdict = envelopes.open(request, answer)
        if verdict == Verdict.DISAGREED:
            compare = functools.partial(self._collective, call=Call("compare"), seconds=seconds)
            yield from raise_disagreement(call, len(self._channel.ranks), compare)
        elif verdict == Verdict.AGREED:
            two_levels = self._two_levels
            yield from (two_levels if two_levels and two_levels.takes(request) else self._mesh).move(request, seconds)

    def _combine(self, own: Envelope, request: Request) -> Generator[Transfer, None, Envelope]:
        """Every member gets the same bytes: one has made them, or two from the same parts in the same order."""
        channel, above, children = self._channel, self._above, self._children
        merge = functools.partial(self._envelopes.merge, request)
        if children:
            yield _Neighbours(channel, children, channel.has_note)
            own = merge([own, *map(channel.take_note, children)])
        if above:
            channel.send_note(above, own)
            yield _Neighbours(channel, above, channel.has_note)
            theirs = channel.take_note(above[0])
            if self._is_first_twin is None:
                own = theirs
            else:
                own = merge([own, theirs] if self._is_first_twin else [theirs, own])
        if children:
            has_left = channel.send_note(children, self._envelopes.for_children(request, own))
            yield _Neighbours(channel, children, has_left)
        return own


class _Neighbours:
    """A wait until something holds for each of some ranks."""

    def __init__(self, channel: Channel, ranks: Sequence[int], holds: Callable[[int], bool]) -> None:
        self.peers = ranks
        self._channel = channel
        self._holds = holds
        self._problem = ""

    def is_ready(self) -> bool:
        missing = []
        for rank in self.peers:
            # In this order: a rank may send its note and go.
            problem = self._channel.why_gone(rank)
            if not self._holds(rank):
                missing.append(rank)
                self._problem = self._problem or problem
        self.peers = missing
        return not missing or bool(self._problem)

    def poll(self, seconds: float) -> bool:
        if not self.is_ready():
            self._channel.mailbox.wait(self, seconds)
        if self._problem:
            raise BrokenConnectionError(self._problem)
        return not self.peers
