from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import Tensor

# Of the file, for each member.
REGION_BYTES: int

# What `Link.poll` returns.
DONE: int
PENDING: int
DISAGREED: int
PEER_GONE: int
CORRUPT: int

class Link:
    """One member's end of a group's shared memory. It runs one exchange at a time."""

    def __new__(cls, file: int, rank: int, size: int, /) -> Link: ...
    def is_complete(self) -> bool:
        """Whether all members have attached to this very file."""
    def allow_spinning(self) -> None: ...
    def prepare(
        self, digest: int, balance: int, kind: str, op: str, dtype: str, pieces: list[tuple[int, int]], /
    ) -> object:
        """A script. `pieces` has a buffer's index and a length for what goes to each member, then for what comes."""
    def start(self, script: object, number: int, addresses: list[int], /) -> bool:
        """False while another exchange is under way. Only those of number 0 can follow a disagreement."""
    def poll(self, seconds: float, /) -> int:
        """Nothing moves but in here, so buffers must outlive the polls alone."""
    def awaited(self) -> int:
        """The member that PEER_GONE or CORRUPT is about."""
    def leave(self) -> None:
        """End this member's waits, and the others' waits for it."""
    def close(self) -> None: ...

class Pipes:
    """A link used for messages to its other members. If it is closed or corrupt, that is a `ConnectionError`."""

    def __new__(cls, link: Link, /) -> Pipes: ...
    def longest_frame(self) -> int: ...
    def put(self, peer: int, frame: bytes, /) -> bool:
        """False, with nothing written, if there is no room."""
    def take(self, peer: int, /) -> bytearray | None: ...
    def write(self, peer: int, address: int, length: int, /) -> int:
        """Bare data, between two frames. Returns how many bytes there was room for."""
    def read(self, peer: int, address: int, length: int, /) -> int: ...
    def has_data(self, peer: int, /) -> bool: ...
    def is_gone(self, peer: int, /) -> bool: ...
    def rings(self) -> int:
        """Changes when data has come, when a full pipe has room, and with `ring`."""
    def ring(self) -> None: ...
    def await_ring(self, seen: int, seconds: float, /) -> None: ...

class Replayer:
    """Runs recorded scripts while `blockers` is empty. It takes from `numbers`, and notes each in `entered[key]`."""

    def __new__(
        cls,
        link: Link | None,
        vocabulary: tuple[Tensor, tuple[type, ...], tuple[object, ...], tuple[Callable[[], object], ...]],
        records: dict[tuple[Hashable, ...], Any],
        resize: Callable[[tuple[Hashable, ...], tuple[Tensor, ...]], object],
        unfinished: list[Any],
        blockers: set[object],
        numbers: Iterator[int],
        entered: dict[str, int],
        key: str,
        mark_written: Callable[[tuple[Tensor, ...]], object],
        markers: tuple[object, ...],
        /,
    ) -> Replayer: ...
    def signature_of(
        self, plan: object, arguments: tuple[Any, ...], timeout: object, /
    ) -> tuple[tuple[Hashable, ...], tuple[Tensor, ...]] | None:
        """The key of the call's record and its tensors, unless it cannot have a record."""
    def run(self, plan: object, arguments: tuple[Any, ...], timeout: object, /) -> Any:
        """The result, or `markers[0]` if nothing was done, or `markers[1]` if the call is now in `unfinished`."""
    def start(self, plan: object, arguments: tuple[Any, ...], timeout: object, /) -> Any:
        """Like `run`, with less patience."""
    def totals(self) -> tuple[int, int, float]:
        """Calls, bytes and seconds."""
