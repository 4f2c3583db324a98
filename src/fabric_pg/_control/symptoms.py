"""Telling a rank's own exceptions from torch's word for a peer's fault."""

import re
from typing import NoReturn

import torch.distributed as dist

from fabric_pg._control import delays
from fabric_pg._control.cause import Cause
from fabric_pg._control.diagnostics import logging_errors
from fabric_pg._control.job import Job
from fabric_pg._control.ledger import Wait
from fabric_pg._control.waiting import explain_broken_connection, full_roll_call
from fabric_pg._errors import CollectiveError, CollectiveTimeoutError
from fabric_pg._text import text_of
from fabric_pg._transports.protocol import Call

# Gloo raises plain `RuntimeError`s.
_BROKEN_CONNECTION = re.compile(r"gloo/transport/|Application timeout caused pair closure|NCCL.*abort", re.I)
_TIMEOUT = re.compile(r"Timed out waiting|^TIMEOUT$")


def is_symptom(job: Job, error: BaseException) -> bool:
    if isinstance(error, CollectiveError) or not isinstance(error, RuntimeError) or job.size == 1:
        return False
    return bool(_BROKEN_CONNECTION.search(text_of(error)) or (job.failure and isinstance(error, dist.DistError)))


def cause_behind(job: Job, error: BaseException, op: str = "a torch.distributed call") -> CollectiveError | None:
    """If `error` says that one of torch's own calls lost a peer, find out why, which fails the job."""
    if not is_symptom(job, error):
        return None
    try:
        explain_torch_error(job, op, text_of(error))
    except CollectiveError as cause:
        return cause


def fail_because_of(job: Job, error: BaseException) -> CollectiveError | None:
    """Fail the job, and return the cause to raise if `error` is only its symptom."""
    cause = cause_behind(job, error)
    job.fail_with(error)
    return cause


def explain_torch_error(job: Job, op: str, detail: str) -> NoReturn:
    """Raise the job's cause."""
    job.program.is_cut_off = True
    job.raise_if_failed()
    if not _TIMEOUT.search(detail):
        explain_broken_connection(job, Wait("world", "", Call(op), tuple(range(job.size)), 0), detail)
    reports = full_roll_call(job)
    with logging_errors("explain a timeout"):
        for call in job.torch_calls.read():
            if (cause := delays.for_timeout(job.rank, call.wait, call.timeout, reports, job.roster)).ranks:
                job.fail(cause)
                break
    message = f"{op} timed out on rank {job.rank}, and no rank is seen to be behind: {detail.splitlines()[0]}"
    job.fail_and_raise(Cause(CollectiveTimeoutError, message, op=op))
