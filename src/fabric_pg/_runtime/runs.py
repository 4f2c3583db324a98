"""One run after another in the same processes, as in a sweep. A run is a launched function, or a Trainer's `fit`."""

import contextlib
import gc
import itertools
import threading
from collections.abc import Collection

import torch.distributed as dist
from torch.distributed import Store

from fabric_pg._c10d.abort import REAP_SECONDS
from fabric_pg._c10d.cuda import is_device_error
from fabric_pg._c10d.groups import ABORTED
from fabric_pg._control.store import ControlStore
from fabric_pg._control.tracker import WORLD
from fabric_pg._diagnosis import blame
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.messages import describe_ranks
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._errors import AbortedError, CollectiveError, PeerFailedError
from fabric_pg._process import clock
from fabric_pg._process.clock import Deadline
from fabric_pg._process.logs import log, logging_errors
from fabric_pg._process.threads import Task
from fabric_pg._runtime.generation import Generation
from fabric_pg._runtime.recovery import Recovery, recover
from fabric_pg._runtime.runtime import Runtime
from fabric_pg._runtime.world import on_default_group

# At the start of one run.
_MOST_CLOSED = 16


class _History:
    """The runs on several ranks. Process-wide, like the default group on which they all run."""

    def __init__(self) -> None:
        # The attempts at a run so far.
        self.count = 0
        self.latest: Runtime | None = None
        # Whether the ranks come from a recovery. A spare that it has seated is past the start of its run.
        self.has_just_met = False
        # Those that may be open, each with a number that is the same on all ranks.
        self.runtimes: dict[Runtime, int] = {}
        self.numbers = itertools.count()


_history = _History()


def latest_runtime() -> Runtime:
    assert _history.latest is not None
    return _history.latest


def is_on_fewer_ranks(size: int) -> bool:
    """Whether the program has destroyed the last run's default group, and starts a run that some ranks sit out.

    Such a run is no part of the sequence, or it would wait for them.
    """
    last = _history.latest
    return last is not None and last.is_open and last.current.process_groups.is_outdated and size < last.size


def count_run() -> None:
    """For every attempt at a run, also one that raises before the ranks meet."""
    _history.count += 1


def recover_and_restart(
    runtime: Runtime,
    min_ranks: int,
    timeout: float,
    kept_groups: Collection[str] | None = None,
    may_stop: bool = False,
    is_in_place: bool = False,
) -> Recovery | None:
    """`recover`, for the program. The ranks then count their runs anew, wherever each has been."""
    if (recovery := recover(runtime, min_ranks, timeout, kept_groups, may_stop, is_in_place)) is not None:
        _history.count, _history.has_just_met = 0, True
    return recovery


def restart_run(runtime: Runtime) -> None:
    """A Trainer begins its run again after a recovery, which has brought the ranks together."""
    _history.count, _history.has_just_met = 1, _history.latest is runtime


def note_joined(is_before_run: bool) -> None:
    """A spare has got a seat. The others have recovered, and may begin their run again or be inside it."""
    _history.count, _history.has_just_met = int(is_before_run), not is_before_run


def prepare_for_run(runtime: Runtime, size: int) -> list[Store | None]:
    """Every rank calls this before a run. It leaves a default group that works, or none.

    Keep the stores that it returns until the rendezvous is over, since a faster rank may have connected to one.
    """
    stores = [other.current.spec.store for other in _history.runtimes]
    last = _history.latest
    # Every launched function starts with new groups.
    finished = {other for other in (last, runtime) if other is not None and _has_launch_raised(other)}
    has_met, _history.has_just_met = _history.has_just_met and last is runtime and _is_healthy(runtime), False
    if last is not None and not has_met:
        last.leave_run()
    is_last_open = not has_met and _meet_after_last_run(runtime)
    if last is not None and not has_met:
        # Once more, since it may have recovered just now.
        last.leave_run()
    _history.latest = runtime
    if last in finished:
        last.close()
    if (own := runtime.generation) is not None:
        was_on_one_device = own.spec.default_group == "none" and runtime.size == 1 < size
        if runtime in finished or was_on_one_device or own.process_groups.is_outdated:
            runtime.close()
    if last is not None and last.generation is not None:
        last.generation.run_end.stop_unwinding()
        if last.generation.process_groups.is_outdated or not dist.is_initialized():
            # The ranks of a new default group may have made different runs before it.
            _history.count = 1
        if is_last_open and last.is_open:
            _close_abandoned(last.generation, runtime)
    return stores


def require_live_default_group() -> None:
    if dist.group.WORLD is not None and dist.group.WORLD in ABORTED:
        raise RuntimeError(
            "The default process group of this process was aborted when an earlier job failed. Call `recover()` "
            "on its collective and use that, start new processes, or call "
            "`torch.distributed.destroy_process_group()` on every rank and set a new MASTER_PORT. "
            f"The failure: {ABORTED[dist.group.WORLD]}"
        )


def note_run(runtime: Runtime) -> None:
    _history.runtimes = {other: number for other, number in _history.runtimes.items() if other.is_open}
    _history.runtimes[runtime] = next(_history.numbers)


def note_launch_raised(runtime: Runtime) -> None:
    if runtime.generation is not None:
        runtime.generation.run_end.note_launch_raised()


def finish_run(runtime: Runtime) -> None:
    """For a run that ends without a failure."""
    _history.has_just_met = False
    runtime.leave_run()
    if _is_healthy(runtime):
        with logging_errors("note the end of a run"):
            runtime.current.run_end.finish()


def leaves_ranks_in_step(runtime: Runtime, error: BaseException, is_worker: bool) -> bool:
    """For an exception that ends a run. If so, the job continues as it would without the plugin."""
    if not _is_healthy(runtime):
        return False
    generation = runtime.current
    generation.run_end.stop_unwinding()
    # A spawned or forked worker ends with its run, and `restartable` wants to know at once.
    if is_worker or runtime.recovery_timeout is not None:
        return False
    if (
        not isinstance(error, Exception)
        or isinstance(error, CollectiveError)
        # The GPU is of no more use, and torch may end the process at any moment.
        or is_device_error(error)
        or generation.traffic.symptoms.is_symptom(error)
    ):
        return False
    try:
        with logging_errors("ask how the other ranks have ended their run"):
            return generation.run_end.confirm(error)
    except BaseException as interruption:
        generation.control.fail_with(interruption)
        raise
    return False


def _is_healthy(runtime: Runtime) -> bool:
    return runtime.is_open and runtime.size > 1 and runtime.failure is None


def _has_launch_raised(runtime: Runtime) -> bool:
    return runtime.generation is not None and runtime.generation.run_end.has_launch_raised


def _meet_after_last_run(runtime: Runtime) -> bool:
    """In the last run's job, which still watches its ranks and may yet fail. Returns whether that job is open."""
    last = _history.latest or runtime
    if _history.latest is not None and _is_healthy(last):
        with contextlib.suppress(PeerFailedError, AbortedError):
            last.current.run_end.await_late_ranks(last.current.patience)
            # Ranks whose launched function has returned have closed theirs.
            if not _has_launch_raised(last):
                _require_same_run(last.current)
                return True
    if last.failure is None:
        return False
    last.current.control.failure.await_abort(Deadline(last.settings.teardown_timeout))
    if dist.group.WORLD not in ABORTED or not last.can_recover:
        return False
    _recover_all(last, last.failure)
    _require_same_run(last.current)
    if last is not runtime:
        last.close()
        last.retire([])
    return last.is_open


def _require_same_run(generation: Generation) -> None:
    texts = generation.exchange("the start of a new run", f"starts run {_history.count}")
    if len(set(texts.values())) > 1:
        with generation.control.failure.delivering():
            generation.control.fail_and_raise(blame.for_disagreement(Reason.RUNS_DIFFER, texts, WORLD, "setup"))


def _close_abandoned(last: Generation, runtime: Runtime) -> None:
    """A Trainer leaves its collective open, with threads and sockets, and a sweep may have hundreds."""
    others = {number: other for other, number in _history.runtimes.items() if other.is_open and other is not runtime}
    if others:
        # A Trainer is full of reference cycles.
        gc.collect()
    unused = [number for number, other in others.items() if other.failure is None and not other.is_in_use]
    everyones = last.exchange("the start of a new run", unused[-_MOST_CLOSED:])
    for number in sorted(set(unused).intersection(*everyones.values()), reverse=True):
        others[number].close()


def _recover_all(runtime: Runtime, failure: Cause) -> None:
    """Continuing with fewer ranks would change the run, so that takes a call of `recover()`."""
    control, seconds = runtime.current.control, runtime.current.patience
    control.failure.mark_delivered()

    def refusal(ranks: tuple[int, ...], how: str) -> PeerFailedError:
        message = (
            f"A new run needs all {control.size} ranks, and {describe_ranks(ranks, control.processes)} {how}. "
            "To continue without, call `recover()` on the last run's collective, and use that.\n"
            f"The last run's failure: {failure.message}"
        )
        return PeerFailedError(message, ranks=ranks, op="setup")

    runtime.close()
    if control.had_departures:
        _fail_next_job(control.rank, failure)
    if failure.is_loss:
        raise refusal(failure.ranks, "is gone")
    if control.had_departures:
        message = f"A new run cannot start: some ranks had closed the last job when it failed.\n{failure.message}"
        raise PeerFailedError(message, ranks=failure.ranks, op="setup")
    is_done = threading.Event()

    def warn_if_slow() -> None:
        if not clock.wait_for(is_done, runtime.settings.warn_after or seconds):
            warning = "Rank %d still waits for all others to start a new run. Have they caught the last one's error?"
            log.warning(warning, control.rank)

    Task("probe", warn_if_slow)
    try:
        recover(runtime, control.size, seconds)
    except PeerFailedError as error:
        if error.op != "recover":
            raise
        raise refusal(error.ranks, f"is gone, or has not started one within {seconds:g} s") from None
    finally:
        is_done.set()


def _fail_next_job(rank: int, cause: Cause) -> None:
    """Ranks that had left know of no failure, and wait for this one in a new job on the same store."""
    store = on_default_group(None, None).store
    assert store is not None
    Task("connect", lambda: ControlStore.of_next_job(store, rank).publish(cause)).poll(REAP_SECONDS)
