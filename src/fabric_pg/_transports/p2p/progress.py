"""The thread that moves the messages for which the program is not waiting."""

from collections.abc import Callable

from fabric_pg._process import clock
from fabric_pg._process.threads import Outcome
from fabric_pg._process.workers import run_on_worker
from fabric_pg._transports.p2p.mailbox import Awaited, Mailbox

# Most often the program waits at once, and does the work itself.
_GRACE_SECONDS = 0.001
_TURN_SECONDS = 0.01
_JOIN_SECONDS = 1.0


class Progress:
    """One thread for all asynchronous messages of a job, for as long as there are any."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._messages: dict[Awaited, Callable[[], object]] = {}
        self._worker: Outcome[None] | None = None

    def add(self, message: Awaited, then: Callable[[], object]) -> None:
        """The thread calls `then` once the message is ready."""
        with self._mailbox:
            self._messages[message] = then
            self._worker = self._worker or run_on_worker("p2p", self._run)

    def take_over(self, message: Awaited) -> None:
        """Call its `then` on this thread, unless another has."""
        if (then := self._messages.pop(message, None)) is not None:
            then()

    def join(self) -> None:
        if (worker := self._worker) is not None:
            worker.poll(_JOIN_SECONDS)

    def _run(self) -> None:
        clock.sleep(_GRACE_SECONDS)
        while True:
            with self._mailbox:
                if not (messages := list(self._messages)):
                    self._worker = None
                    return
            self._mailbox.serve({rank for message in messages for rank in message.peers}, _TURN_SECONDS)
            for message in messages:
                if message.is_ready():
                    self.take_over(message)
