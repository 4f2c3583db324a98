"""One rank's end of the control plane."""

import os
import socket
import threading
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar, cast

import torch
from torch.distributed import Store

from fabric_pg._c10d.stores import tcp_client_of
from fabric_pg._control.failure import FailureState
from fabric_pg._control.journal import Journal
from fabric_pg._control.store import FAILED, SIGNED_OFF, ControlStore
from fabric_pg._control.store_worker import StoreWorker
from fabric_pg._control.tracker import OpTracker, PendingOp
from fabric_pg._control.unconfirmed import UnconfirmedCalls
from fabric_pg._diagnosis import blame
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._diagnosis.records import LONGEST_TEXT, RankReport
from fabric_pg._errors import CollectiveError, GroupClosedError
from fabric_pg._process import clock, deadman
from fabric_pg._process.clock import Deadline
from fabric_pg._process.fates import Fates, describe_fate
from fabric_pg._process.limits import require_resources
from fabric_pg._process.logs import log, logging_errors
from fabric_pg._process.processes import ProcessId, ProcessTable
from fabric_pg._process.threads import Outcome, Task, is_our_thread

T = TypeVar("T")

# Every wait is cut into slices this long. Between them it checks for a failure, and Python handles signals.
SLICE = 0.025

_TICK = 0.15
# Larger jobs tick more slowly, so that the store gets no more requests than from this many ranks.
_RANKS_AT_FULL_RATE = 384
# What the control plane needs to start.
_OWN_SOCKETS, _OWN_THREADS = 4, 3
_LONGEST_ABORT = 10.0


def tick_of(size: int) -> float:
    return _TICK * max(size / _RANKS_AT_FULL_RATE, 1)


class FailureRecorder:
    """Keeps a record of a failure. This one keeps none."""

    def prepare(self, cause: Cause) -> Cause:
        """Before the program can hear of it. Returns the cause with the record's path."""
        return cause

    def begin(self, cause: Cause) -> None:
        """Once, for the first cause. It must not block."""

    def post(self, store: ControlStore) -> None:
        """As part of this rank's last request."""

    def wait(self, seconds: float) -> None:
        """Until this rank has written what it has to."""


class ControlPlane:
    """Connects a rank to its peers through the job's store, and fails the job on all of them.

    A job of one rank has no store, and starts no thread until it fails.
    """

    def __init__(
        self,
        rank: int,
        size: int,
        store: Store | None,
        store_host: int | None,
        abort: Callable[[Cause], None],
        describe_program: Callable[[RankReport], None] = lambda report: None,
    ) -> None:
        """`store_host` is the rank whose process serves the store. `describe_program` fills in a full report."""
        self.rank = rank
        self.size = size
        self.store_host = store_host
        # How often this rank polls the store.
        self.tick = tick_of(size)
        self.tracker = OpTracker()
        self.journal = Journal()
        self.fates = Fates()
        self.unconfirmed = UnconfirmedCalls()
        self.failure = FailureState(self.tracker, self._sign_off, abort)
        self.has_lost_store = False
        # That of this rank's NCCL calls, from the first on.
        self.gpu: torch.device | None = None
        self._gpu_is_free = threading.Event()
        self.store_prefix = ""
        # Whether some rank had closed the job in good order before it failed.
        self.had_departures = False
        self._describe_program = describe_program
        self._recorder = FailureRecorder()
        self._ranks_beside_launcher: tuple[int, ...] = ()
        self._publication: Outcome[Cause | None] | None = None
        self._pid = os.getpid()
        self.set_processes(ProcessTable(rank, {rank: ProcessId.of_this_process()}))
        self.worker: StoreWorker | None = None
        if store is not None:
            self._connect(store)

    def set_processes(self, processes: ProcessTable) -> None:
        """Once the ranks have met."""
        self.processes = processes
        self._watched_locally = list(processes.local_pids)

    def record_failure_with(self, recorder: FailureRecorder) -> None:
        self._recorder = recorder

    def await_record(self, seconds: float) -> None:
        self._recorder.wait(seconds)

    def use_gpu(self, device: torch.device) -> None:
        self.gpu = device
        deadman.use_device(device.index)

    def note_gpu_free(self) -> None:
        """NCCL's aborts have ended, or are under way in native code."""
        self._gpu_is_free.set()

    def locate_launcher(self, ranks: Sequence[int]) -> None:
        """Note the ranks on the main host. They are lost too if a launcher's store there is."""
        self._ranks_beside_launcher = () if self.rank in ranks else tuple(ranks)

    @property
    def has_failed(self) -> bool:
        return self.failure.cause is not None

    @property
    def is_own_process(self) -> bool:
        return os.getpid() == self._pid

    def require_own_process(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError("A process forked from a rank, such as a DataLoader worker, cannot use its groups.")

    def raise_if_failed(self) -> None:
        if self.failure.cause is not None:
            raise self._error_of(self.failure.cause)

    def request(self, request: Callable[[ControlStore], T], deadline: Deadline | None = None) -> T:
        """Make a store request and wait for it. Raises the job's failure, or `TimeoutError` at the deadline."""
        assert self.worker is not None
        outcome = self.worker.submit(request)
        while not outcome.poll(SLICE):
            self._raise_if_over()
            if deadline is not None and not deadline.remaining:
                raise TimeoutError("The job's store does not answer.")
        self._raise_if_over()
        return cast(T, outcome.result())

    def submit(self, request: Callable[[ControlStore], object]) -> None:
        """Make a store request without waiting, if there is a store."""
        if self.worker is not None:
            self.worker.submit(request)

    def begin(self, op: PendingOp) -> None:
        """Track a call of the program's. In this order, the store worker sees it, or it sees a deferred failure."""
        self.tracker.begin(op)
        self.fail_if_deferred()

    def full_report(self, answers: int = 0) -> RankReport:
        report = self.tracker.report(answers)
        with logging_errors("see where this rank's program is"):
            self._describe_program(report)
        return report

    def fail(self, cause: Cause, patience: float = 1.0) -> Cause:
        """Fail the job on all ranks, unless it has failed already. Returns the first cause.

        The cause is published before any socket closes, so that peers blame the right rank.
        """
        cause = own = cause.with_processes(self.processes)
        if not self.has_failed and self.worker is not None and not self.failure.is_closed:
            first = self._publication = self.worker.submit(lambda store: store.publish(own))
            if first.poll(patience) and first.error is None:
                cause = first.result() or cause
        self._accept(cause)
        return self.failure.cause or cause

    def fail_and_raise(self, cause: Cause) -> NoReturn:
        raise self._error_of(self.fail(cause)) from None

    def fail_with(self, error: BaseException) -> None:
        """Tell the peers that this rank raised."""
        if not self.has_failed:
            self.fail(blame.for_exception(self.rank, error))

    def fail_if_deferred(self) -> None:
        if (cause := self.failure.deferred) is not None and self.is_own_process:
            self.fail(cause)

    def abort(self, reason: str) -> None:
        # A child shares the rank's sockets, and would break them behind its back.
        self.require_own_process()
        kind = Reason.ABORTED_WITH_REASON if reason else Reason.ABORTED
        # A blocked call must be free within a quarter of a second, even if the store is slow.
        self.fail(Cause(kind, (self.rank,), {"detail": reason[:LONGEST_TEXT]}), patience=0.15)

    def await_publication(self, store: Store | None, seconds: float) -> None:
        """Before NCCL's abort, which may end a peer's call as if that had succeeded. Only the store can say otherwise.

        If this rank alone has lost the store, it tries a new connection. If that hangs, the peers have `seconds` in
        which to miss its heartbeat.
        """
        if self.has_lost_store and store is not None:
            Task("connect", lambda: self._publish_loss(store)).poll(seconds)
        elif self._publication is not None:
            self._publication.poll(seconds)

    def raise_if_failed_anywhere(self) -> None:
        """Ask the store, without waiting for the next tick. Every rank publishes its cause before it aborts."""
        if self.worker is not None and (cause := self.request(ControlStore.failure)) is not None:
            self._accept(cause)
            raise self._error_of(self.failure.cause or cause)

    def lose_store(self, detail: str) -> None:
        self.has_lost_store = True
        if self.store_host is None and self._ranks_beside_launcher:
            reason, ranks = Reason.LAUNCHER_LOST, self._ranks_beside_launcher
        elif self.store_host is None or self.store_host == self.rank:
            reason, ranks = Reason.STORE_LOST, ()
        else:
            reason, ranks = Reason.STORE_HOST_LOST, (self.store_host,)
            detail = describe_fate(self.fates.of(self.store_host)) or detail
        self._accept(Cause(reason, ranks, {"rank": self.rank, "detail": detail}).with_processes(self.processes))

    # The methods that take a store run on the store worker.

    def publish(self, store: ControlStore, cause: Cause) -> Cause:
        """Fail the job on all ranks, unless it has failed already. Returns the first cause."""
        first = store.publish(cause.with_processes(self.processes))
        self._accept(first)
        return first

    def poll_failure(self, store: ControlStore) -> Cause | None:
        """Take over the job's failure if there is one. A dead process on this host becomes one."""
        if (cause := store.failure()) is not None:
            self._accept(cause)
            return cause
        return self.poll_local_processes(store)

    def poll_local_processes(self, store: ControlStore) -> Cause | None:
        if not (exited := self.processes.exited(self._watched_locally)):
            return None
        beats = store.beats(exited)
        self._watched_locally = [rank for rank in self._watched_locally if rank not in exited]
        dead = tuple(rank for rank in exited if beats.get(rank) not in SIGNED_OFF)
        fates = {rank: self.fates.of(rank) for rank in dead}
        return self.publish(store, blame.for_deaths(fates)) if dead else None

    def _connect(self, store: Store) -> None:
        try:
            require_resources(self.rank, sockets=_OWN_SOCKETS, threads=_OWN_THREADS)
        except OSError as error:
            # The peers must hear of it, and there may be no thread or socket to tell them with but the caller's.
            cause = blame.for_exception(self.rank, error).with_processes(self.processes)
            raise ControlStore.of_next_job(store, self.rank, is_shared=True).publish(cause).error() from None

        def join() -> ControlStore:
            joined = ControlStore.of_next_job(store, self.rank)
            self.store_prefix = joined.prefix
            return joined

        self.worker = StoreWorker(join, self.lose_store, self.fail_with)

    def _publish_loss(self, store: Store) -> None:
        if self.store_host is not None and self.processes.exited([self.store_host]):
            return
        if (client := tcp_client_of(store)) is not None:
            # It raises if the store is gone for all. torch's client would keep trying.
            socket.create_connection((client.host, client.port)).close()
        cause = Cause(Reason.STORE_LOST, (self.rank,), {"rank": self.rank, "detail": "its connection broke"})
        ControlStore(store, self.store_prefix, self.rank).publish(cause.with_processes(self.processes))

    def _error_of(self, cause: Cause) -> CollectiveError:
        """A program that handles it may wait for its GPU with the GIL, as `torch.save` does. No abort starts then."""
        if self.gpu is not None and self.has_failed and self.is_own_process and not is_our_thread():
            clock.wait_for(self._gpu_is_free, _LONGEST_ABORT)
        return cause.error()

    def _raise_if_over(self) -> None:
        self.raise_if_failed()
        if self.failure.is_closed:
            raise GroupClosedError("The collective was torn down by another thread during this call.")

    def _accept(self, cause: Cause) -> None:
        if cause.is_planned and not self.has_failed:
            self._recorder = FailureRecorder()
        if not (self.has_failed or self.failure.is_closed) and self.failure.set(self._recorder.prepare(cause)):
            log.info("Rank %d aborts its groups: %s", self.rank, cause.message)

    def _sign_off(self) -> None:
        def write(store: ControlStore) -> None:
            self.had_departures = store.departures() > 0
            self._recorder.post(store)
            store.beat(FAILED)

        assert self.failure.cause is not None
        self._recorder.begin(self.failure.cause)
        if self.worker is not None:
            self.worker.submit_last(write)
