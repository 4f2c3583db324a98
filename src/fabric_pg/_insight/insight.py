"""One generation's insight: it owns the folder and the watches, and tells them what the program does."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal

import psutil
from torch import Tensor
from torch.distributed import Store
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from fabric_pg._c10d.stores import tcp_client_of
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.store import ControlStore
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._errors import CollectiveError, GroupClosedError
from fabric_pg._insight import folder, probes, record, status, stragglers
from fabric_pg._insight.gradients import GradientWatch
from fabric_pg._insight.replicas import ReplicaWatch
from fabric_pg._process.clock import Deadline
from fabric_pg._process.logs import log, log_once, logging_errors
from fabric_pg._process.processes import ProcessId
from fabric_pg._process.threads import Task

OnDivergence = Literal["warn", "raise", "ignore"]

# The longest that the program waits for a file system, and for a verdict that needs other ranks.
_FOLDER_SECONDS = 1.0
_VERDICT_SECONDS = 2.0
_VERDICT_SECONDS_TO_RAISE = 10.0
_DIVERGENCES = (Reason.LAYOUTS_DIFFER, Reason.WEIGHTS_DIFFER)

# By pid, since a fork inherits it. To a user, the recoveries and runs of the same processes are one job.
_jobs: dict[int, str] = {}


class Insight:
    """Nothing here raises, but a divergence under `on_divergence="raise"`. A job of one rank never opens it."""

    def __init__(self, control: ControlPlane, on_divergence: OnDivergence, report_dir: str | None) -> None:
        self.journal = control.journal
        self._control = control
        self._on_divergence = on_divergence
        self._folder = folder.JobFolder(report_dir, control.rank)
        self._name = ""
        self._ticks = self._runs = self._steps = 0
        self._ask_step: Callable[[], int | None] = lambda: None
        self._warnings: list[str] = []
        self._status = status.StatusWriter(control, self._step)
        self._stragglers = stragglers.StragglerWatch(control, self._warn)
        self._recorder: record.Recorder | None = None
        self._probes = contextlib.ExitStack()
        self._gradients, self._replicas = self._new_watches()

    # The generation's life.

    def open(self, store: Store, generation: int) -> None:
        """Before the ranks meet, so that a launch that hangs or fails can be seen too."""
        control, own = self._control, folder.new_name()
        job, name = control.request(lambda client: client.claim("folder", None, [_jobs.get(os.getpid(), own), own]))
        _jobs[os.getpid()] = job
        with logging_errors("make the job's folder"):
            record.forget_error_file()
            address = _address(job, name, generation, control.size, store)
            is_main = threading.current_thread() is threading.main_thread()
            if Task("record", lambda: self._folder.open(address)).poll(_FOLDER_SECONDS) and is_main:
                self._folder.dump_crash()
            self._recorder = record.Recorder(
                control, address, self._folder, self._status, self._warnings, self._last_words, store
            )
            control.record_failure_with(self._recorder)
            self._name = name
            self._probes.enter_context(probes.probing(self))

    def watch_processes(self) -> None:
        """Once the ranks have met."""
        self._control.fates.watch(self._control.processes.local_pids, lambda: self._folder.path)

    def respond(self, store: ControlStore) -> bool:
        """Runs on the store worker, at every tick."""
        if self._name:
            self._ticks += 1
            if self._ticks % status.TICKS_PER_STATUS == 1:
                self._status.post(store, self._name)
            self._gradients.tick(store)
            self._replicas.tick(store)
            if self._ticks % stragglers.TICKS_PER_LOOK == 0:
                self._stragglers.look(store)
        return True

    def sign_off(self) -> None:
        """Before an orderly end."""
        with logging_errors("post this rank's status"):
            if name := self._name:
                last = self._status.take(calls=4) | {"state": "finished"}
                self._name = ""
                self._control.submit(lambda store: store.post_status(name, last))

    def close(self) -> None:
        self._name = ""
        self._probes.close()
        self._control.fates.close()
        if self._recorder is not None:
            self._recorder.close()
            keep = (cause := self._control.failure.cause) is not None and not cause.is_planned
            Task("record", lambda: self._folder.close(keep), may_run_inline=True).poll(_FOLDER_SECONDS)

    # What the program does.

    def begin_run(self, ask_step: Callable[[], int | None]) -> None:
        """`ask_step` gives a Trainer's `global_step`."""
        self._runs, self._steps, self._ask_step = self._runs + 1, 0, ask_step
        self._gradients, self._replicas = self._new_watches()

    def watch_model(self, model: Module, is_replicated: bool) -> None:
        """All ranks of its group have just set it up."""
        if isinstance(model, DistributedDataParallel):
            with self._explaining("compare the replicas"):
                self._gradients.watch(model)
                if is_replicated and self._on_divergence != "ignore":
                    self._replicas.watch(model)
                    self._settle()
            self._raise_if_diverged()

    def end_step(self, optimizer: Any) -> None:
        # In every step, where a context manager would take as long as the work.
        try:
            self.journal.end_step(step := self._step())
            self._gradients.end_step()
            self._replicas.end_step(optimizer, step + 1)
        except Exception as error:
            log_once("note an optimizer step", error)
        self._steps += 1

    def end_epoch(self) -> None:
        if self.journal.is_program_thread and self._control.is_own_process:
            with self._explaining("compare the replicas"):
                self._replicas.compare("epoch", self._step(), only_if_stepped=True)

    @contextlib.contextmanager
    def saving_checkpoint(self) -> Iterator[None]:
        with self._explaining("compare the replicas"):
            self._replicas.compare("checkpoint", self._step(), only_if_stepped=False)
            if self._on_divergence == "raise":
                self._settle()
        self._raise_if_diverged()
        self.journal.begin_activity("saving")
        try:
            yield
        finally:
            self.journal.end_activity()

    def end_run(self) -> None:
        """For a run without an exception."""
        self.finish()
        self._raise_if_diverged()

    def finish(self) -> None:
        """The process may end next, so it waits a little for what has yet to be said."""
        with self._explaining("compare the replicas"):
            self._replicas.end()
            self._settle()

    def note_exception(self) -> None:
        """It may be the program's own complaint about a NaN."""
        with self._explaining("look for a NaN in the gradients"):
            self._gradients.read(Deadline(0))

    def before_reduction(self, bucket: Tensor) -> None:
        try:
            self._gradients.before_reduction(bucket)
        except Exception as error:
            log_once("look for a NaN in the gradients", error)

    def check_gradients(self, gradients: list[tuple[str, Tensor]]) -> None:
        self._gradients.check(gradients)

    def note_scaled(self, loss: Tensor, scale: Tensor) -> None:
        self._gradients.note_scaled(loss, scale)

    def _new_watches(self) -> tuple[GradientWatch, ReplicaWatch]:
        control, raises = self._control, self._on_divergence == "raise"
        return GradientWatch(control, self._runs, self._step, self._warn), ReplicaWatch(
            control, self._runs, raises, self._warn
        )

    def _step(self) -> int:
        return self._steps if (step := self._ask_step()) is None else step

    def _warn(self, text: str) -> None:
        self._warnings.append(text)
        log.warning("%s", text)

    def _last_words(self, store: ControlStore) -> None:
        self._gradients.decide_now(store)

    @contextlib.contextmanager
    def _explaining(self, activity: str) -> Iterator[None]:
        """The job's failure is for the program's own next call to raise."""
        with logging_errors(activity), contextlib.suppress(CollectiveError, GroupClosedError, TimeoutError):
            yield

    def _settle(self) -> None:
        control, gradients, replicas = self._control, self._gradients, self._replicas
        if not self._name or control.has_failed:
            return
        deadline = Deadline(_VERDICT_SECONDS_TO_RAISE if self._on_divergence == "raise" else _VERDICT_SECONDS)
        gradients.read(deadline)
        replicas.read(deadline)
        try:
            if replicas.is_undecided:
                deadline.poll_until(lambda: control.request(replicas.is_decided, deadline))
                if self._on_divergence == "raise":
                    control.request(control.poll_failure, deadline)
        finally:
            replicas.stop_waiting()
        Deadline(_VERDICT_SECONDS).poll_until(lambda: control.has_failed or not gradients.is_undecided)

    def _raise_if_diverged(self) -> None:
        failure = self._control.failure
        if failure.cause is not None and failure.cause.reason in _DIVERGENCES and not failure.is_delivered:
            with failure.delivering():
                self._control.raise_if_failed()


def _address(job: str, name: str, generation: int, size: int, store: Store) -> folder.Address:
    process, client = ProcessId.of_this_process(), tcp_client_of(store)
    return folder.Address(
        version=folder.FORMAT_VERSION,
        job=job,
        name=name,
        opened=time.time(),
        generation=generation,
        size=size,
        # Its arguments may have secrets.
        program=os.path.basename(sys.argv[0]) if sys.argv else "",
        host=process.host,
        pid_namespace=process.pid_namespace,
        pid=process.pid,
        started=psutil.Process().create_time(),
        store=None if client is None else (client.host, client.port),
    )
