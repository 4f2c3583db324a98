"""The states of a runtime, and the transitions between them. docs/design.md has the diagram."""

import enum


class State(enum.Enum):
    """Where a collective is in its life."""

    NEW = enum.auto()
    OPENING = enum.auto()
    RUNNING = enum.auto()
    # The groups are aborted, and every call raises. The watchdog and the signal handlers are still there.
    FAILED = enum.auto()
    # The failed generation is closed, and the survivors elect the members of the next.
    RECOVERING = enum.auto()
    # In order, or after a failure, which `Runtime.failure` then still gives.
    CLOSED = enum.auto()


TRANSITIONS = {
    State.NEW: {State.OPENING},
    State.OPENING: {State.RUNNING, State.FAILED, State.RECOVERING, State.CLOSED},
    State.RUNNING: {State.FAILED, State.RECOVERING, State.CLOSED},
    State.FAILED: {State.RECOVERING, State.CLOSED},
    State.RECOVERING: {State.OPENING, State.CLOSED},
    State.CLOSED: {State.OPENING, State.RECOVERING, State.NEW},
}
