"""Starts the watchdog thread and installs the signal handlers of one generation."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence

from fabric_pg._c10d.abort import REAP_SECONDS
from fabric_pg._c10d.nccl_connect import intercepting_nccl
from fabric_pg._c10d.nccl_watchdog import nccl_watchdog_disabled
from fabric_pg._control.heartbeat import Responder
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.watchdog import Check, Watchdog
from fabric_pg._foreign.inspector import NcclInspector
from fabric_pg._foreign.traffic import Traffic
from fabric_pg._process import clock
from fabric_pg._process.clock import Deadline
from fabric_pg._process.logs import log
from fabric_pg._process.signals import SIGNAL_COUNTER, SignalHandler
from fabric_pg._runtime.backstop import backstop
from fabric_pg._runtime.last_resort import LastResort
from fabric_pg._runtime.nccl_connector import NcclConnector
from fabric_pg._runtime.process_groups import ProcessGroups
from fabric_pg._runtime.settings import Settings
from fabric_pg._runtime.sigint import SigintHandler
from fabric_pg._runtime.sigterm import SigtermHandler
from fabric_pg._runtime.world import WorldSpec


class Supervisor:
    """Signals and the last resort need a job that was opened on the main thread. One rank alone has no watchdog."""

    def __init__(
        self,
        control: ControlPlane,
        traffic: Traffic,
        settings: Settings,
        request_stop: Callable[[], None],
        responders: Sequence[Responder],
        process_groups: ProcessGroups,
    ) -> None:
        self._control = control
        self._traffic = traffic
        self._settings = settings
        self._request_stop = request_stop
        self._responders = responders
        self._process_groups = process_groups
        self._is_on_main_thread = threading.current_thread() is threading.main_thread()
        self._stop_signals = set(settings.stop_signals if self._is_on_main_thread else ())
        self._watchdog: Watchdog | None = None
        self._sigterm: SigtermHandler | None = None
        self._undo = contextlib.ExitStack()
        self._backstop = contextlib.ExitStack()

    @property
    def may_have_been_missed(self) -> bool:
        """Whether the peers may have given up on this rank while it was paused."""
        return self._watchdog is not None and self._watchdog.may_have_been_missed

    def start(self, spec: WorldSpec) -> None:
        settings = self._settings
        if settings.stop_signals and not self._is_on_main_thread:
            log.warning("`stop_signals` has no effect, because the collective was not opened on the main thread.")
        if self._control.worker is not None:
            # It answers for the groups that the program has yet to make, too.
            self._undo.enter_context(nccl_watchdog_disabled(spec.is_attached and spec.device_type == "cuda"))
            if (spec.is_attached or spec.default_group == "owned") and spec.device_type == "cuda":
                connector = NcclConnector(self._control, self._traffic, spec.launch_timeout)
                self._undo.enter_context(intercepting_nccl(connector))
            if spec.device_type == "cuda":
                limits = (settings.heartbeat_timeout, spec.launch_timeout, settings.teardown_timeout)
                self._backstop.enter_context(backstop(spec.rank, *limits, leaves_groups=spec.is_attached))
            checks = self._watch_main_thread(spec) if self._is_on_main_thread else []
            backends = self._process_groups.nccl_backends
            inspector = NcclInspector(self._control, settings.warn_after, self._traffic.symptoms, backends)
            self._watchdog = Watchdog(self._control, settings.heartbeat_timeout, inspector, checks, self._responders)
            self._undo.callback(self._watchdog.stop, REAP_SECONDS)
        self.install_stop_signals()

    def watch_peers(self) -> None:
        if self._watchdog is not None:
            self._watchdog.heartbeat.watch_peers()

    def install_stop_signals(self) -> None:
        """Ours go ahead of the handlers that are installed now."""
        for signum in self._stop_signals:
            self._undo.callback(SignalHandler(signum, self._request_stop).cancel)

    def stop(self) -> None:
        self._stop_signals.clear()
        self._undo.close()

    def release_backstop(self) -> None:
        """After `stop`, once the job's own groups are closed."""
        self._backstop.close()

    def may_be_left_out(self, timeout: float) -> bool:
        """By a recovery with this `timeout`. After a pause of the process, it waits until that is known."""
        control = self._control
        Deadline(timeout).poll_until(lambda: control.has_failed or not self.may_have_been_missed)
        is_late = self._watchdog is not None and clock.now() > control.failure.time + timeout
        return control.has_failed and (self.may_have_been_missed or is_late)

    def end_grace_period(self) -> None:
        """After `stop`, for a job that is to continue."""
        if self._sigterm is not None:
            self._sigterm.end_grace_period()

    @contextlib.contextmanager
    def keeping_stop_signals(self) -> Iterator[None]:
        """Between this generation and the next."""
        with contextlib.ExitStack() as undo:
            for signum in set(self._settings.stop_signals) - {signal.SIGINT} if self._is_on_main_thread else ():
                undo.callback(SignalHandler(signum, self._request_stop).cancel)
            yield

    def _watch_main_thread(self, spec: WorldSpec) -> list[Check]:
        seconds, undo = self._settings.teardown_timeout, self._undo
        SIGNAL_COUNTER.open()
        undo.callback(SIGNAL_COUNTER.close)
        last_resort = LastResort(self._control, self._traffic, self._process_groups, seconds, spec.is_attached)
        undo.callback(last_resort.close)
        checks: list[Check] = [last_resort.check]
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            sigint = SigintHandler(
                self._control, self._traffic, self._request_stop if signal.SIGINT in self._stop_signals else None
            )
            self._stop_signals.discard(signal.SIGINT)
            undo.callback(sigint.close)
            checks.append(sigint.check)
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and signal.SIGTERM not in self._stop_signals:
            self._sigterm = SigtermHandler(self._control, seconds, last_resort.exit_if_stuck)
            undo.callback(self._sigterm.close, keep_grace=spec.is_attached)
            checks.append(self._sigterm.check)
        return checks
