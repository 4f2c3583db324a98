"""Plans for the operations on Python objects."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fabric_pg._comm.members import Members
from fabric_pg._comm.plan import Plan
from fabric_pg._ops import byte_strings
from fabric_pg._ops.pickling import Bytes, dump, load, own_gpu
from fabric_pg._transports.protocol import Call, Kind

# Gives the call's result. It runs the user's code, and so is no part of the exchange.
Unpickle = Callable[[], list[Any]]


def all_gather(members: Members, call: Call, obj: Any, object_list: list[Any]) -> Plan[Unpickle]:
    members.require_one_each("object_list", object_list, mutable=True)
    everyone = range(members.size)
    sends = dict.fromkeys(everyone, dump("obj", obj))
    return _exchange(members, call, "all_gather", sends, everyone, 0, lambda objects: _fill(object_list, objects))


def broadcast(members: Members, object_list: list[Any], src: Any, group_src: Any) -> Plan[Unpickle]:
    root = members.root("src", src, group_src)
    _require_list("object_list", object_list)
    call = Call("broadcast_object_list", (f"{len(object_list)} objects", f"src={members.ranks[root]}"))
    if members.index == root:
        sends = dict.fromkeys(range(members.size), dump("object_list", object_list))
        return _exchange(members, call, "broadcast", sends, (), root, lambda _: object_list)
    return _exchange(members, call, "broadcast", {}, [root], root, lambda objects: _fill(object_list, objects[0]))


def gather(members: Members, obj: Any, gather_list: Any, dst: Any, group_dst: Any) -> Plan[Unpickle]:
    root = members.root("dst", dst, group_dst)
    call = Call("gather_object", (f"dst={members.ranks[root]}",))
    sends = {root: dump("obj", obj)}
    if members.index != root:
        return _exchange(members, call, "gather", sends, (), root, lambda _: gather_list)
    members.require_one_each("object_gather_list", gather_list, mutable=True)
    everyone = range(members.size)
    return _exchange(members, call, "gather", sends, everyone, root, lambda objects: _fill(gather_list, objects))


def scatter(members: Members, output_list: list[Any], inputs: Any, src: Any, group_src: Any) -> Plan[Unpickle]:
    root = members.root("src", src, group_src)
    _require_list("scatter_object_output_list", output_list)
    if not output_list:
        raise ValueError("`scatter_object_output_list` is empty. Pass `[None]`, whose entry gets the object.")
    sends = {}
    if members.index == root:
        members.require_one_each("scatter_object_input_list", inputs)
        sends = {index: dump(f"scatter_object_input_list[{index}]", obj) for index, obj in enumerate(inputs)}
    call = Call("scatter_object_list", (f"src={members.ranks[root]}",))
    return _exchange(members, call, "scatter", sends, [root], root, lambda objects: _fill(output_list, objects))


def _exchange(
    members: Members,
    call: Call,
    kind: Kind,
    sends: Mapping[int, Bytes],
    senders: Sequence[int],
    root: int,
    finish: Callable[[list[Any]], list[Any]],
) -> Plan[Unpickle]:
    """`finish` gets the object of each sender."""
    gpu = own_gpu()

    def unpickle(pickles: list[Bytes]) -> list[Any]:
        return finish([load(data, gpu) for data in pickles])

    return byte_strings.exchange(
        members, call, kind, sends, senders, lambda each: functools.partial(unpickle, each), root
    )


def _fill(target: list[Any], objects: list[Any]) -> list[Any]:
    target[: len(objects)] = objects
    return target


def _require_list(argument: str, value: Any) -> None:
    if not isinstance(value, list):
        raise TypeError(f"`{argument}` must be a list, to be filled in place, not {type(value).__name__}.")
