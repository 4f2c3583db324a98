"""`collect` and `share`, and the gradients of `share`."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fabric_pg._comm.atomicity import complete
from fabric_pg._comm.communicator import Communicator
from fabric_pg._comm.plan import Plan
from fabric_pg._compat import CPU
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._diagnosis.records import LONGEST_TEXT
from fabric_pg._ops import byte_strings, pickling
from fabric_pg._ops.pickling import Bytes
from fabric_pg._ops.values.graph import Gradients, add_up, attach
from fabric_pg._ops.values.nesting import PyTree
from fabric_pg._ops.values.operation import Convention, Operation, needs_grad, require_convention

# In place of a pickle, which never begins so, and followed by the error.
_UNPICKLABLE = b"\0"
# After the pickle of `share`: whether any of its tensors requires grad, and whether the root records.
_PLAIN, _DETACHED, _RECORDED = range(3)


def collect(operation: Operation, obj: Any) -> list[Any]:
    pickles, gpu = _exchange_pickles(operation, obj), pickling.own_gpu()
    complete()
    return [pickling.load(data, gpu) for data in pickles]


def collect_within(operation: Operation, obj: Any) -> list[Any]:
    """For an operation that may continue with further exchanges. This rank's entry is `obj` itself."""
    pickles, gpu, own = _exchange_pickles(operation, obj), pickling.own_gpu(), operation.comm.members.index
    return [obj if member == own else pickling.load(data, gpu) for member, data in enumerate(pickles)]


def _exchange_pickles(operation: Operation, obj: Any) -> list[Bytes]:
    """A member that cannot pickle still takes part, so that it is known at once whether it is the only one."""
    members = operation.comm.members
    error, data = None, memoryview(b"")
    try:
        data = pickling.dump("obj", obj)
    except TypeError as problem:
        error, data = problem, memoryview(bytearray(_UNPICKLABLE + str(problem).encode(errors="replace")))
    pickles = operation.run(lambda comm: byte_strings.from_all(members, operation.describe(), data))
    failed = {member: bytes(data[1:]).decode() for member, data in enumerate(pickles) if data[:1] == _UNPICKLABLE}
    if error is not None and len(failed) == members.size:
        complete()
        raise error
    if failed:
        _fail_for_unpicklable(operation, failed, error)
    return pickles


def share(operation: Operation, obj: Any, src: Any, group_src: Any, grad: Convention) -> Any:
    members, gpu = operation.comm.members, pickling.own_gpu()
    require_convention(grad)
    root = members.root("src", src, group_src)
    operation.terms = (f"src={members.ranks[root]}", f"grad={grad!r}")
    is_root = members.index == root
    own = _pickle_for_sharing(operation, obj) if is_root else bytearray()

    def prepare(comm: Communicator) -> Plan[Bytes]:
        sends = dict.fromkeys(range(members.size), own) if is_root else {}
        senders = [] if is_root else [root]
        return byte_strings.exchange(
            members, operation.describe(), "broadcast", sends, senders, lambda received: own or received[0], root
        )

    data = operation.run(prepare)
    complete()
    copy = pickling.load(data, gpu)
    if data[-1] == _PLAIN:
        return copy
    tree = PyTree(copy, "obj", sorts_keys=False)
    chosen = [index for index, leaf in enumerate(tree.leaves) if isinstance(leaf, Tensor) and leaf.requires_grad]
    if not chosen:
        return copy
    values: Sequence[Tensor] = [tree.leaves[index].detach() for index in chosen]
    if data[-1] == _RECORDED and _records_too(operation, root, grad):
        values = _join_the_graph(operation, values, PyTree(obj, "obj", sorts_keys=False).leaves, is_root, grad)
    for index, value in zip(chosen, values, strict=True):
        tree.leaves[index] = value
    return tree.with_leaves(tree.leaves)


def _pickle_for_sharing(operation: Operation, obj: Any) -> bytearray:
    try:
        pickler = pickling.Pickler(obj, "obj")
        _require_within_reach(obj, pickler.needing_gradients)
        if pickler.has_tangents:
            raise TypeError("`obj` holds a dual tensor of forward-mode AD, and its tangent would be lost.")
    except TypeError as error:
        if operation.comm.members.size > 1:
            _fail_for_unpicklable(operation, {operation.comm.members.index: str(error)}, error)
        raise
    mode = _PLAIN if not pickler.needing_gradients else _RECORDED if torch.is_grad_enabled() else _DETACHED
    return bytearray().join([pickler.data, bytes([mode])])


def _require_within_reach(obj: Any, tensors: list[Tensor]) -> None:
    """Parameters inside other objects, such as those of a module, are simply copied."""
    computed = {id(tensor) for tensor in tensors if tensor.grad_fn is not None}
    if computed and torch.is_grad_enabled() and computed - set(map(id, PyTree(obj, "obj", sorts_keys=False).leaves)):
        raise TypeError(
            "`obj` holds a tensor of the autograd graph inside an object that is no dict, list, tuple or dataclass, "
            "so its gradient would be lost. Share the tensor itself, or detach it."
        )


def _fail_for_unpicklable(operation: Operation, failed: dict[int, str], own_error: TypeError | None) -> NoReturn:
    members = operation.comm.members
    ranks = tuple(members.ranks[member] for member in failed)
    facts = {"detail": next(iter(failed.values()))[:LONGEST_TEXT]}
    cause = operation.fail(Cause(Reason.UNPICKLABLE, ranks, facts, members.name, operation.op))
    raise own_error or cause.error()


def _records_too(operation: Operation, root: int, grad: Convention) -> bool:
    members = operation.comm.members
    if not torch.is_grad_enabled() and grad == "sum":
        rank = members.ranks[members.index]
        facts = {"number": operation.number, "root": members.ranks[root], "rank": rank, "line": operation.source}
        raise operation.fail(Cause(Reason.GRAD_MODES_DIFFER, (rank,), facts, members.name, operation.op)).error()
    return torch.is_grad_enabled()


def _join_the_graph(
    operation: Operation, values: Sequence[Tensor], leaves: list[Any], is_root: bool, grad: Convention
) -> Sequence[Tensor]:
    inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor) and needs_grad(leaf)]
    devices, backward = [tensor.device for tensor in inputs], operation.for_backward()
    # On the CPU, because a member that has not used CUDA has received the tensors there.
    models = [(tensor.shape, tensor.dtype, CPU) for tensor in values]

    def differentiate(gradients: Gradients) -> Gradients:
        if grad == "sum":
            gradients = add_up(
                backward, [None if gradient is None else gradient.cpu() for gradient in gradients], models
            )
        if is_root:
            return [
                None if gradient is None else gradient.to(device)
                for gradient, device in zip(gradients, devices, strict=True)
            ]
        return [None] * len(devices)

    # The others' own tensors are inputs too, since DDP waits until the backward pass has reached every parameter.
    return attach(values, inputs, differentiate, operation, grad)
