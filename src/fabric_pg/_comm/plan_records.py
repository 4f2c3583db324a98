"""What is kept of a plan so that it can run again on other tensors, also on those of another shape."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fabric_pg._comm.members import Members
from fabric_pg._comm.plan import Finish, Plan
from fabric_pg._transports.p2p.channel import label_of
from fabric_pg._transports.protocol import Call, spec
from fabric_pg._transports.shm.transport import Layout, ShmTransport

_MOST_RECORDS = 1024

# A call's planner and arguments, with a dtype and a shape in place of each tensor.
Key = tuple[Hashable, ...]


class Route(NamedTuple):
    """Where a message goes, or from where it may come."""

    is_send: bool
    # Global ranks.
    peers: tuple[int, ...]
    tag: int


class Record(NamedTuple):
    """The C module reads the first four. Tensors are numbered in the order of the arguments."""

    # That of a collective for shared memory, or the label of a message.
    script: Any
    written: tuple[int, ...]
    # The argument that the call returns.
    result: int | None
    nbytes: int
    call: Call
    seconds: float
    movement: Layout | Route


class Records:
    """One group's. Only a plan that works on the caller's own memory gets a record."""

    def __init__(self, members: Members, transport: ShmTransport | None) -> None:
        """Without a `transport`, it takes only messages."""
        self.by_key: dict[Key, Record] = {}
        self._members = members
        self._transport = transport
        # By a key without its shapes: a record whose tensors are all alike, and the spec and length of one.
        self._templates: dict[Key, tuple[Record, str, int]] = {}

    def add(
        self, key: Key, tensors: Sequence[Tensor], arguments: Sequence[Any], plan: Plan[Any], seconds: float
    ) -> None:
        finish, request = plan.finish, plan.request
        if plan.after is not None or not isinstance(finish, Finish) or finish.copies:
            return
        if key in self.by_key or any(map(Tensor.is_complex, tensors)):
            return
        lengths = tuple(tensor.nbytes for tensor in tensors)
        places = {tensor.data_ptr(): index for index, tensor in enumerate(tensors) if lengths[index]}
        pieces = [piece for side in (request.sends, request.receives) for piece in side.values() if piece.nbytes]
        # Of two arguments at one address, it is not known which a piece is.
        if len(places) < sum(map(bool, lengths)) or not all(piece.data_ptr() in places for piece in pieces):
            return
        movement: Layout | Route
        if request.is_p2p:
            peers = tuple(self._members.ranks[member] for member in request.sends or request.receives)
            movement = Route(request.kind == "send", peers, request.tag)
        else:
            movement = Layout.of(request, self._members.size, lambda piece: places.get(piece.data_ptr(), 0))
        outputs = set(map(id, finish.outputs))
        written = tuple(index for index, tensor in enumerate(tensors) if id(tensor) in outputs)
        result = None if finish.result is None else [argument is finish.result for argument in arguments].index(True)
        script = self._script(movement, plan.call, request.nbytes)
        record = Record(script, written, result, request.nbytes, plan.call, seconds, movement)
        _keep(self.by_key, key, record)
        if (general := _without_shapes(key)) is not None and lengths[0]:
            _keep(self._templates, general, (record, spec(tensors[0]), lengths[0]))

    def resize(self, key: Key, tensors: Sequence[Tensor]) -> Record | None:
        """Of dense tensors that all have one shape, validation cares only that this is so."""
        if (general := _without_shapes(key)) is None or (template := self._templates.get(general)) is None:
            return None
        (_, written, result, nbytes, call, seconds, movement), old, old_length = template
        if not (length := tensors[0].nbytes):
            return None
        call, nbytes = call.with_term(old, spec(tensors[0])), nbytes // old_length * length
        if isinstance(movement, Layout):
            movement = movement.resized(length)
        script = self._script(movement, call, nbytes)
        record = Record(script, written, result, nbytes, call, seconds, movement)
        _keep(self.by_key, key, record)
        return record

    def _script(self, movement: Layout | Route, call: Call, nbytes: int) -> object:
        if isinstance(movement, Route):
            return label_of(call, nbytes)
        assert self._transport is not None
        return self._transport.prepare(movement, call)


def _without_shapes(key: Key) -> Key | None:
    """None unless the call has tensors, and all have one dtype and shape."""
    shapes = [index for index, part in enumerate(key) if type(part) is torch.Size]
    if not shapes:
        return None
    general, model = list(key), key[shapes[0] - 1 : shapes[0] + 1]
    for index in shapes:
        if key[index - 1 : index + 1] != model:
            return None
        general[index] = None
    return tuple(general)


def _keep(table: dict[Key, Any], key: Key, value: object) -> None:
    if len(table) >= _MOST_RECORDS:
        table.clear()
    table[key] = value
