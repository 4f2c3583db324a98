"""Carries the calls of a failed job's groups over new Gloo connections, so that a sharded model can still be saved."""

import contextlib
import json
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import PrefixStore, ProcessGroup, Store

from fabric_pg._c10d import door
from fabric_pg._c10d.abort import REAP_SECONDS
from fabric_pg._c10d.groups import common_name
from fabric_pg._c10d.invocation import Invocation
from fabric_pg._c10d.stores import default_store, own_connection
from fabric_pg._c10d.work import finished_work
from fabric_pg._comm.members import Members
from fabric_pg._compat import inference_mode, without_torch_function
from fabric_pg._control.plane import SLICE, ControlPlane
from fabric_pg._foreign import operations, requests
from fabric_pg._network.gloo_network import GlooNetwork
from fabric_pg._process.clock import Deadline
from fabric_pg._process.threads import Task, run_in_parallel
from fabric_pg._runtime.backend_factory import BackendFactory
from fabric_pg._runtime.world import WorldSpec
from fabric_pg._transports.p2p.switchboard import Switchboard
from fabric_pg._transports.protocol import BrokenConnectionError, Call, DisagreementError, Transfer, Transport
from fabric_pg._transports.tree.transport import TreeTransport

# For a rank that is busy, as with loading data, to notice the failure.
_ARRIVAL_SECONDS = 60.0


class Rescue:
    """A handler of the door, from `begin` to `end`. Every call blocks, and is checked."""

    def __init__(
        self,
        control: ControlPlane,
        spec: WorldSpec,
        prefix: str,
        network: GlooNetwork,
        groups: Collection[ProcessGroup],
    ) -> None:
        """`groups` are the aborted ones. The job has closed, but torch's default group still has its store."""
        self._control, self._groups, self._timeout = control, groups, spec.launch_timeout
        self._store, self._prefix = default_store(), f"{prefix}/rescue"
        self._backends = BackendFactory(replace(spec, store=self._store), self._prefix, network)
        self._switchboard = Switchboard(control.rank, self._dial, control.fail_with, None, {})
        self._transports: dict[str, Transport] = {}

    def begin(self, step: int | None) -> bool:
        """Every rank calls this. Returns whether all have come, with the same `step`. None is a veto."""
        vote = Task("connect", lambda: self._vote(PrefixStore(self._prefix, own_connection(self._store)), step))
        if not (_await(vote, 2 * _ARRIVAL_SECONDS) and vote.error is None and vote.result()):
            return False
        door.add_handler(self)
        return True

    def end(self) -> None:
        door.remove_handler(self)
        steps = [self._switchboard.close, *(transport.close for transport in self._transports.values())]
        run_in_parallel("reaper", [*steps, self._backends.release], Deadline(REAP_SECONDS))

    def make(self, invocation: Invocation) -> Any:
        if (group := invocation.group) not in self._groups:
            return NotImplemented
        members = Members.seen_by(self._control.rank, common_name(group), tuple(dist.get_process_group_ranks(group)))
        operation = operations.read(invocation, members)
        with contextlib.suppress(BrokenConnectionError, DisagreementError):
            transport = self._transport_of(members)
            if operation is not None and requests.can_carry(operation, transport.capabilities):
                with without_torch_function(), inference_mode():
                    request, finish = requests.stage(operation, members)
                    if _await(
                        transport.start(request, Call(operation.op, operation.terms, number=0), self._timeout),
                        self._timeout,
                    ):
                        finish()
                        return invocation.returning(finished_work(operation.results))
        # The peers must not wait for this rank. The job's own handler comes next, and raises the failure.
        self._switchboard.mailbox.abort()
        for transport in self._transports.values():
            transport.abort()
        return NotImplemented

    def await_tensor(self, tensor: Tensor) -> None:
        pass

    def _vote(self, store: Store, step: int | None) -> bool:
        control, keys = self._control, [f"step/{rank}" for rank in range(self._control.size)]
        store.set(keys[control.rank], json.dumps(step))

        def is_decided() -> bool:
            return store.check(keys) or store.check(["verdict"]) or bool(control.processes.exited(range(control.size)))

        if step is not None:
            Deadline(_ARRIVAL_SECONDS).poll_until(is_decided)
        agree = step is not None and store.check(keys) and len(set(store.multi_get(keys))) == 1
        return bool(json.loads(store.compare_set("verdict", "", json.dumps(agree))))

    def _transport_of(self, members: Members) -> Transport:
        # The groups that FSDP shards over may have one name for different ranks.
        key = f"{members.name}-{members.ranks[0]}"
        if key not in self._transports:
            channel = self._switchboard.open_channel(key, members.ranks)
            hosts = [[index] for index in range(members.size)]
            mesh = self._backends.new_mesh(members, key)
            self._transports[key] = TreeTransport(self._backends.transport_name, channel, hosts, True, mesh, None)
        return self._transports[key]

    def _dial(self, rank: int) -> None:
        """Neighbours in a tree both do this, at the same call."""

        def connect() -> None:
            key = "{}/wire/{}-{}".format(self._prefix, *sorted((self._control.rank, rank)))
            try:
                self._switchboard.connect(
                    rank, self._backends.new_pair(PrefixStore(key, own_connection(self._store)), rank)
                )
            except (OSError, RuntimeError) as error:
                self._switchboard.connect(rank, str(error))

        Task("connect", connect)


def _await(transfer: Transfer, seconds: float) -> bool:
    deadline = Deadline(seconds)
    while not transfer.poll(SLICE):
        if not deadline.remaining:
            return False
    return True
