"""The thread that moves the messages for which the program is not waiting."""

from collections.abc import Callable, Sequence
from typing import Protocol

from fabric_pg._process import clock
from fabric_pg._process.threads import Outcome
from fabric_pg._process.workers import run_on_worker
from fabric_pg._transports.p2p.mailbox import Awaited, Mailbox

# Most often the program waits at once, and does the work itself.
_GRACE_SECONDS = 0.001
_TURN_SECONDS = 0.01
# Up to so many, it looks at each after every frame. Otherwise it does once in a turn.
_FEW_MESSAGES = 16
_JOIN_SECONDS = 1.0


class Moving(Awaited, Protocol):
    """A `send` or a `recv` under way."""

    def send_refusal(self) -> bool: ...


class Progress:
    """One thread for all asynchronous messages of a job, for as long as there are any."""

    def __init__(self, mailbox: Mailbox, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error
        self._mailbox = mailbox
        self._messages: dict[Moving, Callable[[], object]] = {}
        self._worker: Outcome[None] | None = None

    def add(self, message: Moving, then: Callable[[], object]) -> None:
        """The thread calls `then` once the message is ready."""
        self._mailbox.under_lock(self._add, message, then)

    def take_over(self, message: Moving) -> None:
        """Call its `then` on this thread, unless another has."""
        if (then := self._messages.pop(message, None)) is not None:
            then()

    def join(self) -> None:
        if (worker := self._worker) is not None:
            worker.poll(_JOIN_SECONDS)

    def _add(self, message: Moving, then: Callable[[], object]) -> None:
        self._messages[message] = then
        self._worker = self._worker or run_on_worker("p2p", self._run)

    def _list_or_retire(self) -> list[Moving]:
        if not self._messages:
            self._worker = None
        return list(self._messages)

    def _run(self) -> None:
        try:
            clock.sleep(_GRACE_SECONDS)
            while messages := self._mailbox.under_lock(self._list_or_retire):
                self._mailbox.wait(_AnyOf(messages), _TURN_SECONDS, is_urgent=False)
                for message in messages:
                    # A refused receive ends only once its sender has raised, which may take this thread there.
                    if message.is_ready() and not message.send_refusal():
                        self.take_over(message)
        except Exception as error:
            self._on_error(error)


class _AnyOf:
    """A wait for the first of some messages."""

    def __init__(self, messages: Sequence[Awaited]) -> None:
        self.peers = {rank for message in messages if not message.is_ready() for rank in message.peers}
        self._messages = messages if len(messages) <= _FEW_MESSAGES else ()

    def is_ready(self) -> bool:
        return any(message.is_ready() for message in self._messages)
