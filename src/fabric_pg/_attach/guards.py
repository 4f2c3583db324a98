"""Hooks that make Lightning's own collectives raise the job's cause."""

import sys
from typing import Any

from fabric_pg._attach.hook import Hook
from fabric_pg._control.job import Job
from fabric_pg._control.symptoms import cause_behind


class Guard(Hook):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        job = self._collective._job()
        if job is None or (job.size == 1 and not self._collective._is_open()):
            return self._original(*args, **kwargs)
        if job.failure is not None:
            job.is_reported = True
            # A Trainer that is running its `on_exception` hooks must get to save a checkpoint.
            if getattr(self._owner, "interrupted", False) and (handling := sys.exc_info()[1]) is not None:
                return self._while_unwinding(job, handling, *args, **kwargs)
            job.raise_if_failed()
        try:
            result = self._original(*args, **kwargs)
            # An aborted NCCL call ends as if it had succeeded.
            job.raise_if_failed()
        except RuntimeError as error:
            cause = cause_behind(job, error, self._name) if self._collective._is_open() else None
            job.is_reported = job.failure is not None
            if cause is not None:
                raise cause from error
            raise
        return result

    def _while_unwinding(self, job: Job, handling: BaseException, *args: Any, **kwargs: Any) -> Any:
        """What the call gives without its peers. If nothing, the rank goes on with the exception that it has."""
        raise handling


class BarrierGuard(Guard):
    def _while_unwinding(self, job: Job, handling: BaseException, *args: Any, **kwargs: Any) -> None:
        pass


class BroadcastGuard(Guard):
    def _while_unwinding(self, job: Job, handling: BaseException, obj: Any, src: int = 0) -> Any:
        if src != job.rank:
            raise handling
        return obj


class DecisionGuard(Guard):
    """`ModelCheckpoint` asks in this way whether a file exists. Rank 0 knows, and is the one that writes."""

    def _while_unwinding(self, job: Job, handling: BaseException, decision: bool, all: bool = True) -> bool:
        return decision
