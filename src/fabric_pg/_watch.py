"""What runs beside one job's program: the monitor with its duties, and the signal handlers."""

import contextlib
import logging
import signal
import time
from collections.abc import Callable, Iterator

from torch.distributed import ProcessGroup

from fabric_pg._control.abort import REAP_SECONDS
from fabric_pg._control.interruption import Interruption
from fabric_pg._control.job import Job
from fabric_pg._control.last_resort import LastResort
from fabric_pg._control.monitor import Duty, Monitor
from fabric_pg._control.signals import ARRIVALS, Handler
from fabric_pg._control.stopping import StopAgreement
from fabric_pg._control.termination import Termination
from fabric_pg._control.unanimity import Unanimity
from fabric_pg._settings import Settings
from fabric_pg._site import Site
from fabric_pg._threads import Deadline
from fabric_pg._transports.nccl_watchdog import muzzled_watchdog

log = logging.getLogger("fabric_pg")


class Watch:
    """A job of one rank has only its stop signals. Signals and the exit belong to a job on the main thread."""

    def __init__(
        self,
        job: Job,
        settings: Settings,
        request_stop: Callable[[], None],
        process_groups: Callable[[], list[ProcessGroup]],
    ) -> None:
        self.stop_agreement = StopAgreement(job)
        self.unanimity = Unanimity(job, process_groups, settings.teardown_timeout / 2)
        self._job = job
        self._settings = settings
        self._request_stop = request_stop
        self._stop_signals = set(settings.stop_signals)
        self._monitor: Monitor | None = None
        self._termination: Termination | None = None
        self._undo = contextlib.ExitStack()

    def start(self, site: Site) -> None:
        job, settings = self._job, self._settings
        if self._stop_signals and not job.program.is_main:
            log.warning("`stop_signals` has no effect, because the collective was not opened on the main thread.")
        if job.line is not None:
            if site.is_attached and site.device_type == "cuda":
                # It answers for the groups that the program has yet to make, too.
                self._undo.enter_context(muzzled_watchdog())
            duties = self._take_duties(site) if job.program.is_main else []
            errands = [self.stop_agreement.visit, self.unanimity.visit]
            self._monitor = Monitor(job, settings.heartbeat_timeout, settings.warn_after, duties, errands)
            self._undo.callback(self._monitor.stop, REAP_SECONDS)
        self.hear_stop_signals()

    def watch_peers(self) -> None:
        if self._monitor is not None:
            self._monitor.pulse.watch_peers()

    def hear_stop_signals(self) -> None:
        """Go ahead of the handlers that are installed now."""
        for signum in self._stop_signals if self._job.program.is_main else ():
            self._undo.callback(Handler(signum, self._request_stop).cancel)

    def stop(self) -> None:
        self._stop_signals.clear()
        self._undo.close()

    def may_be_left_out(self, timeout: float) -> bool:
        """By a recovery with this `timeout`. After a suspension, it waits until that is known."""
        job, monitor = self._job, self._monitor
        if monitor is None:
            return False
        Deadline(timeout).poll_until(lambda: job.failure is not None or not monitor.may_have_been_missed)
        return job.failure is not None and (monitor.may_have_been_missed or time.monotonic() > job.failed_at + timeout)

    def stop_grace(self) -> None:
        """After `stop`, for a job that is to go on."""
        if self._termination is not None:
            self._termination.stop_grace()

    @contextlib.contextmanager
    def stop_signals_heard(self) -> Iterator[None]:
        """Between this job and the next."""
        with contextlib.ExitStack() as undo:
            for signum in set(self._settings.stop_signals) - {signal.SIGINT} if self._job.program.is_main else ():
                undo.callback(Handler(signum, self._request_stop).cancel)
            yield

    def _take_duties(self, site: Site) -> list[Duty]:
        job, seconds = self._job, self._settings.teardown_timeout
        ARRIVALS.open()
        self._undo.callback(ARRIVALS.close)
        last_resort = LastResort(job, seconds, speaks_for_process=site.is_attached)
        self._undo.callback(last_resort.close)
        duties: list[Duty] = [last_resort]
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            duties.append(
                interruption := Interruption(job, self._request_stop if signal.SIGINT in self._stop_signals else None)
            )
            self._stop_signals.discard(signal.SIGINT)
            self._undo.callback(interruption.close)
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and signal.SIGTERM not in self._stop_signals:
            duties.append(termination := Termination(job, seconds, last_resort.exit_if_stuck))
            self._termination = termination
            self._undo.callback(termination.close, keep_grace=site.is_attached)
        return duties
