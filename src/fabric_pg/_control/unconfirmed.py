"""The NCCL calls that are not yet known to be right, by what they may have written."""

import enum
import weakref


class Reach(enum.IntEnum):
    """What may hold wrong data if a call turns out to have been aborted."""

    NOTHING = enum.auto()
    # Such as gradients. A fence comes before anything else is made of them.
    TEMPORARIES = enum.auto()
    # Such as running statistics, which a forward pass updates.
    BUFFERS = enum.auto()
    ANYTHING = enum.auto()


class UnconfirmedCalls:
    """Counts one generation's NCCL calls. Any thread may use it."""

    def __init__(self) -> None:
        self._made = dict.fromkeys(Reach, 0)
        self._confirmed = self._made.copy()
        # By the handle of an asynchronous call. No stream waits for it yet, so a fence does not cover it.
        self._unawaited: weakref.WeakKeyDictionary[object, Reach] = weakref.WeakKeyDictionary()
        # Set once a CUDA graph holds a call. Its replays are not seen, so any number may have been made since.
        self._has_graph = False

    def note_graph(self) -> None:
        self._has_graph = True

    def add(self, reach: Reach) -> None:
        self._made[reach] += 1

    def add_async(self, handle: object, reach: Reach) -> None:
        self._unawaited[handle] = reach

    def note_wait(self, handle: object) -> None:
        if (reach := self._unawaited.get(handle)) is not None:
            self.add(reach)
            self._unawaited.pop(handle, None)

    def so_far(self) -> dict[Reach, int]:
        return self._made.copy()

    def confirm(self, calls: dict[Reach, int]) -> None:
        """Takes an earlier result of `so_far`."""
        self._confirmed = calls

    def write_off(self, reach: Reach) -> None:
        """For calls whose results have been undone."""
        self._confirmed[reach] = self._made[reach]
        for handle in [handle for handle, own in self._unawaited.items() if own is reach]:
            del self._unawaited[handle]

    @property
    def awaited_reach(self) -> Reach:
        """Of the calls that a fence could confirm now."""
        if self._has_graph:
            return Reach.ANYTHING
        return max((reach for reach in Reach if self._made[reach] != self._confirmed[reach]), default=Reach.NOTHING)

    @property
    def reach(self) -> Reach:
        return max([self.awaited_reach, *self._unawaited.copy().values()])
