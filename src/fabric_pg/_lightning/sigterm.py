"""The hooks that make a Trainer's ranks agree on the step at which they stop after SIGTERM.

Lightning's handler broadcasts, at whatever point each rank happens to be, and so hangs when all get the signal.
"""

import contextlib
import enum
import operator
import signal
from collections.abc import Iterator
from typing import Any

from lightning_utilities.core.imports import compare_version

from fabric_pg._control.stop_agreement import StopAgreement
from fabric_pg._lightning.hook import Hook, Plugin, Replacements, install_hooks, internal, is_worker, package_of
from fabric_pg._patches.table import Patch
from fabric_pg._process.logs import log
from fabric_pg._process.signals import SIGNAL_COUNTER, has_only_our_handlers
from fabric_pg._runtime.runtime import Runtime


class _Phase(enum.IntEnum):
    """The points at which a fit can stop, in their order within one step."""

    BEFORE_BARRIER = enum.auto()
    AFTER_BARRIER = enum.auto()
    EPOCH_END = enum.auto()


@contextlib.contextmanager
def stopping_on_sigterm(plugin: Plugin, trainer: Any) -> Iterator[None]:
    """Around a run."""
    stop = _Stop(plugin._runtime, trainer)
    replacements: Replacements = {
        Patch.REGISTER_SIGNALS: stop.register_handlers,
        Patch.HAS_HANDLER: lambda hook, signum: not has_only_our_handlers(signum),
        Patch.SIGTERM_NOTIFIER: stop.on_sigterm,
        Patch.EPOCH_END: stop.end_epoch,
    }
    if compare_version(package_of(trainer).partition(".")[0], operator.ge, "2.5.2"):
        replacements[Patch.SIGTERM_BROADCAST] = stop.barrier_before_step
    else:
        replacements[Patch.ADVANCE] = stop.advance
    install_hooks(replacements, plugin, trainer, trainer.strategy)
    yield
    # As in Lightning, a signal that comes after the last step only shows here.
    if stop.agreement is not None and stop.agreement.is_requested:
        trainer._signal_connector.received_sigterm = True


def end_worker_on_sigterm(runtime: Runtime, trainer: Any, error: BaseException) -> None:
    """A spawned or forked worker would run no hook and exit with 0, and its parent would wait for a result for ever."""
    if is_worker(trainer) and isinstance(error, internal(trainer, "utilities.exceptions.SIGTERMException")):
        internal(trainer, "trainer.call._interrupt")(trainer, error)
        runtime.report(None, close=True)
        raise SystemExit(128 + signal.SIGTERM) from error


class _Stop:
    """The SIGTERM handling of one run. The methods that take a hook replace Lightning's."""

    def __init__(self, runtime: Runtime, trainer: Any) -> None:
        self._runtime = runtime
        self._trainer = trainer
        # Set in a fit on several ranks. They may evaluate different numbers of batches, and there each stops by itself.
        self.agreement: StopAgreement | None = None
        self._step = 0
        self._deferred_step: int | None = None

    def register_handlers(self, hook: Hook) -> None:
        if self._trainer.state.fn == "fit":
            # After a restart the ranks count anew, like a spare.
            self.agreement, self._step, self._deferred_step = self._runtime.begin_stop_agreement(), 0, None
        hook.original()
        self._runtime.install_stop_signals()

    def on_sigterm(self, hook: Hook, signum: int, frame: Any) -> None:
        trainer, runtime = self._trainer, self._runtime
        # A forked child inherits the handler, and must not stop its parent.
        if runtime.is_in_forked_child:
            return
        SIGNAL_COUNTER.claim(signum)
        runtime.note_sigterm()
        log.info("Rank %d got SIGTERM, and stops.", trainer.global_rank)
        if self.agreement is not None and runtime.is_open:
            self.agreement.request()
        elif not hook.target.received_sigterm:
            hook.target.received_sigterm = True
            if trainer.strategy.launcher is not None:
                trainer.strategy.launcher.kill(signum)

    def barrier_before_step(self, hook: Hook) -> None:
        """A program may count on Lightning's, as when rank 0 writes a file that the others read in the next step."""
        self._raise_if_due(_Phase.BEFORE_BARRIER)
        self._runtime.barrier_before_step()
        self._raise_if_due(_Phase.AFTER_BARRIER)

    def advance(self, hook: Hook, *args: Any) -> None:
        self._raise_if_due(_Phase.BEFORE_BARRIER)
        hook.original(*args)

    def end_epoch(self, hook: Hook) -> None:
        hook.original()
        self._raise_if_due(_Phase.EPOCH_END)

    def _raise_if_due(self, phase: _Phase) -> None:
        if self.agreement is None:
            return
        if phase is _Phase.BEFORE_BARRIER:
            self._step += 1
        if self.agreement.is_due(self._step, phase) and not self._is_deferred(phase):
            self._trainer._signal_connector.received_sigterm = True
            raise internal(self._trainer, "utilities.exceptions.SIGTERMException")

    def _is_deferred(self, phase: _Phase) -> bool:
        """A program that made SIGTERM a stop signal gets one step to see `agree_to_stop()` and set `should_stop`."""
        if signal.SIGTERM not in self._runtime.settings.stop_signals:
            return False
        if phase is not _Phase.EPOCH_END and self._deferred_step is None:
            self._deferred_step = self._step
        # `min_epochs` and `min_steps` overrule `should_stop`.
        will_stop = self._trainer.should_stop and self._trainer.fit_loop._can_stop_early
        return will_stop or self._deferred_step is None or (self._step, phase) < (self._deferred_step, _Phase.EPOCH_END)
