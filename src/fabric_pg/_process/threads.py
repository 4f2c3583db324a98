"""Background threads. Native calls cannot be interrupted, so they run here, and their caller is free to give up."""

import ctypes
import os
import threading
from collections.abc import Callable, Collection, Iterable
from typing import Generic, Literal, TypeVar

from fabric_pg._process import clock
from fabric_pg._process.clock import Deadline

T = TypeVar("T")

# Every kind of thread that the package starts. docs/design.md says who owns and who ends each.
Role = Literal[
    "store", "watchdog", "inspector", "abort", "sigterm", "last-resort", "calls", "p2p", "connect", "checker",
    "callback", "probe", "reaper", "election", "recovery-clock", "rank", "backstop", "record", "reception", "commit",
]  # fmt: skip

# A callback must outlive the native thread that runs it.
_native_entry_points: list[object] = []


class Outcome(Generic[T]):
    """A future: the result or exception of a function that some thread will run."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function: Callable[[], T] | None = function
        # Held until the function has ended. An `Event` takes ten times as long to make.
        self._unfinished = threading.Lock()
        self._unfinished.acquire()
        self._has_ended = False
        self._value: T
        self.error: BaseException | None = None

    def run(self) -> None:
        assert self._function is not None
        try:
            self._value = self._function()
        except BaseException as error:
            self.error = error
        finally:
            self._function = None
            self._has_ended = True
            self._unfinished.release()

    def poll(self, seconds: float) -> bool:
        """Wait at most `seconds`, and tell whether the function has ended."""
        if not self._has_ended and seconds > 0 and self._unfinished.acquire(timeout=clock.real_seconds(seconds)):
            self._unfinished.release()
        return self._has_ended

    def result(self) -> T:
        if self.error is not None:
            raise self.error
        return self._value


class Task(Outcome[T]):
    """A function that runs on a daemon thread of its own.

    A `ThreadPoolExecutor` will not do: the interpreter joins its threads at exit, and one stuck in Gloo never returns.
    """

    def __init__(self, role: Role, function: Callable[[], T], may_run_inline: bool = False) -> None:
        """With `may_run_inline`, it runs on the caller's thread if the process can start no more."""
        super().__init__(function)
        self._thread_id: int | None = None
        self._thread = threading.Thread(target=self._run_on_thread, name=f"fabric_pg-{role}", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:
            is_exiting = "interpreter shutdown" in str(error)
            if is_exiting and _start_native_thread(self._run_on_thread):
                return
            if not (may_run_inline or is_exiting):
                raise
            self.run()

    @property
    def is_current(self) -> bool:
        return self._thread_id == threading.get_ident()

    def poll(self, seconds: float) -> bool:
        if self.is_current or not super().poll(seconds):
            return False
        if self._thread.is_alive():
            self._thread.join()
        return True

    def _run_on_thread(self) -> None:
        self._thread_id = threading.get_ident()
        self.run()
        # The system gives the id to a later thread.
        self._thread_id = None


class OtherThreads:
    """Those of some threads that run beside the calling one. Autograd's own do not count."""

    def __init__(self, idents: Collection[int]) -> None:
        others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
        self._threads = {
            thread.ident: thread for thread in others if thread.ident in idents and not thread.name.startswith("Dummy-")
        }

    def has_current(self) -> bool:
        # The system gives the id of a thread that has ended to a later one.
        thread = self._threads.get(threading.get_ident())
        return thread is not None and thread.is_alive()


def is_our_thread() -> bool:
    return threading.current_thread().name.startswith("fabric_pg-")


def run_in_parallel(role: Role, functions: Iterable[Callable[[], None]], deadline: Deadline) -> list[BaseException]:
    """Run each function on its own thread. Returns what they raised, and a `TimeoutError` for each late one."""
    tasks = [Task(role, function, may_run_inline=True) for function in functions]
    errors = [task.error if task.poll(deadline.remaining) else TimeoutError("not in time") for task in tasks]
    return [error for error in errors if error is not None]


def _start_native_thread(run: Callable[[], None]) -> bool:
    """Python 3.12.0 to 3.12.2 start no thread in an exit hook. NCCL's aborts hang unless they run in parallel."""
    if os.name != "posix":
        return False
    libc, thread = ctypes.CDLL(None), ctypes.c_void_p()
    _native_entry_points.append(ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda _: run()))
    if libc.pthread_create(ctypes.byref(thread), None, _native_entry_points[-1], None):
        return False
    libc.pthread_detach(thread)
    return True
