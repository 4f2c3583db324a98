"""One job of a collective, from opening its groups to closing or aborting them."""

import contextlib
import functools
import logging
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from fabric_pg import _compat, _mesh
from fabric_pg._compat import GlooRequest
from fabric_pg._connector import Connector, require_backend
from fabric_pg._control.abort import REAP_SECONDS, AbortState, abort_at_once, run_steps
from fabric_pg._control.board import client_behind
from fabric_pg._control.cause import Cause
from fabric_pg._control.departure import sign_off
from fabric_pg._control.job import Job, format_error
from fabric_pg._control.ledger import Wait
from fabric_pg._control.process_exit import ExitHook, is_failure, set_the_exit_code
from fabric_pg._control.symptoms import fail_because_of
from fabric_pg._control.waiting import failing_the_job, meet
from fabric_pg._errors import CollectiveError
from fabric_pg._hosting import StoreHost
from fabric_pg._launch import Launch
from fabric_pg._network.hanging_up import hang_up_on
from fabric_pg._network.offers import Binding
from fabric_pg._ops import in_place
from fabric_pg._ops.channel import Channel
from fabric_pg._scope import Scope
from fabric_pg._settings import NODE, WORLD, Settings
from fabric_pg._settlement import Settlement
from fabric_pg._site import Site, note_job
from fabric_pg._threads import Deadline, all_at_once
from fabric_pg._transports.c10d import abort_group
from fabric_pg._transports.process_groups import ABORTED, OwnedGroup, keep_forever, keep_from_the_exit
from fabric_pg._transports.protocol import Call
from fabric_pg._watch import Watch

log = logging.getLogger("fabric_pg")

_FOREVER = 1e9


def require_fit(settings: Settings, rank: int, size: int, backend: str) -> None:
    """Raise what can be known to be wrong without asking another rank."""
    settings.declared_groups(rank, size)
    require_backend(backend)


class Session:
    def __init__(self, settings: Settings, scope: Scope, site: Site) -> None:
        self.site = site
        self.settings = settings
        self._scope = scope
        self._connector: Connector | None = None
        # Process groups that we have aborted or let go of, and that the user may still hold.
        self.former_groups: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()
        self._device_mesh: DeviceMesh | None = None
        self._steps: Channel | None = None
        self._borrowed: weakref.ref[ProcessGroup] | None = None
        self._exchanges = 0
        self._pid = os.getpid()
        self._closing = threading.RLock()
        self._is_closed = False
        store = site.store if site.size > 1 else None
        self.job = Job(site.rank, site.size, store, site.store_host, self._abort, self._process_groups)
        self.watch = Watch(self.job, settings, scope.request_stop, self._process_groups)
        self.launch = Launch(self.job, settings, self.watch)
        self.settlement = Settlement(self.job, self._channels)
        has_duties = site.size > 1 or settings.on_abort or site.default_group == "owned"
        self._exit_hook = ExitHook(functools.partial(self.close, is_done=True, exiting=True)) if has_duties else None

    @property
    def is_open(self) -> bool:
        return not self._is_closed and self._pid == os.getpid()

    @property
    def has_gloo(self) -> bool:
        return isinstance(self.launch.binding, Binding)

    @property
    def is_outdated(self) -> bool:
        """Whether the default group on which it runs has been destroyed or replaced."""
        return self._borrowed is not None and (dist.group.WORLD is None or self._borrowed() is not dist.group.WORLD)

    @property
    def is_in_use(self) -> bool:
        """Whether the program can still reach its collective or a handle, or may hold one of its process groups."""
        owned = (it.process_group.peek() for it in self._channels() if isinstance(it.process_group, OwnedGroup))
        return self._scope.is_leased or any(group is not None and _compat.is_registered(group) for group in owned)

    def meet(self) -> None:
        """Begin ahead of Lightning's default group, so that the ranks watch each other. `continue_on` does the rest."""
        with self.closing_on_error():
            self.launch.meet(self.site)

    def build_default_gloo(self, request: GlooRequest) -> bool:
        """For the first Gloo backend after `meet`. Returns whether it was that."""
        if self.launch.binding is not None:
            return False
        with self.closing_on_error():
            self.launch.settle_network(self.site, needs_gloo=True)
            self.launch.build_for_lightning(self.site, request)
        return True

    def open(self) -> None:
        """Every rank calls this. It leaves nothing behind if it raises."""
        with self.closing_on_error():
            if self.site.heritage is not None:
                self.launch.resume(self.site)
            elif self.launch.binding is None:
                self.launch.settle_network(self.site, self._needs_gloo())
            if self.site.default_group == "owned" or (self.site.heritage and self.site.heritage.lacks_default_group):
                self.launch.create_default_group(self.site)
            try:
                require_fit(self.settings, self.site.rank, self.site.size, self.site.backend)
            except ValueError:
                # The ranks have the same settings, so each has this error to show, and none needs a peer's.
                self.close()
                raise
            self._open_groups()

    @contextlib.contextmanager
    def closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close(error)
            raise

    def close(self, error: BaseException | None = None, is_done: bool = False, exiting: bool = False) -> None:
        """In order, or by abort if the job has failed or `error` fails it. `is_done` says that the program ends."""
        if self._pid != os.getpid():
            return
        job, seconds = self.job, self.settings.teardown_timeout
        if not self._closing.acquire(timeout=Deadline(seconds).remaining):
            return
        try:
            if self._is_closed:
                return
            self._is_closed = True
            if error is not None:
                # Python has just printed torch's error, which names nobody.
                if fail_because_of(job, error) and exiting and job.failure is not None:
                    log.error("The cause: %s: %s", job.failure.kind.__name__, job.failure.message)
                job.is_reported = True
            # In a `finally` block this may be a failure, and in an `except` block it may be none.
            handling = sys.exc_info()[1]
            last_words = format_error(handling) if handling is not None and is_failure(handling) else ""
            used_gpu = any(channel.gpu and channel.gpu.was_used for channel in self._channels())
            deadline = Deadline(seconds)
            try:
                if exiting and job.store_host == job.rank and job.failure is None:
                    # It would stay for them anyway, but with no warning and no timeout.
                    with contextlib.suppress(CollectiveError):
                        self.watch.unanimity.await_the_late(self.patience)
                    deadline = Deadline(seconds)
                if self._connector is not None and job.failure is None:
                    deadline = self._connector.stop_calls(self._channels(), patient=not last_words)
            except BaseException as interruption:
                job.fail_with(interruption)
                raise
            finally:
                self._leave(deadline, last_words, is_done, exiting)
            if job.failure is not None and not (job.is_reported or last_words):
                job.is_reported = True
                # NCCL calls return before they are known to be right, and no later call is left to say otherwise.
                if (used_gpu or is_done) and not exiting:
                    raise job.failure.error()
                log.error("The job has failed: %s", job.failure.message)
                if exiting:
                    set_the_exit_code(1)
        finally:
            self._closing.release()

    def continue_on(self, site: Site) -> None:
        """A Fabric or Trainer starts on a collective that is already open."""
        self.job.raise_if_failed()
        if (site.rank, site.size) != (self.site.rank, self.site.size):
            raise RuntimeError(
                f"The collective in `plugins` is open as rank {self.site.rank} of {self.site.size}, but this run "
                f"is rank {site.rank} of {site.size}. Give this run a collective of its own."
            )
        if self._connector is None:
            if self._exit_hook is not None:
                # Lightning has registered its own by now, which has no deadline.
                self._exit_hook.go_first()
            self.site = replace(site, store=self.site.store)
            self.open()
        self.site = replace(self.site, is_attached=True)

    def channel(self, name: str = WORLD) -> Channel:
        return self._scope.channel(name)

    def wait_for_all(self, op: str) -> None:
        """A barrier of the world that is meant to be long, and so neither warns nor times out."""
        self.channel().run(lambda: in_place.named_barrier(op, is_quiet=True), _FOREVER)

    def exchange(self, op: str, note: Any) -> dict[int, Any]:
        """Everybody's note, by way of the store. Every rank makes the same calls of this."""
        job, self._exchanges = self.job, self._exchanges + 1
        if job.line is None:
            return {job.rank: note}
        job.raise_if_failed()
        wait = Wait(WORLD, f"exchange-{self._exchanges}", Call(op, number=0), tuple(range(job.size)), self.patience)
        job.ledger.begin(wait)
        with failing_the_job(job, wait):
            notes = meet(job, wait, note)
        job.ledger.end(wait)
        job.ledger.forget_group(wait.key)
        return notes

    @property
    def patience(self) -> float:
        """For a rank that is late between two runs, which Lightning would wait for with its own timeout."""
        default = dist.group.WORLD
        return max(self.site.launch_timeout, (default is not None and _compat.timeout_of(default)) or 0)

    def meet_before_step(self) -> None:
        """A barrier on the CPU that no call of the program's can pair with. It has the default group's timeout."""
        self.job.raise_if_failed()
        if self._connector is None or not self.has_gloo:
            return
        if self._steps is None:
            default = cast(ProcessGroup, dist.group.WORLD)
            ranks, timeout = tuple(range(self.site.size)), _compat.timeout_of(default)
            self._steps = self._connector.open(WORLD, ranks, timeout=timeout, borrowed=default)
        # Not as an operation: a signal handler, such as Lightning's for SLURM, may make calls of its own meanwhile.
        assert self._steps.host is not None
        self._steps.host.run(in_place.named_barrier("the Trainer's barrier before a step"), self._steps.timeout)

    def channel_for_ddp(self, group: ProcessGroup) -> Channel | None:
        return self._scope.connector.open_for_ddp(group)

    def _get_device_mesh(self) -> DeviceMesh:
        sizes = _mesh.solve(self.settings.mesh, self.site.size)
        if not sizes:
            raise ValueError("There is no `device_mesh` without a mesh. Pass one, such as `mesh={'dp': -1}`.")
        if self.site.default_group == "none":
            if not self.site.is_attached:
                raise RuntimeError("A `DeviceMesh` needs torch's default group. Call `setup()` without `store`.")
            if not dist.is_initialized():
                self.launch.init_default_group(self.site, dist.HashStore(), {"backend": self.site.backend})
        groups = [self._scope.channel(axis).hand_out_process_group() for axis in sizes]
        mesh = self._device_mesh
        if mesh is None or mesh.get_all_groups() != groups:
            ranks = torch.arange(self.site.size, device="cpu").view(*sizes.values())
            mesh = DeviceMesh.from_group(groups, self.site.device_type, ranks, mesh_dim_names=tuple(sizes))
            self._device_mesh = mesh
        return mesh

    def _needs_gloo(self) -> bool:
        """Whether the job would use Gloo without us, or has asked for it."""
        site = self.site
        if self.settings.check is True and site.size > 1:
            return True
        if self.settings.backend == "gloo" or "gloo" in str(site.init_arguments.get("backend")).lower():
            return True
        return site.backend == "gloo" and (site.size > 1 or site.default_group == "owned")

    def _open_groups(self) -> None:
        site, scope = self.site, self._scope
        assert self.launch.binding is not None
        self._connector = Connector(
            self.job, site, self.settings, self.launch.prefix, self.launch.binding, self.launch.anchors
        )
        scope.open(self._connector, self._get_device_mesh)
        note_job(site, self.job.roster)
        if site.default_group == "borrowed":
            self._borrowed = weakref.ref(cast(ProcessGroup, dist.group.WORLD))
        default = None if site.default_group == "none" else dist.group.WORLD
        if default is not None and _compat.backend_name(default) != site.backend:
            default = None
        scope.add(WORLD, lambda connector: connector.open(WORLD, tuple(range(site.size)), borrowed=default))
        groups = {
            NODE: self.job.roster.on_this_host(),
            **self.settings.declared_groups(site.rank, site.size),
        }
        for name, ranks in groups.items():
            scope.add(name, functools.partial(Connector.open, name=name, ranks=ranks))
        log.debug("Rank %d of %d has opened the groups %s.", site.rank, site.size, list(scope.channels))

    def _channels(self) -> list[Channel]:
        return [] if self._connector is None else self._connector.channels()

    def _process_groups(self) -> list[ProcessGroup]:
        """Those that a failure would abort now."""
        site, groups = self.site, [self.launch.own_default_group]
        for channel in self._channels():
            # Somebody else's communicator is aborted only if one of our calls may be stuck in it.
            if isinstance(channel.process_group, OwnedGroup) or (
                channel.process_group and not site.is_attached and channel.gpu and channel.gpu.may_be_busy
            ):
                groups.append(channel.process_group.peek())
        if site.is_attached and site.default_group != "none":
            groups += _compat.registered_groups()
        return list({group for group in groups if group is not None})

    def _abort(self, cause: Cause) -> None:
        site, channels, groups = self.site, self._channels(), self._process_groups()
        self.job.ended_at_failure = self.job.roster.ended(range(site.size))
        self.former_groups.update(groups)
        ABORTED.update(dict.fromkeys(self.former_groups, cause.message))
        aborts: list[Callable[[], None]] = [channel.host.transport.abort for channel in channels if channel.host]
        aborts += [functools.partial(self._abort_group, group) for group in groups]
        if isinstance(self.launch.binding, Binding) and self.launch.binding.is_lazy:
            aborts.append(self._abort_lazy_backends)
        if self.job.has_lost_store and site.store is not None and (client := client_behind(site.store)):
            aborts.append(functools.partial(hang_up_on, client.host, client.port))
        self.job.are_groups_aborted = abort_at_once(aborts, Deadline(self.settings.teardown_timeout))
        self.settlement.note_abort()
        del groups, aborts
        run_steps(self.settings.on_abort, AbortState(site.rank, site.size, self.job.generation, cause.error()))

    def _abort_group(self, group: ProcessGroup) -> None:
        if _compat.backend_name(group) == "nccl":
            # It may end a peer's call as if that had succeeded, and only the store can tell the peer otherwise.
            self.job.await_publication(self.settings.teardown_timeout / 2)
        abort_group(group, with_gloo=not self.launch.is_anchored(group))

    def _abort_lazy_backends(self) -> None:
        # By then the peers know too, and start no connection that would kill this process.
        time.sleep(min(2 * self.job.tick, self.settings.teardown_timeout / 2))
        self.launch.anchors.close_sockets()

    def _leave(self, deadline: Deadline, last_words: str, is_done: bool, exiting: bool) -> None:
        job = self.job
        job.end()
        job.ledger.obstruct_all()
        has_failed = job.failure is not None
        if self._exit_hook is not None:
            self._exit_hook.cancel()
        self.watch.stop()
        self.launch.close()
        if not has_failed:
            sign_off(job, last_words, is_done)
        if not job.await_abort(deadline):
            log.warning("The abort did not finish within `teardown_timeout`. Does an `on_abort` step hang?")
        patience = REAP_SECONDS if has_failed else max(deadline.remaining, REAP_SECONDS)
        board = None if job.line is None else job.line.close(patience)
        self.launch.anchors.drop_all()
        self._free_groups(deadline)
        log.debug("Rank %d has closed its groups.", job.rank)
        if has_failed and exiting:
            keep_forever(self.former_groups)
        elif has_failed:
            keep_from_the_exit(self.former_groups)
        store, self.site = self.site.store, replace(self.site, store=None)
        if store is not None and board is not None and job.store_host == job.rank:
            host = StoreHost(store, job, self.settings, self.former_groups, self.launch.is_anchored)
            if self.site.default_group == "borrowed" and not (exiting or has_failed):
                host.stay_until_exit(board)
            else:
                host.stay(board, deadline if has_failed or last_words else Deadline(math.inf), exiting)

    def _free_groups(self, deadline: Deadline) -> None:
        self._device_mesh = self._steps = None
        if self._connector is not None:
            self._scope.close()
            channels = self._channels()
            owned = (it.process_group.peek() for it in channels if isinstance(it.process_group, OwnedGroup))
            self.former_groups.update(group for group in owned if group is not None)
            self._connector.disconnect(channels, deadline)
            self._connector.release()
            self._connector = None
        if self.launch.own_default_group is not None:
            self.former_groups.add(self.launch.own_default_group)
            seconds = deadline.remaining if self.job.failure is None else min(deadline.remaining, REAP_SECONDS)
            all_at_once("reaper", [self._destroy_default_group], Deadline(seconds))

    def _destroy_default_group(self) -> None:
        group, self.launch.own_default_group = self.launch.own_default_group, None
        if group is dist.group.WORLD:
            dist.destroy_process_group()
