"""A Trainer's SIGTERM: the ranks agree on the step at which they stop.

Lightning's handler broadcasts, at whatever point each rank happens to be, and so hangs when all get the signal.
"""

import logging
import signal
import sys
from typing import Any

from fabric_pg._attach.attachable import Attachable
from fabric_pg._attach.hook import Hook
from fabric_pg._attach.reporting import report
from fabric_pg._control.signals import ARRIVALS, has_only_our_handlers

log = logging.getLogger("fabric_pg")

_MEETING = "_broadcast_sigterm_tensor"


def attach_to_signals(collective: Attachable, trainer: Any) -> None:
    """The Trainer makes these objects after its connector, so this is done as a run begins."""
    connector, loop = trainer._signal_connector, trainer.fit_loop
    stop = _Stop(collective, trainer)
    # From 2.5.2 on, Lightning's ranks meet before each step, and ours takes the place of that meeting.
    meets = hasattr(loop.epoch_loop, _MEETING)
    hooks: list[tuple[type[_SignalHook], Any, str]] = [
        (_Register, connector, "register_signal_handlers"),
        (_HasHandler, connector, "_has_already_handler"),
        (_Sigterm, connector, "_sigterm_notifier_fn"),
        (_BeforeStep, loop.epoch_loop, _MEETING) if meets else (_Step, loop.epoch_loop, "advance"),
        (_AfterEpoch, loop, "on_advance_end"),
    ]
    for hook, target, name in hooks:
        if hasattr(target, name):
            setattr(target, name, hook(stop, target, name))


def end_worker_on_sigterm(collective: Attachable, trainer: Any, error: BaseException) -> None:
    """A spawned or forked worker would run no hook and exit with 0, and its parent would wait for a result for ever."""
    is_worker = hasattr(trainer.strategy.launcher, "_collect_rank_zero_results")
    if is_worker and type(error).__name__ == "SIGTERMException":
        sys.modules[f"{_package_of(trainer)}.trainer.call"]._interrupt(trainer, error)
        report(collective, None, close=True)
        raise SystemExit(128 + signal.SIGTERM) from error


def _package_of(trainer: Any) -> str:
    return type(trainer._signal_connector).__module__.partition(".trainer.")[0]


class _Stop:
    def __init__(self, collective: Attachable, trainer: Any) -> None:
        self.collective = collective
        self.trainer = trainer
        self.is_asked = False
        self._is_put_off = False

    @property
    def is_by_agreement(self) -> bool:
        """Ranks may evaluate different numbers of batches, so they cannot meet there."""
        return bool(self.trainer.state.fn == "fit" and self.trainer.world_size > 1)

    def raise_if_agreed(self, may_put_off: bool) -> None:
        trainer, session = self.trainer, self.collective._session
        if not self.is_by_agreement or not trainer.strategy.reduce_boolean_decision(self.is_asked, all=False):
            return
        # A program that made SIGTERM a stop signal gets one step to see `agree_to_stop()` and set `should_stop`.
        is_stop_signal = session is not None and signal.SIGTERM in session.settings.stop_signals
        # `min_epochs` and `min_steps` overrule `should_stop`.
        will_stop = trainer.should_stop and trainer.fit_loop._can_stop_early
        if is_stop_signal and (will_stop or (may_put_off and not self._is_put_off)):
            self._is_put_off = True
            return
        trainer._signal_connector.received_sigterm = True
        raise sys.modules[f"{_package_of(trainer)}.utilities.exceptions"].SIGTERMException


class _SignalHook(Hook):
    def __init__(self, stop: _Stop, target: Any, name: str) -> None:
        super().__init__(stop.collective, stop.trainer, target, name)
        self._stop = stop


class _Register(_SignalHook):
    def __call__(self) -> None:
        self._original()
        if (session := self._collective._session) is not None:
            session.watch.hear_stop_signals()


class _HasHandler(_SignalHook):
    """Lightning leaves out its SLURM requeueing if the signal has a handler."""

    def __call__(self, signum: int) -> bool:
        return not has_only_our_handlers(signum)


class _Sigterm(_SignalHook):
    def __call__(self, signum: int, frame: Any) -> None:
        trainer = self._owner
        ARRIVALS.claim(signum)
        self._collective._is_terminating = True
        log.info("Rank %d got SIGTERM, and stops.", trainer.global_rank)
        if self._stop.is_by_agreement:
            self._stop.is_asked = True
        elif not self._target.received_sigterm:
            self._target.received_sigterm = True
            if trainer.strategy.launcher is not None:
                trainer.strategy.launcher.kill(signum)


class _BeforeStep(_SignalHook):
    def __call__(self) -> None:
        self._stop.raise_if_agreed(may_put_off=True)


class _Step(_SignalHook):
    def __call__(self, *args: Any) -> None:
        self._stop.raise_if_agreed(may_put_off=True)
        self._original(*args)


class _AfterEpoch(_SignalHook):
    def __call__(self) -> None:
        self._original()
        self._stop.raise_if_agreed(may_put_off=False)
