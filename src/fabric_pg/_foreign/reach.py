"""What a foreign NCCL call can spoil if it is aborted."""

from fabric_pg._comm.fence import Phase
from fabric_pg._compat import is_amid_backward
from fabric_pg._control.unconfirmed import Reach
from fabric_pg._diagnosis.hints import DDP_GRADIENTS
from fabric_pg._foreign.origins import IN_A_PASS, Caller
from fabric_pg._transports.protocol import Call


def reach_of(call: Call, caller: Caller, phase: Phase, is_source: bool) -> Reach:
    """`is_source` is for the root of a broadcast. We cannot know what the program does with its own calls' results."""
    # Our own calls are counted where they are made.
    if caller is Caller.OURS or is_source or call.op in ("barrier", "send"):
        return Reach.NOTHING
    # No fence follows a backward pass that Lightning has not seen, so any optimizer may apply its gradients.
    if phase is Phase.OTHER or (phase is Phase.FORWARD and is_amid_backward()):
        return Reach.ANYTHING
    if call.api == DDP_GRADIENTS:
        return Reach.TEMPORARIES
    return Reach.BUFFERS if call.api in IN_A_PASS or caller is Caller.AUTOGRAD else Reach.ANYTHING
