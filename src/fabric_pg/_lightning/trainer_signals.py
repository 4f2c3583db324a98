"""A Trainer's SIGTERM: the ranks agree on the step at which they stop.

Lightning's handler broadcasts, at whatever point each rank happens to be, and so hangs when all get the signal.
"""

import contextlib
import enum
import logging
import signal
import sys
from collections.abc import Iterator
from typing import Any

from fabric_pg._control.signals import ARRIVALS, has_only_our_handlers
from fabric_pg._control.stopping import StopAgreement
from fabric_pg._lightning.attachable import Attachable
from fabric_pg._lightning.hook import Hook, package_of
from fabric_pg._lightning.reporting import report

log = logging.getLogger("fabric_pg")

_MEETING = "_broadcast_sigterm_tensor"


class _Phase(enum.IntEnum):
    """The points at which a fit can stop, in their order within one step."""

    BEFORE_MEETING = enum.auto()
    AFTER_MEETING = enum.auto()
    EPOCH_END = enum.auto()


@contextlib.contextmanager
def stopping_on_sigterm(collective: Attachable, trainer: Any) -> Iterator[None]:
    """Around a run. The Trainer makes the objects that we hook after its connector."""
    connector, loop = trainer._signal_connector, trainer.fit_loop
    stop = _Stop(collective, trainer)
    # From 2.5.2 on, Lightning's ranks meet before each step, and ours takes the place of that meeting.
    meets = hasattr(loop.epoch_loop, _MEETING)
    hooks: list[tuple[type[_SignalHook], Any, str]] = [
        (_Register, connector, "register_signal_handlers"),
        (_HasHandler, connector, "_has_already_handler"),
        (_Sigterm, connector, "_sigterm_notifier_fn"),
        (_Meeting, loop.epoch_loop, _MEETING) if meets else (_Step, loop.epoch_loop, "advance"),
        (_AfterEpoch, loop, "on_advance_end"),
    ]
    for hook, target, name in hooks:
        if hasattr(target, name):
            setattr(target, name, hook(stop, target, name))
    yield
    # As in Lightning, a signal that comes after the last step only shows here.
    if stop.agreement is not None and stop.agreement.is_requested:
        connector.received_sigterm = True


def end_worker_on_sigterm(collective: Attachable, trainer: Any, error: BaseException) -> None:
    """A spawned or forked worker would run no hook and exit with 0, and its parent would wait for a result for ever."""
    is_worker = hasattr(trainer.strategy.launcher, "_collect_rank_zero_results")
    if is_worker and type(error).__name__ == "SIGTERMException":
        sys.modules[f"{package_of(trainer)}.trainer.call"]._interrupt(trainer, error)
        report(collective, None, close=True)
        raise SystemExit(128 + signal.SIGTERM) from error


class _Stop:
    def __init__(self, collective: Attachable, trainer: Any) -> None:
        self.collective = collective
        self.trainer = trainer
        # Set in a fit on several ranks. They may evaluate different numbers of batches, and there each stops by itself.
        self.agreement: StopAgreement | None = None
        self._step = 0
        self._put_off_step: int | None = None

    def begin(self) -> None:
        session = self.collective._session
        if self.trainer.state.fn == "fit" and session is not None and session.is_open and session.job.size > 1:
            self.agreement = session.watch.stop_agreement
            self.agreement.begin_run(session.patience)

    def raise_if_due(self, phase: _Phase) -> None:
        if self.agreement is None:
            return
        if phase is _Phase.BEFORE_MEETING:
            self._step += 1
        if self.agreement.is_due(self._step, phase) and not self._is_put_off(phase):
            self.trainer._signal_connector.received_sigterm = True
            raise sys.modules[f"{package_of(self.trainer)}.utilities.exceptions"].SIGTERMException

    def _is_put_off(self, phase: _Phase) -> bool:
        """A program that made SIGTERM a stop signal gets one step to see `agree_to_stop()` and set `should_stop`."""
        if signal.SIGTERM not in self.collective._settings.stop_signals:
            return False
        if phase is not _Phase.EPOCH_END and self._put_off_step is None:
            self._put_off_step = self._step
        # `min_epochs` and `min_steps` overrule `should_stop`.
        will_stop = self.trainer.should_stop and self.trainer.fit_loop._can_stop_early
        return will_stop or self._put_off_step is None or (self._step, phase) < (self._put_off_step, _Phase.EPOCH_END)


class _SignalHook(Hook):
    def __init__(self, stop: _Stop, target: Any, name: str) -> None:
        super().__init__(stop.collective, stop.trainer, target, name)
        self._stop = stop


class _Register(_SignalHook):
    def __call__(self) -> None:
        self._stop.begin()
        self._original()
        if (session := self._collective._session) is not None:
            session.watch.hear_stop_signals()


class _HasHandler(_SignalHook):
    """Lightning leaves out its SLURM requeueing if the signal has a handler."""

    def __call__(self, signum: int) -> bool:
        return not has_only_our_handlers(signum)


class _Sigterm(_SignalHook):
    def __call__(self, signum: int, frame: Any) -> None:
        trainer, job = self._owner, self._collective._job()
        # A forked child inherits the handler, and must not stop its parent.
        if job is not None and not job.is_own_process:
            return
        ARRIVALS.claim(signum)
        self._collective._is_terminating = True
        log.info("Rank %d got SIGTERM, and stops.", trainer.global_rank)
        if self._stop.agreement is not None and self._collective._is_open():
            self._stop.agreement.request()
        elif not self._target.received_sigterm:
            self._target.received_sigterm = True
            if trainer.strategy.launcher is not None:
                trainer.strategy.launcher.kill(signum)


class _Meeting(_SignalHook):
    """A program may count on that meeting, as when rank 0 writes a file that the others read in the next step."""

    def __call__(self) -> None:
        self._stop.raise_if_due(_Phase.BEFORE_MEETING)
        if (session := self._collective._session) is not None:
            session.meet_before_step()
        self._stop.raise_if_due(_Phase.AFTER_MEETING)


class _Step(_SignalHook):
    def __call__(self, *args: Any) -> None:
        self._stop.raise_if_due(_Phase.BEFORE_MEETING)
        self._original(*args)


class _AfterEpoch(_SignalHook):
    def __call__(self) -> None:
        self._original()
        self._stop.raise_if_due(_Phase.EPOCH_END)
