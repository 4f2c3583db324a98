"""Connects the members of a group, and disconnects them."""

import contextlib
import functools
import hashlib
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed import ProcessGroup

from fabric_pg import _compat
from fabric_pg._backends import Backends, without_gloo
from fabric_pg._control import blame
from fabric_pg._control.abort import REAP_SECONDS
from fabric_pg._control.board import LEFT, Board
from fabric_pg._control.cause import Cause
from fabric_pg._control.departure import prepare_to_close
from fabric_pg._control.job import Job
from fabric_pg._control.ledger import Wait
from fabric_pg._control.waiting import await_transfer, failing_the_job, meet, roll_call
from fabric_pg._limits import shortage_behind
from fabric_pg._network import shared_memory
from fabric_pg._network.offers import Binding
from fabric_pg._network.shared_memory import Wish
from fabric_pg._network.transports import SHM
from fabric_pg._network.trial import CONNECT_SECONDS
from fabric_pg._ops.atomicity import require_no_call_under_way
from fabric_pg._ops.channel import Channel
from fabric_pg._ops.gpu_calls import GpuCalls
from fabric_pg._ops.host_calls import HostCalls
from fabric_pg._ops.members import Members
from fabric_pg._ops.plan import calling_line
from fabric_pg._ops.repeats import Repeats
from fabric_pg._settings import WORLD, Settings
from fabric_pg._site import Site, has_nccl
from fabric_pg._threads import Deadline, Task, all_at_once
from fabric_pg._transports.gloo_lazy import Anchors
from fabric_pg._transports.nccl import NcclTransport
from fabric_pg._transports.pieces import LocalTransport, MissingTransport
from fabric_pg._transports.process_groups import BorrowedGroup, OwnedGroup, common_name
from fabric_pg._transports.protocol import BrokenConnectionError, Call, Transport
from fabric_pg._transports.shm import ShmTransport

T = TypeVar("T")

log = logging.getLogger("fabric_pg")


def require_backend(backend: str) -> None:
    if backend == "nccl" and not has_nccl():
        raise ValueError("`backend` is 'nccl', which needs a CUDA GPU and a torch built with NCCL. Use 'gloo'.")


def connect_natively(job: Job, connect: Callable[[], T]) -> T:
    """Run one of torch's blocking constructors, with a way out."""
    task = Task("connect", connect)
    await_transfer(job, task)
    if isinstance(task.error, RuntimeError) and shortage_behind(task.error) is None:
        raise BrokenConnectionError(str(task.error))
    return task.result()


class Connector:
    """Each group gets a private Gloo backend for our calls, and a process group for the user's."""

    def __init__(
        self, job: Job, site: Site, settings: Settings, prefix: str, binding: Binding | Cause, anchors: Anchors
    ) -> None:
        """A cause in place of the binding says why an NCCL job has no Gloo."""
        self.job = job
        self._default_backend, self._default_timeout = site.backend, site.timeout
        self._settings = settings
        self._binding = binding
        self._anchors = anchors
        self._check = settings.check if isinstance(binding, Binding) else False
        self._is_checked = self._check is not False
        self._backends = Backends(site, prefix, binding, anchors, self._is_checked)
        self._times_made: Counter[str] = Counter()
        self._channels: list[Channel] = []
        self._for_ddp: dict[str, Channel | None] = {}

    def open(
        self,
        name: str,
        ranks: tuple[int, ...],
        backend: str | None = None,
        timeout: float | None = None,
        borrowed: ProcessGroup | None = None,
    ) -> Channel:
        """Blocks until all of `ranks` have come. `borrowed` becomes the group's process group."""
        job, timeout = self.job, timeout or self._default_timeout
        backend = _compat.backend_name(borrowed) if borrowed else backend or self._default_backend
        require_backend(backend)
        job.raise_if_failed()
        members, key = Members.seen_by(job.rank, name, ranks), self._next_key(name, ranks)
        channel = Channel(job, members, key, timeout, "none", backend, is_adopted=bool(borrowed) and name != WORLD)
        if isinstance(self._binding, Binding):
            could_share = job.roster.are_on_one_machine(ranks) and not shared_memory.objection_to(
                self._settings.network
            )
            is_alone = members.size == 1 or members.index < 0
            channel.transport_name = SHM if could_share and is_alone else self._binding.transport
        elif members.size > 1:
            channel.why_not_on_cpu = without_gloo(self._binding)
            if backend == "gloo":
                raise RuntimeError(channel.why_not_on_cpu)
        self._declare(name, ranks)
        if members.index < 0:
            return channel
        plan = self._backends.plan_process_group
        public = BorrowedGroup(borrowed, name) if borrowed else plan(members, key, backend, timeout)
        transport = LocalTransport() if members.size == 1 else self._connect(members, key, backend, timeout, public)
        channel.process_group = public
        channel.host = HostCalls(job, members, key, transport, self._is_checked)
        if isinstance(transport, ShmTransport):
            channel.transport_name = SHM
            # Each call in an adopted group must first see whether that is still there.
            if not channel.is_adopted:
                channel.repeats = Repeats(job, members, key, channel.tally, transport, channel.host.numbers)
        if backend == "nccl" and members.size > 1:
            channel.gpu = GpuCalls(channel.host, NcclTransport(public.get), self._check)
        self._channels.append(channel)
        return channel

    def open_for_ddp(self, group: ProcessGroup) -> Channel | None:
        """Shared memory for its gradients, if its members have any. They all call this.

        Not that of the named group: ranks may differ in how buckets fall between the user's calls.
        """
        job, ranks = self.job, tuple(dist.get_process_group_ranks(group))
        if (known := common_name(group)) not in self._for_ddp and job.roster.are_on_one_machine(ranks):
            members = Members.seen_by(job.rank, WORLD if group is dist.group.WORLD else group.group_desc, ranks)
            key, timeout = self._next_key("", ranks), _compat.timeout_of(group) or self._default_timeout
            with self._opening(members, key, Call("DDP's set-up"), timeout) as wait:
                wishes = meet(job, wait, Wish.of(self._settings.network))
                transport = self._share_memory(members, wait, wishes, MissingTransport())
            self._for_ddp[known] = None
            if transport is not None:
                host, public = HostCalls(job, members, key, transport, True), BorrowedGroup(group, members.name)
                self._for_ddp[known] = channel = Channel(job, members, key, timeout, SHM, "gloo", host, None, public)
                self._channels.append(channel)
        return self._for_ddp.get(known)

    def channels(self) -> list[Channel]:
        """All that hold connections, which includes a destroyed one while it waits for its last calls."""
        return list(self._channels)

    def close(self, named: Sequence[Channel]) -> None:
        """Also the shared memory that DDP has for their process groups."""
        groups = filter(None, (it.process_group.peek() for it in named if it.process_group is not None))
        channels = [*named, *filter(None, (self._for_ddp.pop(common_name(group), None) for group in groups))]
        deadline = self.stop_calls(channels, patient=True)
        self.job.await_abort(deadline)
        for channel in channels:
            self.job.ledger.forget_group(channel.key)
            self._anchors.drop(channel.key)
        if self.job.line is not None:
            self.job.line.submit(functools.partial(self._clear_store, named, channels))
        self.disconnect(channels, deadline)
        for channel in set(channels).intersection(self._channels):
            self._channels.remove(channel)

    def stop_calls(self, channels: Sequence[Channel], patient: bool) -> Deadline:
        """See the calls under way to their end. Returns the deadline for the rest of the closing."""
        for channel in channels:
            channel.stop_calls()
        for channel in channels:
            if patient and channel.gpu is not None:
                channel.gpu.await_returned_calls()
        deadline = Deadline(self._settings.teardown_timeout)
        groups = {channel.key: channel.members.ranks for channel in channels if channel.members.index >= 0}
        prepare_to_close(self.job, groups, deadline, patient)
        return deadline

    def disconnect(self, channels: Sequence[Channel], deadline: Deadline) -> None:
        aborted = self.job.failure is not None
        deadline = Deadline(min(deadline.remaining, REAP_SECONDS) if aborted else max(deadline.remaining, REAP_SECONDS))
        steps = [functools.partial(channel.close_transports, deadline.remaining) for channel in channels]
        steps += [functools.partial(it.process_group.close, aborted) for it in channels if it.process_group]
        # NCCL shuts down in step with the other members, who may take their groups in another order.
        for error in all_at_once("reaper", steps, deadline):
            if not (aborted and isinstance(error, TimeoutError)):
                log.warning("Could not close a process group: %r", error)

    def release(self) -> None:
        self._backends.release()

    def _clear_store(self, named: Sequence[Channel], channels: Sequence[Channel], board: Board) -> None:
        for channel in named:
            board.withdraw_declaration(channel.members.name)
        for channel in channels:
            if channel.members.index >= 0 and channel.members.size > 1:
                board.clear_group(
                    channel.key, channel.members.size, self._backends.keys_of(channel.key, channel.members)
                )

    def _declare(self, name: str, ranks: tuple[int, ...]) -> None:
        if self.job.line is not None:
            self.job.line.submit(lambda board: board.declare(name, ranks))

    def _next_key(self, name: str, ranks: tuple[int, ...]) -> str:
        """Made only of what all members know alike, never of what else this rank has created."""
        digest = hashlib.sha256(json.dumps([name, ranks]).encode()).hexdigest()[:20]
        self._times_made[digest] += 1
        return f"{digest}-{self._times_made[digest]}"

    def _connect(
        self, members: Members, key: str, backend: str, timeout: float, public: OwnedGroup | BorrowedGroup
    ) -> Transport:
        job = self.job
        verb = "adopt" if isinstance(public, BorrowedGroup) else "create"
        with self._opening(members, key, Call(verb, (repr(members.name), str(list(members.ranks)))), timeout) as wait:
            note = [f"{verb} on {backend}", Wish.of(self._settings.network)]
            notes = meet(job, wait, note, lambda: self._look_for_dead_end(wait))
            if len(set((texts := {rank: it[0] for rank, it in notes.items()}).values())) > 1:
                title = f"ranks disagree on how to open group {members.name!r}"
                advice = "Every member must make the same call, with the same `backend`."
                job.fail_and_raise(blame.for_disagreement(title, texts, advice, group=members.name, op=verb))
            wait.timeout = wait.waited + max(timeout, CONNECT_SECONDS)
            host = connect_natively(job, lambda: self._backends.new_transport(members, key, timeout))
            connect_natively(job, public.get)
            if isinstance(host, MissingTransport):
                return host
            return self._share_memory(members, wait, {rank: it[1] for rank, it in notes.items()}, host) or host

    @contextlib.contextmanager
    def _opening(self, members: Members, key: str, call: Call, timeout: float) -> Iterator[Wait]:
        require_no_call_under_way()
        wait = Wait(members.name, key, replace(call, number=0, source=calling_line()), members.ranks, timeout)
        self.job.ledger.begin(wait)
        try:
            with failing_the_job(self.job, wait):
                yield wait
        finally:
            self.job.ledger.end(wait)

    def _share_memory(
        self, members: Members, wait: Wait, notes: dict[int, Any], messages: Transport
    ) -> ShmTransport | None:
        job, wishes = self.job, {rank: Wish(*notes[rank]) for rank in members.ranks}
        exchange = functools.partial(meet, job, replace(wait, key=f"{wait.key}/memory"))
        link = shared_memory.connect(job.rank, wishes, job.roster.are_on_one_machine(members.ranks), exchange)
        if not isinstance(link, str):
            return ShmTransport(link, members.ranks, members.index, self._is_checked, messages)
        if any(wish.is_required for wish in wishes.values()):
            raise ValueError(
                f"`transport` is 'shm', but group {members.name!r} cannot share memory: {link}. Use 'auto'."
            )
        log.debug("Group %r does not share memory: %s.", members.name, link)
        return None

    def _look_for_dead_end(self, wait: Wait) -> None:
        """Fail before the deadline if a missing member never will come."""
        job = self.job
        declared, beats = job.ask(lambda board: (board.declarations(wait.group, wait.peers), board.beats(wait.peers)))
        dissenters = {rank for rank, ranks in declared.items() if tuple(ranks) != wait.peers}
        if not dissenters and LEFT not in beats.values():
            return
        reports = roll_call(job, set(wait.peers))
        if cause := blame.for_dead_end(job.rank, wait, declared, reports, job.roster):
            job.fail_and_raise(cause)
