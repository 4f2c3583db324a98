"""A connection to one other rank, which carries frames in order and never blocks."""

import threading
from abc import ABC, abstractmethod
from typing import Protocol

from torch import Tensor

# The first byte of the parts of a long frame. No whole frame begins like that.
_PART, _LAST_PART = b"\xfe", b"\xff"


class Wire(ABC):
    """Its mailbox calls it under a lock, except for questions. A connection that breaks only sets `problem`."""

    def __init__(self, longest_frame: int) -> None:
        self.problem = ""
        self._longest = longest_frame
        self._parts: list[bytearray] = []

    def fail(self, problem: str) -> None:
        self.problem = self.problem or problem or "the connection has broken"

    def send(self, frame: bytes) -> None:
        if len(frame) <= self._longest:
            self._put(frame)
            return
        step = self._longest - 1
        for start in range(0, len(frame), step):
            self._put((_PART if start + step < len(frame) else _LAST_PART) + frame[start : start + step])

    def receive(self) -> bytearray | None:
        """The next frame, if it is here. Also sends what has had to wait."""
        while (frame := self._take()) is not None and frame[0] >= _PART[0]:
            self._parts.append(frame[1:])
            if frame[0] == _LAST_PART[0]:
                parts, self._parts = self._parts, []
                return bytearray().join(parts)
        return frame

    @abstractmethod
    def has_news(self) -> bool:
        """Whether `receive` has anything to do."""

    def mark(self) -> int:
        """Stands for all that has been sent so far."""
        return 0

    def has_passed(self, mark: int) -> bool:
        """Whether all up to `mark` will arrive without another call on this end. What came later may take for ever."""
        return True

    @abstractmethod
    def expect_data(self, target: Tensor) -> None:
        """Before the peer is asked for it. Data comes in the order in which it was asked for."""

    @abstractmethod
    def send_data(self, data: Tensor) -> None:
        """It arrives ahead of the next frame. Until the peer has answered that, the tensor must stay as it is."""

    def finish_data(self) -> None:  # noqa: B027
        """Once the frame behind the oldest expected data has been received."""

    def will_ring(self) -> bool:
        """Whether the mailbox's bell rings at the next news. If not, it does after `watch`."""
        return True

    def watch(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def check(self) -> None:
        """After a long wait: see whether the peer is still there."""

    @abstractmethod
    def _put(self, frame: bytes) -> None: ...

    @abstractmethod
    def _take(self) -> bytearray | None: ...


class Bell(Protocol):
    """Wakes the threads that wait for any wire of a mailbox."""

    def rings(self) -> int:
        """Read it before looking at the wires."""

    def ring(self) -> None: ...

    def await_ring(self, seen: int, seconds: float, /) -> None: ...


class ThreadBell:
    """The bell of a rank that shares memory with no other."""

    def __init__(self) -> None:
        self._rings = 0
        self._changed = threading.Condition()

    def rings(self) -> int:
        return self._rings

    def ring(self) -> None:
        with self._changed:
            self._rings += 1
            self._changed.notify_all()

    def await_ring(self, seen: int, seconds: float, /) -> None:
        with self._changed:
            if self._rings == seen:
                self._changed.wait(seconds)
