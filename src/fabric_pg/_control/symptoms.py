"""Telling a rank's own exceptions from torch's word for a peer's fault."""

import re

import torch.distributed as dist

from fabric_pg._control.job import Job
from fabric_pg._control.ledger import Wait
from fabric_pg._control.waiting import explain_broken_connection
from fabric_pg._errors import CollectiveError
from fabric_pg._transports.protocol import Call

# Gloo raises plain `RuntimeError`s.
_BROKEN_CONNECTION = re.compile(r"gloo/transport/|Application timeout caused pair closure|NCCL.*abort", re.I)


def cause_behind(job: Job, error: BaseException, op: str = "a torch.distributed call") -> CollectiveError | None:
    """If `error` says that one of torch's own calls lost a peer, find out why, which fails the job."""
    if isinstance(error, CollectiveError) or not isinstance(error, RuntimeError) or job.size == 1:
        return None
    if not (_BROKEN_CONNECTION.search(str(error)) or (job.failure and isinstance(error, dist.DistError))):
        return None
    try:
        explain_broken_connection(job, Wait("world", "", Call(op), tuple(range(job.size)), 0), str(error))
    except CollectiveError as cause:
        return cause


def fail_because_of(job: Job, error: BaseException) -> CollectiveError | None:
    """Fail the job, and return the cause to raise if `error` is only its symptom."""
    cause = cause_behind(job, error)
    job.fail_with(error)
    return cause
