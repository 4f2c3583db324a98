"""Three small calls on the default group, past torch's Python and its dispatcher, which take longer than the exchange.

Each is the same call on the same lane as torch's, so the ranks may differ in which way they take.
"""

import pickle
import sys
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fabric_pg._c10d import door
from fabric_pg._c10d.backends import REDUCE_OPS
from fabric_pg._c10d.invocation import shows_reductions
from fabric_pg._c10d.tables import plain_gloo_default_group
from fabric_pg._compat import is_observed
from fabric_pg._foreign import operations
from fabric_pg._foreign.gloo_lane import GlooLane
from fabric_pg._foreign.operations import Operation
from fabric_pg._foreign.traffic import Traffic


class DirectCalls:
    """For CPU tensors. What the lane does not take goes to torch after all."""

    def __init__(self, lane: GlooLane) -> None:
        self._lane = lane
        self.size = lane.members.size

    @classmethod
    def of(cls, traffic: Traffic) -> "DirectCalls | None":
        """None unless the default group is Gloo's alone, and nobody would miss the calls in the dispatcher."""
        if door.handlers()[:1] != (traffic,) or is_observed() or (group := plain_gloo_default_group()) is None:
            return None
        lane = traffic.lane_of(group, "cpu")
        return cls(lane) if isinstance(lane, GlooLane) else None

    def takes(self, tensor: Tensor) -> bool:
        """Where the door cannot read a reduction, it describes the call differently."""
        return tensor.is_cpu and tensor.layout is torch.strided and shows_reductions()

    def barrier(self) -> None:
        if not self._run(operations.BARRIER):
            dist.barrier()

    def all_reduce(self, tensor: Tensor, reduction: str) -> None:
        if not self._run(operations.all_reduce(tensor, reduction)):
            dist.all_reduce(tensor, REDUCE_OPS[reduction])

    def broadcast_object(self, value: Any, root: int) -> Any:
        """As `broadcast_object_list` does for a list of one."""
        is_root = self._lane.members.index == root
        data = np.frombuffer(bytearray(pickle.dumps(value) if is_root else b""), np.uint8)
        length = np.array([len(data)], np.int64)
        self._broadcast(torch.from_numpy(length), root)
        data = data if is_root else np.empty(length[0], np.uint8)
        self._broadcast(torch.from_numpy(data), root)
        return value if is_root else pickle.loads(data.data)

    def _broadcast(self, tensor: Tensor, root: int) -> None:
        if not self._run(operations.broadcast(tensor, root, self._lane.members)):
            dist.broadcast(tensor, root)

    def _run(self, operation: Operation) -> bool:
        return self._lane.can_carry(operation) and self._lane.run(operation, sys._getframe(2))
