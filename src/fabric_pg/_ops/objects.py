"""Plans for the operations on Python objects. Each exchanges the lengths of its pickles, then the pickles."""

import io
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from fabric_pg._ops.members import Members
from fabric_pg._ops.plan import Plan
from fabric_pg._transports.pieces import as_bytes
from fabric_pg._transports.protocol import Call, Kind, Request

T = TypeVar("T")


def all_gather(members: Members, call: Call, obj: Any, object_list: list[Any]) -> Plan[list[Any]]:
    members.require_one_each("object_list", object_list, mutable=True)
    everyone = range(members.size)
    gives = dict.fromkeys(everyone, _dump("obj", obj))
    return _exchange(call, "all_gather", gives, everyone, 0, lambda objects: _fill(object_list, objects))


def broadcast(members: Members, object_list: list[Any], src: Any, group_src: Any) -> Plan[list[Any]]:
    root = members.root("src", src, group_src)
    _require_list("object_list", object_list)
    call = Call("broadcast_object_list", (f"{len(object_list)} objects", f"src={members.ranks[root]}"))
    if members.index == root:
        gives = dict.fromkeys(range(members.size), _dump("object_list", object_list))
        return _exchange(call, "broadcast", gives, (), root, lambda _: object_list)
    return _exchange(call, "broadcast", {}, [root], root, lambda objects: _fill(object_list, objects[0]))


def gather(members: Members, obj: Any, gather_list: Any, dst: Any, group_dst: Any) -> Plan[list[Any]]:
    root = members.root("dst", dst, group_dst)
    call = Call("gather_object", (f"dst={members.ranks[root]}",))
    gives = {root: _dump("obj", obj)}
    if members.index != root:
        return _exchange(call, "gather", gives, (), root, lambda _: gather_list)
    members.require_one_each("object_gather_list", gather_list, mutable=True)
    everyone = range(members.size)
    return _exchange(call, "gather", gives, everyone, root, lambda objects: _fill(gather_list, objects))


def scatter(members: Members, output_list: list[Any], inputs: Any, src: Any, group_src: Any) -> Plan[list[Any]]:
    root = members.root("src", src, group_src)
    _require_list("scatter_object_output_list", output_list)
    if not output_list:
        raise ValueError("`scatter_object_output_list` is empty. Pass `[None]`, whose entry gets the object.")
    gives = {}
    if members.index == root:
        members.require_one_each("scatter_object_input_list", inputs)
        gives = {index: _dump(f"scatter_object_input_list[{index}]", obj) for index, obj in enumerate(inputs)}
    call = Call("scatter_object_list", (f"src={members.ranks[root]}",))
    return _exchange(call, "scatter", gives, [root], root, lambda objects: _fill(output_list, objects))


def _exchange(
    call: Call,
    kind: Kind,
    gives: Mapping[int, Tensor],
    senders: Iterable[int],
    root: int,
    finish: Callable[[list[Any]], T],
) -> Plan[T]:
    """`finish` gets the object of each sender."""
    lengths = {sender: torch.zeros(1, dtype=torch.int64, device="cpu") for sender in senders}

    # Read here, because the objects may be loaded on a thread that starts on GPU 0.
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def exchange_pickles() -> Plan[T]:
        takes = {sender: torch.empty(int(lengths[sender]), dtype=torch.uint8, device="cpu") for sender in lengths}
        request = Request(kind, dict(gives), takes, root=root)
        return Plan(call, request, lambda: finish([_load(data, gpu) for data in takes.values()]))

    given = {member: as_bytes(torch.tensor([len(data)], device="cpu")) for member, data in gives.items()}
    taken = {sender: as_bytes(length) for sender, length in lengths.items()}
    return Plan(call, Request(kind, given, taken, root=root), exchange_pickles)


def _dump(argument: str, obj: Any) -> Tensor:
    # Unlike plain pickle, `torch.save` takes every dtype and lets the receiver choose the device.
    buffer = io.BytesIO()
    try:
        torch.save(obj, buffer, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        raise TypeError(f"`{argument}` cannot be pickled: {error}") from error
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)


def _load(data: Tensor, gpu: int | None) -> Any:
    def place(storage: Any, location: str) -> Any:
        """Never on the sender's GPU, where this process would have to open a context."""
        return storage.cuda(gpu) if location.startswith("cuda") and gpu is not None else storage

    return torch.load(io.BytesIO(data.numpy().data), map_location=place, weights_only=False)


def _fill(target: list[Any], objects: list[Any]) -> list[Any]:
    target[: len(objects)] = objects
    return target


def _require_list(argument: str, value: Any) -> None:
    if not isinstance(value, list):
        raise TypeError(f"`{argument}` must be a list, to be filled in place, not {type(value).__name__}.")
