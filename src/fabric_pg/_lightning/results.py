"""Hooks on the places where the results of collectives become lasting: optimizer steps and checkpoints."""

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

from fabric_pg._compat import not_compiled
from fabric_pg._errors import CollectiveError
from fabric_pg._lightning.hook import Hook

log = logging.getLogger("fabric_pg")


class _Settling(Hook):
    @not_compiled
    def _settle(self) -> None:
        session = self._collective._session
        if session is None or session.job.size == 1 or not (session.is_open or session.job.failure):
            return
        try:
            session.settlement.settle()
        except CollectiveError:
            session.job.is_reported = True
            raise


class StepGuard(_Settling):
    """A Trainer's optimizer gets the forward and the backward pass as a closure, and steps right after it."""

    def __call__(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_traced_alone:
            return self._trace_original(optimizer, *args, **kwargs)
        if args:
            args = (functools.partial(self._run_closure, args[0]), *args[1:])
        elif kwargs.get("closure") is not None:
            kwargs["closure"] = functools.partial(self._run_closure, kwargs["closure"])
        else:
            self._settle()
        return self._trace_original(optimizer, *args, **kwargs)

    def _run_closure(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._settle()
        return loss


class SaveGuard(_Settling):
    """After a failure a rank may still save, unless an aborted call may have written to what it saves."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        session, timeouts = self._collective._session, self._collective._recovery_timeouts
        if session is not None and timeouts and session.watch.may_be_left_out(min(timeouts)):
            session.job.raise_if_failed()
        if session is None or session.job.failure is None:
            self._settle()
        elif session.settlement.is_in_doubt:
            if session.job.rank == 0:
                log.warning("The checkpoints are left as they are: the model may hold data of an aborted NCCL call.")
            # Raising would cut the Trainer's `on_exception` hooks short.
            if getattr(self._owner, "interrupted", False) and sys.exc_info()[1] is not None:
                return None
            self._settle()
        return self._original(*args, **kwargs)


class RemovalGuard(Hook):
    """`ModelCheckpoint` removes the older file once it believes that it has written a new one."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        session = self._collective._session
        if session is None or session.job.failure is None or not session.settlement.is_in_doubt:
            self._original(*args, **kwargs)
