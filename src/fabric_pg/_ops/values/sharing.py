"""`collect` and `share`, and the gradients of `share`."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fabric_pg._compat import CPU
from fabric_pg._control.cause import Cause
from fabric_pg._errors import MismatchError, PeerFailedError
from fabric_pg._ops import parcels, pickling
from fabric_pg._ops.atomicity import complete
from fabric_pg._ops.channel import Channel
from fabric_pg._ops.pickling import Bytes
from fabric_pg._ops.plan import Plan
from fabric_pg._ops.values.calls import Calls, Convention, needs_grad, require_convention
from fabric_pg._ops.values.graph import Gradients, add_up, attach
from fabric_pg._ops.values.nesting import Nest

# In place of a pickle, which never begins so, and followed by the error.
_UNPICKLABLE = b"\0"
# After the pickle of `share`: whether any of its tensors requires grad, and whether the root records.
_PLAIN, _DETACHED, _RECORDED = range(3)


def collect(calls: Calls, obj: Any) -> list[Any]:
    pickles, gpu = _exchange_pickles(calls, obj), pickling.own_gpu()
    complete()
    return [pickling.load(it, gpu) for it in pickles]


def collect_within(calls: Calls, obj: Any) -> list[Any]:
    """For an operation that may go on to further exchanges. This rank's entry is `obj` itself."""
    pickles, gpu, own = _exchange_pickles(calls, obj), pickling.own_gpu(), calls.channel.members.index
    return [obj if member == own else pickling.load(it, gpu) for member, it in enumerate(pickles)]


def _exchange_pickles(calls: Calls, obj: Any) -> list[Bytes]:
    """A member that cannot pickle still takes part, so that it is known at once whether it is the only one."""
    members = calls.channel.members
    error, data = None, memoryview(b"")
    try:
        data = pickling.dump("obj", obj)
    except TypeError as problem:
        error, data = problem, memoryview(bytearray(_UNPICKLABLE + str(problem).encode(errors="replace")))
    pickles = calls.run(lambda channel: parcels.from_all(members, calls.describe(), data))
    failed = {member: bytes(it[1:]).decode() for member, it in enumerate(pickles) if it[:1] == _UNPICKLABLE}
    if error is not None and len(failed) == members.size:
        complete()
        raise error
    if failed:
        _fail_for_unpicklable(calls, failed, error)
    return pickles


def share(calls: Calls, obj: Any, src: Any, group_src: Any, grad: Convention) -> Any:
    members, gpu = calls.channel.members, pickling.own_gpu()
    require_convention(grad)
    root = members.root("src", src, group_src)
    calls.terms = (f"src={members.ranks[root]}", f"grad={grad!r}")
    is_root = members.index == root
    own = _pickle_for_sharing(calls, obj) if is_root else bytearray()

    def prepare(channel: Channel) -> Plan[Bytes]:
        gives = dict.fromkeys(range(members.size), own) if is_root else {}
        senders = [] if is_root else [root]
        return parcels.exchange(members, calls.describe(), "broadcast", gives, senders, lambda it: own or it[0], root)

    data = calls.run(prepare)
    complete()
    copy = pickling.load(data, gpu)
    if data[-1] == _PLAIN:
        return copy
    nest = Nest(copy, "obj", sorts_keys=False)
    chosen = [index for index, leaf in enumerate(nest.leaves) if isinstance(leaf, Tensor) and leaf.requires_grad]
    if not chosen:
        return copy
    values: Sequence[Tensor] = [nest.leaves[index].detach() for index in chosen]
    if data[-1] == _RECORDED and _records_too(calls, root, grad):
        values = _join_the_graph(calls, values, Nest(obj, "obj", sorts_keys=False).leaves, is_root, grad)
    for index, value in zip(chosen, values, strict=True):
        nest.leaves[index] = value
    return nest.with_leaves(nest.leaves)


def _pickle_for_sharing(calls: Calls, obj: Any) -> bytearray:
    try:
        pickler = pickling.Pickler(obj, "obj")
        _require_within_reach(obj, pickler.needing_gradients)
        if pickler.has_tangents:
            raise TypeError("`obj` holds a dual tensor of forward-mode AD, and its tangent would be lost.")
    except TypeError as error:
        if calls.channel.members.size > 1:
            _fail_for_unpicklable(calls, {calls.channel.members.index: str(error)}, error)
        raise
    mode = _PLAIN if not pickler.needing_gradients else _RECORDED if torch.is_grad_enabled() else _DETACHED
    return bytearray().join([pickler.data, bytes([mode])])


def _require_within_reach(obj: Any, tensors: list[Tensor]) -> None:
    """Parameters inside other objects, such as those of a module, are simply copied."""
    computed = {id(tensor) for tensor in tensors if tensor.grad_fn is not None}
    if computed and torch.is_grad_enabled() and computed - set(map(id, Nest(obj, "obj", sorts_keys=False).leaves)):
        raise TypeError(
            "`obj` holds a tensor of the autograd graph inside an object that is no dict, list, tuple or dataclass, "
            "so its gradient would be lost. Share the tensor itself, or detach it."
        )


def _fail_for_unpicklable(calls: Calls, failed: dict[int, str], own_error: TypeError | None) -> NoReturn:
    members = calls.channel.members
    ranks = tuple(members.ranks[member] for member in failed)
    who = calls.channel.job.roster.describe(ranks)
    message = f"{who} raised TypeError in {calls.op} of group {members.name!r}: {next(iter(failed.values()))}"
    cause = calls.fail(Cause(PeerFailedError, message, ranks, members.name, calls.op))
    raise own_error or cause.error()


def _records_too(calls: Calls, root: int, grad: Convention) -> bool:
    members = calls.channel.members
    if not torch.is_grad_enabled() and grad == "sum":
        rank = members.ranks[members.index]
        message = (
            f"ranks of group {members.name!r} disagree on call {calls.number}: rank {members.ranks[root]} shares a "
            f"tensor that needs a gradient, and rank {rank} records none ({calls.source}).\n"
            "Detach the tensor, or turn gradients on or off on all ranks."
        )
        raise calls.fail(Cause(MismatchError, message, (rank,), members.name, calls.op)).error()
    return torch.is_grad_enabled()


def _join_the_graph(
    calls: Calls, values: Sequence[Tensor], leaves: list[Any], is_root: bool, grad: Convention
) -> Sequence[Tensor]:
    inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor) and needs_grad(leaf)]
    devices, backward = [tensor.device for tensor in inputs], calls.for_backward()
    # On the CPU, because a member that has not used CUDA has received the tensors there.
    models = [(tensor.shape, tensor.dtype, CPU) for tensor in values]

    def differentiate(gradients: Gradients) -> Gradients:
        if grad == "sum":
            gradients = add_up(backward, [None if it is None else it.cpu() for it in gradients], models)
        if is_root:
            return [None if it is None else it.to(device) for it, device in zip(gradients, devices, strict=True)]
        return [None] * len(devices)

    # The others' own tensors are inputs too, since DDP waits until the backward pass has reached every parameter.
    return attach(values, inputs, differentiate, calls, grad)
