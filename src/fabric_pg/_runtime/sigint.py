"""Ctrl+C while the program is blocked in native code, and the second Ctrl+C."""

import math
import signal
from collections.abc import Callable

from fabric_pg._control.plane import ControlPlane
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._foreign.traffic import Traffic
from fabric_pg._process import clock
from fabric_pg._process.exit import is_interactive
from fabric_pg._process.signals import SIGNAL_COUNTER, SignalHandler, set_native_handler

_UNHANDLED_SECONDS = 0.1
# A Ctrl+C that a healthy job has outlived for this long was caught, and the next is a first one again.
_CAUGHT_SECONDS = 10.0


class SigintHandler:
    """Stands in for Python's own handler, to learn when the program has got its `KeyboardInterrupt`."""

    def __init__(self, control: ControlPlane, traffic: Traffic, request_stop: Callable[[], None] | None) -> None:
        """With `request_stop`, that is all that the first Ctrl+C does."""
        self._control = control
        self._traffic = traffic
        self._request_stop = request_stop
        self._was_handled = False
        self._handled_at = math.inf
        self._handled = self._arrived()
        self._unhandled_since: float | None = None
        self._is_armed = False
        self._native_handler: int | None = None
        self._handler = SignalHandler(signal.SIGINT, self._handle)

    def check(self, now: float) -> None:
        """Runs on the watchdog."""
        control, arrived = self._control, self._arrived()
        if not self._handler.is_current:
            self._handled = arrived
        if arrived <= self._handled:
            self._unhandled_since = None
        elif self._unhandled_since is None:
            self._unhandled_since = now
        is_deaf = self._unhandled_since is not None and now - self._unhandled_since >= _UNHANDLED_SECONDS
        if is_deaf and not control.has_failed and self._request_stop is None:
            self._free_the_program()
        if not control.has_failed and self._request_stop is None and clock.now() > self._handled_at + _CAUGHT_SECONDS:
            self._was_handled = False
        is_ending = self._was_handled and (control.has_failed or self._request_stop is not None)
        if (is_deaf or is_ending) and not is_interactive():
            self._arm()
        else:
            self._disarm()

    def close(self) -> None:
        """Call it once the watchdog has stopped."""
        self._disarm()
        self._handler.cancel()

    @staticmethod
    def _arrived() -> int:
        return SIGNAL_COUNTER.counts()[signal.SIGINT]

    def _handle(self) -> None:
        self._handled_at = clock.now()
        is_first, self._was_handled, self._handled = not self._was_handled, True, self._arrived()
        if self._request_stop is None or not is_first:
            raise KeyboardInterrupt
        self._request_stop()

    def _free_the_program(self) -> None:
        """Once the abort has ended its call, Python raises the `KeyboardInterrupt`."""
        if self._traffic.holds_program:
            facts = {"line": self._traffic.program.line()}
            self._control.fail(Cause(Reason.INTERRUPTED_IN_TORCH, (self._control.rank,), facts))

    def _arm(self) -> None:
        """The system's default action ends the process whatever its threads do, and though a Trainer ignores it."""
        previous = set_native_handler(signal.SIGINT, None)
        if previous is not None or not self._is_armed:
            self._native_handler = previous
        self._is_armed = True

    def _disarm(self) -> None:
        if self._is_armed:
            self._is_armed = False
            if (newer := set_native_handler(signal.SIGINT, self._native_handler)) is not None:
                set_native_handler(signal.SIGINT, newer)
