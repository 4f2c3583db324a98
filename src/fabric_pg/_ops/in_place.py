"""Plans for the operations that write into the caller's tensors.

Each validates first, then stages in inference mode, where any tensor may be written and nothing is recorded.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fabric_pg._arguments import as_integer
from fabric_pg._comm.communicator import Communicator
from fabric_pg._comm.plan import Finish, Plan
from fabric_pg._compat import CPU, inference_mode
from fabric_pg._ops.buffers import Staging, is_dense, specs
from fabric_pg._ops.overlap import any_overlap, reach_into_each_other
from fabric_pg._ops.reductions import Reduction, as_reduction, find_reduction, nccl_can_reduce, require_reducible
from fabric_pg._ops.validation import require_alike, require_each, require_input, require_output
from fabric_pg._transports.nccl import StreamEvent
from fabric_pg._transports.pieces import as_bytes
from fabric_pg._transports.protocol import TAG_LIMIT, Call, Request, spec, tag_terms


def barrier(comm: Communicator) -> Plan[None]:
    if comm.cuda is None:
        return plain_barrier(comm)
    # Like NCCL's own barrier, it also waits for the work that this rank has queued on its GPU.
    fence = StreamEvent() if torch.cuda.is_initialized() else None
    return Plan(Call("barrier"), Request("barrier"), lambda: None, after=fence)


def plain_barrier(comm: Communicator) -> Plan[None]:
    return Plan(Call("barrier"), Request("barrier"), Finish(None))


def named_barrier(op: str, is_quiet: bool = False) -> Plan[None]:
    return Plan(Call(op), Request("barrier"), lambda: None, is_quiet=is_quiet)


def vote(comm: Communicator, op: str, flag: bool) -> Plan[bool]:
    """Whether any member's flag is set."""
    wire = torch.tensor([flag], dtype=torch.uint8, device=CPU)
    return Plan(Call(op), tally(comm, wire).request, lambda: bool(wire))


def tally(comm: Communicator, ballot: Tensor) -> Plan[Tensor]:
    """The largest of the members' bytes, in a tensor of our own."""
    everyone = dict.fromkeys(range(comm.members.size), ballot)
    return Plan(Call("vote"), Request("all_reduce", everyone, everyone, "max"), Finish(ballot))


def broadcast(comm: Communicator, tensor: Tensor, src: Any, group_src: Any) -> Plan[Tensor]:
    members = comm.members
    root = members.root("src", src, group_src)
    is_root = members.index == root
    (require_input if is_root else require_output)("tensor", tensor)
    staging = Staging(comm.device_for([tensor]), [] if is_root else [tensor])
    request = Request("broadcast", root=root)
    with inference_mode():
        if is_root:
            request.sends = dict.fromkeys(range(members.size), staging.to_send(tensor))
        else:
            request.receives = {root: staging.to_fill(tensor)}
    call = Call("broadcast", (spec(tensor), f"src={members.ranks[root]}"))
    return Plan(call, request, staging.returning(tensor), staging.device)


def all_reduce(comm: Communicator, tensor: Tensor, op: Any) -> Plan[Tensor]:
    require_output("tensor", tensor)
    staging, reduction = _prepare_reduction(comm, op, "tensor", [tensor], [tensor])
    with inference_mode():
        wire = reduction.encode(staging.values(tensor))
    _decode_later(staging, reduction, wire, tensor)
    everyone = dict.fromkeys(range(comm.members.size), wire)
    request = Request("all_reduce", everyone, everyone, reduction.wire_op)
    call = Call("all_reduce", (spec(tensor), reduction.op))
    return Plan(call, request, staging.returning(tensor), staging.device)


def reduce(comm: Communicator, tensor: Tensor, dst: Any, group_dst: Any, op: Any) -> Plan[Tensor]:
    members = comm.members
    root = members.root("dst", dst, group_dst)
    is_root = members.index == root
    (require_output if is_root else require_input)("tensor", tensor)
    staging, reduction = _prepare_reduction(comm, op, "tensor", [tensor], [tensor] if is_root else [])
    with inference_mode():
        wire = reduction.encode(staging.values(tensor))
    request = Request("reduce", {root: wire}, reduction=reduction.wire_op, root=root)
    if is_root:
        request.receives = dict.fromkeys(range(members.size), wire)
        _decode_later(staging, reduction, wire, tensor)
    call = Call("reduce", (spec(tensor), reduction.op, f"dst={members.ranks[root]}"))
    return Plan(call, request, staging.returning(tensor), staging.device)


def reduce_scatter(comm: Communicator, output: Tensor, input_list: list[Tensor], op: Any) -> Plan[Tensor]:
    members = comm.members
    require_output("output", output)
    members.require_one_each("input_list", input_list)
    require_each(require_input, "input_list", input_list)
    require_alike(f"input_list[{members.index}]", input_list[members.index], "output", output)
    _require_one_dtype("input_list", input_list)
    staging, reduction = _prepare_reduction(comm, op, "output", [output, *input_list], [output])
    with inference_mode():
        sends = [reduction.encode(staging.values(tensor)) for tensor in input_list]
        is_usable = reduction.is_plain and is_dense(output) and not any(map(staging.is_written, sends))
        wire = staging.values(output) if is_usable and output.device == staging.device else None
        wire = torch.empty_like(sends[members.index]) if wire is None else wire
    _decode_later(staging, reduction, wire, output)
    receives = dict.fromkeys(range(members.size), wire)
    request = Request("reduce_scatter", dict(enumerate(sends)), receives, reduction.wire_op)
    call = Call("reduce_scatter", (specs(input_list), reduction.op))
    return Plan(call, request, staging.returning(output), staging.device)


def all_gather(comm: Communicator, tensor_list: list[Tensor], tensor: Tensor) -> Plan[list[Tensor]]:
    members = comm.members
    require_input("tensor", tensor)
    _require_outputs(comm, "tensor_list", tensor_list)
    require_alike(f"tensor_list[{members.index}]", tensor_list[members.index], "tensor", tensor)
    staging = Staging(comm.device_for([tensor, *tensor_list]), tensor_list)
    with inference_mode():
        sends = dict.fromkeys(range(members.size), staging.to_send(tensor))
        request = Request("all_gather", sends, dict(enumerate(map(staging.to_fill, tensor_list))))
    call = Call("all_gather", (specs(tensor_list),))
    return Plan(call, request, staging.returning(tensor_list), staging.device)


def gather(comm: Communicator, tensor: Tensor, gather_list: Any, dst: Any, group_dst: Any) -> Plan[list[Tensor]]:
    members = comm.members
    root = members.root("dst", dst, group_dst)
    require_input("tensor", tensor)
    outputs = []
    if members.index == root:
        outputs = gather_list
        _require_outputs(comm, "gather_list", outputs)
        require_each(lambda name, output: require_alike(name, output, "tensor", tensor), "gather_list", outputs)
    staging = Staging(comm.device_for([tensor, *outputs]), outputs)
    with inference_mode():
        sends = {root: staging.to_send(tensor)}
        request = Request("gather", sends, dict(enumerate(map(staging.to_fill, outputs))), root=root)
    call = Call("gather", (spec(tensor), f"dst={members.ranks[root]}"))
    return Plan(call, request, staging.returning(gather_list), staging.device)


def scatter(comm: Communicator, tensor: Tensor, scatter_list: Any, src: Any, group_src: Any) -> Plan[Tensor]:
    members = comm.members
    root = members.root("src", src, group_src)
    require_output("tensor", tensor)
    inputs = []
    if members.index == root:
        inputs = scatter_list
        members.require_one_each("scatter_list", inputs)
        require_each(require_input, "scatter_list", inputs)
        require_each(lambda name, piece: require_alike(name, piece, "tensor", tensor), "scatter_list", inputs)
    staging = Staging(comm.device_for([tensor, *inputs]), [tensor])
    with inference_mode():
        sends = dict(enumerate(map(staging.to_send, inputs)))
        request = Request("scatter", sends, {root: staging.to_fill(tensor)}, root=root)
    call = Call("scatter", (spec(tensor), f"src={members.ranks[root]}"))
    return Plan(call, request, staging.returning(tensor), staging.device)


def all_to_all(comm: Communicator, outputs: list[Tensor], inputs: list[Tensor]) -> Plan[list[Tensor]]:
    own = comm.members.index
    _require_outputs(comm, "output_tensor_list", outputs)
    comm.members.require_one_each("input_tensor_list", inputs)
    require_each(require_input, "input_tensor_list", inputs)
    require_alike(f"output_tensor_list[{own}]", outputs[own], f"input_tensor_list[{own}]", inputs[own])
    staging = Staging(comm.device_for([*inputs, *outputs]), outputs)
    with inference_mode():
        sends = dict(enumerate(map(staging.to_send, inputs)))
        request = Request("all_to_all", sends, dict(enumerate(map(staging.to_fill, outputs))))
    call = Call("all_to_all", sends=tuple(map(spec, inputs)), receives=tuple(map(spec, outputs)))
    return Plan(call, request, staging.returning(outputs), staging.device)


def send(comm: Communicator, tensor: Tensor, dst: Any, group_dst: Any, tag: Any) -> Plan[None]:
    require_input("tensor", tensor)
    if dst is None and group_dst is None:
        raise TypeError("`send` needs `dst` or `group_dst`.")
    (peer,) = _peers(comm, "dst", dst, group_dst)
    tag = _as_tag(tag)
    staging = Staging(_device_for_message(comm, tensor, tag))
    with inference_mode():
        request = Request("send", sends={peer: as_bytes(staging.values(tensor))}, tag=tag)
    call = Call("send", (spec(tensor), f"dst={comm.members.ranks[peer]}", *tag_terms(tag)))
    return Plan(call, request, Finish(None), staging.device)


def recv(comm: Communicator, tensor: Tensor, src: Any, group_src: Any, tag: Any) -> Plan[Tensor]:
    require_output("tensor", tensor)
    peers = _peers(comm, "src", src, group_src)
    tag = _as_tag(tag)
    staging = Staging(_device_for_message(comm, tensor, tag), [tensor])
    if len(peers) > 1 and staging.device != CPU:
        raise ValueError("NCCL cannot receive from any sender. Give `src`, or a `tag` above 0 on both sides.")
    with inference_mode():
        request = Request("recv", receives=dict.fromkeys(peers, staging.to_fill(tensor)), tag=tag)
    call = Call(
        "recv", (spec(tensor), f"src={comm.members.ranks[peers[0]] if len(peers) == 1 else None}", *tag_terms(tag))
    )
    return Plan(call, request, staging.returning(tensor), staging.device)


def sendrecv(
    comm: Communicator, tensor: Tensor, dst: Any, group_dst: Any, out: Any, src: Any, group_src: Any
) -> list[Plan[Any]]:
    """A send and a receive. A member that is its own partner needs neither, and has its copy at once."""
    members = comm.members
    if not isinstance(out, Tensor):
        raise TypeError(f"`out` must be a tensor, not {type(out).__name__}. The order is `tensor, dst, out, src`.")
    require_input("tensor", tensor)
    require_output("out", out)
    target, source = members.locate("dst", dst, group_dst), members.locate("src", src, group_src)
    if target is None or source is None:
        raise TypeError("`sendrecv` needs `dst` or `group_dst`, and `src` or `group_src`.")
    comm.device_for([tensor, out])
    outgoing = tensor.detach().clone() if reach_into_each_other(tensor, out) else tensor
    if members.index in (target, source):
        if target != source:
            raise ValueError("If one of `dst` and `src` is this rank, the other must be too.")
        require_alike("out", out, "tensor", tensor)
        Finish(None, [out], [(out, outgoing.contiguous)])()
        return []
    plans: dict[int, Plan[Any]] = {
        members.index: send(comm, outgoing, None, target, 0),
        source: recv(comm, out, None, source, 0),
    }
    # NCCL may run them one after the other. All members go by one order of the senders, so none waits in a cycle.
    # With the bits reversed, neighbours at any power of two alternate, and a ring takes few rounds.
    return [plans[sender] for sender in sorted(plans, key=lambda sender: f"{sender:032b}"[::-1])]


def _prepare_reduction(
    comm: Communicator, op: Any, argument: str, tensors: Sequence[Tensor], outputs: Sequence[Tensor]
) -> tuple[Staging, Reduction]:
    name, dtype = as_reduction(op), tensors[0].dtype
    require_reducible(argument, dtype, name)
    device = comm.device_for(tensors) if nccl_can_reduce(dtype, name) else CPU
    return Staging(device, outputs), find_reduction(name, dtype, comm.members.size, comm.capabilities_for(device))


def _decode_later(staging: Staging, reduction: Reduction, wire: Tensor, output: Tensor) -> None:
    if not (reduction.is_plain and wire.data_ptr() == output.data_ptr()):
        staging.copy_later(output, lambda: reduction.decode(wire))


def _require_outputs(comm: Communicator, argument: str, tensors: Any) -> None:
    comm.members.require_one_each(argument, tensors)
    require_each(require_output, argument, tensors)
    if any_overlap(tensors):
        raise ValueError(
            f"`{argument}` holds tensors that share memory, as `[tensor] * n` does, so the results would "
            "overwrite each other. Make a new tensor for each member."
        )


def _require_one_dtype(argument: str, tensors: Sequence[Tensor]) -> None:
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise TypeError(f"`{argument}` is {specs(tensors)}. Give all its tensors the same dtype.")


def _peers(comm: Communicator, argument: str, global_rank: Any, group_rank: Any) -> list[int]:
    members = comm.members
    peer = members.locate(argument, global_rank, group_rank)
    if peer == members.index or members.size == 1:
        raise ValueError(f"`{argument}` must be another member of group {members.name!r} than this rank.")
    return [index for index in range(members.size) if index != members.index] if peer is None else [peer]


def _as_tag(value: Any) -> int:
    tag = as_integer("tag", value)
    if not 0 <= tag < TAG_LIMIT:
        raise ValueError(f"`tag` is {tag}. Use 0 to {TAG_LIMIT - 1}.")
    return tag


def _device_for_message(comm: Communicator, tensor: Tensor, tag: int) -> torch.device:
    # NCCL ignores tags, and would hand over the wrong message.
    return CPU if tag else comm.device_for([tensor])
