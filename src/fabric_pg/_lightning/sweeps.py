"""One run after another in the same processes, also after an exception, and with one collective or a new one each."""

import gc
import logging
import threading
from typing import Any

import torch.distributed as dist

from fabric_pg._control import blame
from fabric_pg._control.diagnostics import logging_errors
from fabric_pg._control.ledger import Wait
from fabric_pg._control.symptoms import is_symptom
from fabric_pg._control.waiting import failing_the_job, meet
from fabric_pg._errors import CollectiveError, PeerFailedError
from fabric_pg._lightning.attachable import Attachable
from fabric_pg._session import Session
from fabric_pg._settings import WORLD
from fabric_pg._threads import Deadline, Task
from fabric_pg._transports.process_groups import ABORTED

log = logging.getLogger("fabric_pg")


class _Runs:
    """Process-wide, like the default group on which they all run."""

    def __init__(self) -> None:
        self.latest: Attachable | None = None
        self.sessions: set[Session] = set()


_runs = _Runs()


def latest_collective() -> Attachable:
    """Of the run on several ranks that has begun last."""
    assert _runs.latest is not None
    return _runs.latest


def all_have_raised(collective: Attachable, strategy: Any, error: BaseException) -> bool:
    """For an exception that ends a run. If all ranks have one, the job goes on as it would without the plugin."""
    session = collective._session
    if session is None or not session.is_open or session.job.size == 1 or session.job.failure is not None:
        return False
    # A spawned or forked worker ends with its run, and `restartable` wants to know at once.
    if hasattr(strategy.launcher, "_start_method") or collective._recovery_timeouts:
        return False
    if not isinstance(error, Exception) or isinstance(error, CollectiveError) or is_symptom(session.job, error):
        return False
    try:
        with logging_errors("ask whether all ranks have raised"):
            return session.watch.unanimity.confirm(error)
    except BaseException as interruption:
        session.job.fail_with(interruption)
        raise
    return False


def prepare_for_run(collective: Attachable) -> None:
    """Every rank calls this before a run on several ranks. It leaves a default group that works, or none."""
    _rebuild_if_aborted(collective)
    if (session := collective._session) is not None:
        session.watch.unanimity.is_unwinding = False
        if collective._has_unwound:
            # Every launched function starts with new groups.
            session.close()
    collective._has_unwound, collective._shared_error = False, None
    collective._runs += 1
    _runs.latest = collective
    _close_abandoned(collective)


def note_run(collective: Attachable) -> None:
    assert collective._session is not None
    _runs.sessions.add(collective._session)


def _close_abandoned(collective: Attachable) -> None:
    """A Trainer leaves its collective open, with threads and sockets, and a sweep may have hundreds."""
    _runs.sessions = {session for session in _runs.sessions if session.is_open}
    if others := _runs.sessions - {collective._session}:
        # A Trainer is full of reference cycles.
        gc.collect()
    for session in others:
        if session.job.failure is None and not session.is_in_use:
            session.close()


def _rebuild_if_aborted(collective: Attachable) -> None:
    former = _runs.latest or collective
    if (job := former._job()) is not None:
        job.await_abort(Deadline(former._settings.teardown_timeout))
    if (default_group := dist.group.WORLD) is None or default_group not in ABORTED:
        return
    if job is None or job.failure is None or not former._can_recover():
        raise RuntimeError(
            "The default process group of this process was aborted when an earlier job failed. Call `recover()` "
            "on its collective and use that, start new processes, or call "
            "`torch.distributed.destroy_process_group()` on every rank and set a new MASTER_PORT. "
            f"The failure: {ABORTED[default_group]}"
        )
    del default_group
    _recover_all(former)
    if former is not collective:
        assert former._session is not None
        assert former._lineage is not None
        former._session.close()
        # Dropping an aborted group can block.
        Task("reaper", former._lineage.retired.clear)


def _recover_all(collective: Attachable) -> None:
    """Going on with fewer ranks would change the run, so that takes a call of `recover()`."""
    assert collective._session is not None
    job, seconds, runs = collective._session.job, collective._session.site.launch_timeout, collective._runs
    assert job.failure is not None
    job.is_reported = True

    def refusal(ranks: tuple[int, ...], how: str) -> PeerFailedError:
        assert job.failure is not None
        message = (
            f"A new run needs all {job.size} ranks, and {job.roster.describe(ranks)} {how}. To go on without, call "
            f"`recover()` on the last run's collective, and use that.\nThe last run's failure: {job.failure.message}"
        )
        return PeerFailedError(message, ranks=ranks, op="setup")

    if job.failure.is_loss:
        raise refusal(job.failure.ranks, "is gone")
    warning = "Rank %d still waits for all others to start a new run. Have they caught the last one's error?"
    timer = threading.Timer(collective._settings.warn_after or seconds, log.warning, (warning, job.rank))
    timer.daemon = True
    timer.start()
    try:
        collective._recover(job.size, seconds)
    except PeerFailedError as error:
        if error.op != "recover":
            raise
        raise refusal(error.ranks, f"is gone, or has not started one within {seconds:g} s") from None
    finally:
        timer.cancel()
        collective._runs = runs
    _require_same_run(collective._session, runs)


def _require_same_run(session: Session, runs: int) -> None:
    """A failure at the very end of a run can reach some ranks only in their next, which they then skip."""
    job, wait = session.job, Wait.at_launch("runs", session.job.size, session.site.launch_timeout)
    job.ledger.begin(wait)
    with failing_the_job(job, wait):
        texts = meet(job, wait, f"starts run {runs + 1}") if job.size > 1 else {}
    job.ledger.end(wait)
    if len(set(texts.values())) > 1:
        job.is_reported = True
        title = "ranks disagree on which run comes after the failure"
        advice = "It has ended different runs on them. Call `recover()` on all ranks, and agree on the next."
        job.fail_and_raise(blame.for_disagreement(title, texts, advice, group=WORLD, op="setup"))
