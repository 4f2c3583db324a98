"""One run after another in the same processes, also after an exception, and with one collective or a new one each."""

import contextlib
import gc
import itertools
import logging
import threading
from typing import Any

import torch.distributed as dist
from torch.distributed import Store

from fabric_pg._control import blame
from fabric_pg._control.abort import REAP_SECONDS
from fabric_pg._control.board import Board
from fabric_pg._control.cause import Cause
from fabric_pg._control.diagnostics import logging_errors
from fabric_pg._control.symptoms import is_symptom
from fabric_pg._errors import AbortedError, CollectiveError, PeerFailedError
from fabric_pg._lightning.attachable import Attachable
from fabric_pg._session import Session
from fabric_pg._settings import WORLD
from fabric_pg._site import on_default_group
from fabric_pg._threads import Deadline, Task
from fabric_pg._transports.process_groups import ABORTED

log = logging.getLogger("fabric_pg")

# At the start of one run.
_MOST_CLOSED = 16


class _Runs:
    """The runs on several ranks. Process-wide, like the default group on which they all run."""

    def __init__(self) -> None:
        self.count = 0
        self.latest: Attachable | None = None
        # Those that may be open, each with a number that is the same on all ranks.
        self.sessions: dict[Session, int] = {}
        self.opened = itertools.count()


_runs = _Runs()


def latest_collective() -> Attachable:
    assert _runs.latest is not None
    return _runs.latest


def is_on_fewer_ranks(size: int) -> bool:
    """Whether the program has destroyed the last run's default group, and starts a run that some ranks sit out.

    Such a run is no part of the sequence, or it would wait for them.
    """
    session = _runs.latest._session if _runs.latest is not None else None
    return session is not None and session.is_open and session.is_outdated and size < session.job.size


def count_run() -> None:
    """For every attempt at a run, also one that raises before the ranks meet."""
    _runs.count += 1


def forget_runs() -> None:
    """After a recovery, the ranks begin together wherever each has been."""
    _runs.count = 0


def prepare_for_run(collective: Attachable, size: int) -> list[Store | None]:
    """Every rank calls this before a run. It leaves a default group that works, or none.

    Keep the stores that it returns until the rendezvous is over, since a faster rank may have connected to one.
    """
    stores = [session.site.store for session in _runs.sessions]
    is_former_open = _meet_after_last_run(collective)
    former, _runs.latest = _runs.latest, collective
    session = former._session if former is not None else None
    if (own := collective._session) is not None and own.site.default_group == "none" and own.job.size == 1 < size:
        # A Trainer on one device has left it open.
        own.close()
    # Every launched function starts with new groups.
    for it in filter(None, (former, collective)):
        if it._session is not None and (it._has_unwound or (it is collective and it._session.is_outdated)):
            it._session.close()
        it._has_unwound, it._seen_error = False, None
    del former, it
    if session is not None:
        session.watch.unanimity.is_unwinding = False
        if session.is_outdated or not dist.is_initialized():
            # The ranks of a new default group may have made different runs before it.
            _runs.count = 1
        if is_former_open and session.is_open:
            _close_abandoned(session, collective)
    return stores


def require_live_default_group() -> None:
    if dist.group.WORLD is not None and dist.group.WORLD in ABORTED:
        raise RuntimeError(
            "The default process group of this process was aborted when an earlier job failed. Call `recover()` "
            "on its collective and use that, start new processes, or call "
            "`torch.distributed.destroy_process_group()` on every rank and set a new MASTER_PORT. "
            f"The failure: {ABORTED[dist.group.WORLD]}"
        )


def note_run(collective: Attachable) -> None:
    assert collective._session is not None
    _runs.sessions = {session: number for session, number in _runs.sessions.items() if session.is_open}
    _runs.sessions.setdefault(collective._session, next(_runs.opened))


def finish_run(collective: Attachable) -> None:
    """For a run that ends without a failure."""
    if (session := _healthy_session(collective)) is not None:
        with logging_errors("note the end of a run"):
            session.watch.unanimity.finish()


def leaves_ranks_in_step(collective: Attachable, strategy: Any, error: BaseException) -> bool:
    """For an exception that ends a run. If so, the job goes on as it would without the plugin."""
    if (session := _healthy_session(collective)) is None:
        return False
    session.watch.unanimity.is_unwinding = False
    # A spawned or forked worker ends with its run, and `restartable` wants to know at once.
    if hasattr(strategy.launcher, "_start_method") or collective._recovery_timeouts:
        return False
    if not isinstance(error, Exception) or isinstance(error, CollectiveError) or is_symptom(session.job, error):
        return False
    try:
        with logging_errors("ask how the other ranks have ended their run"):
            return session.watch.unanimity.confirm(error)
    except BaseException as interruption:
        session.job.fail_with(interruption)
        raise
    return False


def _healthy_session(collective: Attachable) -> Session | None:
    session = collective._session
    is_healthy = session is not None and session.is_open and session.job.size > 1 and session.job.failure is None
    return session if is_healthy else None


def _meet_after_last_run(collective: Attachable) -> bool:
    """In the last run's job, which still watches its ranks and may yet fail. Returns whether that job is open."""
    former = _runs.latest or collective
    if _runs.latest is not None and (session := _healthy_session(former)) is not None:
        with contextlib.suppress(PeerFailedError, AbortedError):
            session.watch.unanimity.await_the_late(session.patience)
            # Ranks whose launched function has returned have closed theirs.
            if not former._has_unwound:
                _require_same_run(session)
                return True
    if (job := former._job()) is not None:
        job.await_abort(Deadline(former._settings.teardown_timeout))
    if dist.group.WORLD not in ABORTED or job is None or job.failure is None or not former._can_recover():
        return False
    session = _recover_all(former)
    _require_same_run(session)
    if former is not collective:
        assert former._lineage is not None
        session.close()
        # Dropping an aborted group can block.
        Task("reaper", former._lineage.retired.clear)
    return session.is_open


def _require_same_run(session: Session) -> None:
    texts = session.exchange("the start of a new run", f"starts run {_runs.count}")
    if len(set(texts.values())) > 1:
        session.job.is_reported = True
        title = "ranks disagree on which run comes next"
        advice = "Has an exception ended a run on some of them alone? Call `recover()` on all, and agree on the next."
        session.job.fail_and_raise(blame.for_disagreement(title, texts, advice, group=WORLD, op="setup"))


def _close_abandoned(last: Session, collective: Attachable) -> None:
    """A Trainer leaves its collective open, with threads and sockets, and a sweep may have hundreds."""
    others = {number: it for it, number in _runs.sessions.items() if it.is_open and it is not collective._session}
    if others:
        # A Trainer is full of reference cycles.
        gc.collect()
    unused = [number for number, it in others.items() if it.job.failure is None and not it.is_in_use]
    everyones = last.exchange("the start of a new run", unused[-_MOST_CLOSED:])
    for number in sorted(set(unused).intersection(*everyones.values()), reverse=True):
        others[number].close()


def _recover_all(collective: Attachable) -> Session:
    """Going on with fewer ranks would change the run, so that takes a call of `recover()`."""
    assert collective._session is not None
    job, seconds, count = collective._session.job, collective._session.patience, _runs.count
    failure, job.is_reported = job.failure, True
    assert failure is not None

    def refusal(ranks: tuple[int, ...], how: str) -> PeerFailedError:
        message = (
            f"A new run needs all {job.size} ranks, and {job.roster.describe(ranks)} {how}. To go on without, call "
            f"`recover()` on the last run's collective, and use that.\nThe last run's failure: {failure.message}"
        )
        return PeerFailedError(message, ranks=ranks, op="setup")

    collective._session.close()
    if job.had_departures:
        _fail_next_job(job.rank, failure)
    if failure.is_loss:
        raise refusal(failure.ranks, "is gone")
    if job.had_departures:
        message = f"A new run cannot start: some ranks had closed the last job when it failed.\n{failure.message}"
        raise PeerFailedError(message, ranks=failure.ranks, op="setup")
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
        _runs.count = count
    return collective._session


def _fail_next_job(rank: int, cause: Cause) -> None:
    """Ranks that had left know of no failure, and wait for this one in a new job on the same store."""
    store = on_default_group(None, None).store
    assert store is not None
    Task("store", lambda: Board.of_next_job(store, rank).publish(cause)).poll(REAP_SECONDS)
