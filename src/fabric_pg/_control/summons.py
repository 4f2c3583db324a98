"""Asking another rank to do its half of connecting, whatever its program is doing."""

from collections.abc import Callable, Iterable

from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.store import ControlStore
from fabric_pg._diagnosis import blame

# Most often the other rank needs the connection too, and comes by itself. An alarm costs every rank a few requests.
GRACE_SECONDS = 0.03


class Summons:
    """Each rank has a list of topics in the store, which it reads after an alarm."""

    def __init__(self, control: ControlPlane) -> None:
        self._control = control
        self._handlers: dict[str, Callable[[int], None]] = {}

    def answer(self, topic: str, handler: Callable[[int], None]) -> None:
        """`handler` gets the rank that has asked. It runs on the store worker, maybe twice, and must not block."""
        self._handlers[topic] = handler

    def forget(self, topic: str) -> None:
        self._handlers.pop(topic, None)

    def send(self, topic: str, ranks: Iterable[int]) -> None:
        self._control.request(lambda store: store.summon(ranks, topic))

    def respond(self, store: ControlStore) -> bool:
        for caller, topic in store.take_summons():
            if (handler := self._handlers.get(topic)) is not None:
                try:
                    handler(caller)
                except Exception as error:
                    self._control.publish(store, blame.for_exception(self._control.rank, error))
        return False
