"""Hooks that make Lightning's own collectives raise the job's cause."""

import sys
from typing import Any

import torch

from fabric_pg._compat import is_observed, not_compiled
from fabric_pg._control.job import Job
from fabric_pg._control.signals import ARRIVALS
from fabric_pg._control.symptoms import cause_behind
from fabric_pg._control.waiting import await_transfer
from fabric_pg._errors import CollectiveError
from fabric_pg._lightning.hook import Hook
from fabric_pg._threads import Task

_ONE_PACKET = 1024


class Guard(Hook):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_traced_alone:
            return self._trace_original(*args, **kwargs)
        return self._guard(*args, **kwargs)

    @not_compiled
    def _guard(self, *args: Any, **kwargs: Any) -> Any:
        job = self._collective._job()
        if job is None or (job.size == 1 and not self._collective._is_open()):
            return self._original(*args, **kwargs)
        handling = sys.exc_info()[1] if getattr(self._owner, "interrupted", False) else None
        try:
            return self._call_in(job, *args, **kwargs)
        except CollectiveError:
            if handling is None or job.failure is None:
                raise
        # A Trainer that is running its `on_exception` hooks must get to save a checkpoint.
        return self._while_unwinding(job, handling, *args, **kwargs)

    def _call_in(self, job: Job, /, *args: Any, **kwargs: Any) -> Any:
        job.begin_call()
        try:
            job.raise_if_failed()
            ARRIVALS.reclaim()
            result = self._call(*args, **kwargs)
            # An aborted NCCL call ends as if it had succeeded.
            job.raise_if_failed()
        except RuntimeError as error:
            cause = cause_behind(job, error, self._name) if self._collective._is_open() else None
            job.is_reported = job.failure is not None
            if cause is not None:
                raise cause from error
            raise
        return result

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        return self._original(*args, **kwargs)

    def _while_unwinding(self, job: Job, handling: BaseException, *args: Any, **kwargs: Any) -> Any:
        """What the call gives without its peers. If nothing, the rank goes on with the exception that it has."""
        raise handling


class HarmlessGuard(Guard):
    """For a call that writes nothing that a checkpoint holds."""

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        session = self._collective._session
        assert session is not None
        with session.settlement.harmless_calls():
            return self._original(*args, **kwargs)


class BarrierGuard(HarmlessGuard):
    def _while_unwinding(self, job: Job, handling: BaseException, *args: Any, **kwargs: Any) -> None:
        pass


class DataGuard(Guard):
    """Closing the sockets does not end a Gloo transfer that is half received, so a large one runs on a spare thread."""

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        job = self._collective._job()
        assert job is not None
        if job.size == 1 or not self._is_on_cpu or not self._may_be_cut(args[0] if args else None):
            return self._original(*args, **kwargs)
        if is_observed():
            # Profilers and dispatch modes see only their own thread.
            return self._original(*args, **kwargs)
        is_inference, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

        def call() -> Any:
            with torch.inference_mode(is_inference), torch.set_grad_enabled(has_grad):
                return self._original(*args, **kwargs)

        task = Task("lightning-call", call, may_run_inline=True)
        try:
            job.program.has_lent_a_call = True
            await_transfer(job, task)
        except BaseException as error:
            job.fail_with(error)
            raise
        finally:
            job.program.has_lent_a_call = False
        return task.result()

    @property
    def _is_on_cpu(self) -> bool:
        return bool(self._target.root_device.type == "cpu")

    def _may_be_cut(self, data: Any) -> bool:
        if isinstance(data, torch.Tensor):
            # Autograd orders a backward pass by numbers that each thread counts for itself.
            return data.nbytes > _ONE_PACKET and not (data.requires_grad and torch.is_grad_enabled())
        return not isinstance(data, int | float)


class BroadcastGuard(DataGuard):
    def _may_be_cut(self, data: Any) -> bool:
        """A receiver's argument says nothing of what will come."""
        return True

    def _while_unwinding(self, job: Job, handling: BaseException, obj: Any, src: int = 0) -> Any:
        if src != job.rank:
            raise handling
        return obj


class DecisionGuard(HarmlessGuard):
    """`ModelCheckpoint` asks in this way whether a file exists. Rank 0 knows, and is the one that writes."""

    def _while_unwinding(self, job: Job, handling: BaseException, decision: bool, all: bool = True) -> bool:
        return decision
