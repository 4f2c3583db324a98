"""Threads for native calls that cannot be interrupted, so that the caller can always walk away."""

import threading
import time
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class Outcome(Generic[T]):
    """The result or exception of a function that some thread will run."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function: Callable[[], T] | None = function
        self._finished = threading.Event()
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
            self._finished.set()

    def poll(self, seconds: float) -> bool:
        """Wait at most `seconds`, and tell whether the function has ended."""
        return self._finished.wait(seconds)

    def result(self) -> T:
        if self.error is not None:
            raise self.error
        return self._value


class Task(Outcome[T]):
    """A function on a thread of its own.

    Not a `ThreadPoolExecutor`: the interpreter joins those at exit, and a thread stuck in Gloo never returns.
    """

    def __init__(self, name: str, function: Callable[[], T], may_run_inline: bool = False) -> None:
        """With `may_run_inline`, it runs here and now in a process that can start no more threads."""
        super().__init__(function)
        self._thread = threading.Thread(target=self.run, name=f"fabric_pg-{name}", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:
            # Python 3.12 starts no threads in exit hooks. Closing without a deadline beats not closing.
            if not may_run_inline and "interpreter shutdown" not in str(error):
                raise
            self.run()

    @property
    def is_current(self) -> bool:
        return self._thread is threading.current_thread()

    def poll(self, seconds: float) -> bool:
        if self.is_current or not super().poll(seconds):
            return False
        if self._thread.is_alive():
            self._thread.join()
        return True


class Deadline:
    """A point in time, `seconds` from now."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    @property
    def remaining(self) -> float:
        return min(max(self._end - time.monotonic(), 0.0), threading.TIMEOUT_MAX)

    def poll_until(self, condition: Callable[[], bool]) -> bool:
        """Ask `condition` ever less often until it holds or time is up, and return its last answer."""
        pause = 0.0002
        while not condition():
            if not self.remaining:
                return False
            time.sleep(min(pause, self.remaining))
            pause = min(pause * 2, 0.02)
        return True


def all_at_once(name: str, functions: Iterable[Callable[[], None]], deadline: Deadline) -> list[BaseException]:
    """Run each function on its own thread. Returns what they raised, and a `TimeoutError` for each late one."""
    tasks = [Task(name, function, may_run_inline=True) for function in functions]
    errors = [task.error if task.poll(deadline.remaining) else TimeoutError("not in time") for task in tasks]
    return [error for error in errors if error is not None]
