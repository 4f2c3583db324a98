"""Collectives among the processes of one host, through memory that they share."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fabric_pg._transports.check import balance, digest, digest_of, raise_disagreement
from fabric_pg._transports.protocol import (
    NATIVE_DTYPES,
    BrokenConnectionError,
    Call,
    Capabilities,
    MultiStepTransfer,
    Request,
    Steps,
    Transfer,
)
from fabric_pg._transports.shm import native

_TURN_SECONDS = 0.0002
_AT_ONCE_SECONDS = 0.005


class Layout(NamedTuple):
    """A request without its tensors."""

    kind: str
    op: str
    dtype: str
    root: int
    # A buffer's index and a length: for what goes to each member, and then for what comes.
    pieces: list[tuple[int, int]]

    @classmethod
    def of(cls, request: Request, size: int, buffer_of: Callable[[Tensor], int]) -> "Layout":
        dtype = str(next(iter(request.sends.values())).dtype).removeprefix("torch.") if request.reduction else ""
        pieces = [
            (0, 0) if (piece := side.get(member)) is None else (buffer_of(piece), piece.nbytes)
            for side in (request.sends, request.receives)
            for member in range(size)
        ]
        return cls(request.kind, request.reduction or "", dtype, request.root, pieces)

    def resized(self, length: int) -> "Layout":
        """If all its pieces have one length."""
        return Layout(*self[:4], [(buffer, old and length) for buffer, old in self.pieces])


class ShmTransport:
    """Runs a group's collectives in shared memory."""

    name = "shm"
    capabilities = Capabilities(exact_dtypes=(*NATIVE_DTYPES, torch.float16, torch.bfloat16))

    def __init__(self, link: "native.Link", ranks: Sequence[int], rank: int, is_checked: bool) -> None:
        self.link = link
        self._ranks = ranks
        self._rank = rank
        self._is_checked = is_checked

    def start(self, request: Request, call: Call, seconds: float) -> Transfer:
        return MultiStepTransfer(self._checked(call, self._exchange(request, call)))

    def repeat(self, script: object, call: Call, addresses: list[int]) -> bool:
        """Begin a call like one that was prepared before. The link must be free. Unless it is done, `resume`."""
        self.link.start(script, call.number or 0, addresses)
        return self.link.poll(_AT_ONCE_SECONDS) == native.DONE

    def resume(self, call: Call) -> Transfer:
        """The rest of a call that a `Replayer` or `repeat` has begun."""
        return MultiStepTransfer(self._checked(call, _Exchange(self.link, self._ranks)))

    def abort(self) -> None:
        self.link.leave()

    def close(self) -> None:
        self.link.close()

    def prepare(self, layout: Layout, call: Call) -> object:
        """The script of a call. Kinds and lengths are compared even without the check, since that costs nothing."""
        kind, op, dtype, root, pieces = layout
        own, shares = (digest_of(call), balance(call, self._rank)) if self._is_checked else (0, 0)
        return self.link.prepare(digest(kind, op, dtype, root) ^ own, shares, kind, op, dtype, pieces)

    def _checked(self, call: Call, exchange: "_Exchange") -> Steps:
        yield exchange
        if exchange.has_disagreed:
            yield from raise_disagreement(
                call, len(self._ranks), lambda texts: [self._exchange(texts, Call("compare"))]
            )

    def _exchange(self, request: Request, call: Call) -> "_Exchange":
        buffers: dict[int, int] = {}
        layout = Layout.of(request, len(self._ranks), lambda piece: buffers.setdefault(piece.data_ptr(), len(buffers)))
        script = self.prepare(layout, call)
        begin = functools.partial(self.link.start, script, call.number or 0, list(buffers))
        return _Exchange(self.link, self._ranks, begin, request)


class _Exchange:
    """`begin` returns False while a call that another thread has repeated is ahead of this one."""

    def __init__(
        self,
        link: "native.Link",
        ranks: Sequence[int],
        begin: Callable[[], bool] | None = None,
        request: Request | None = None,
    ) -> None:
        # The link knows only the addresses of its tensors.
        self._request = request
        self._link = link
        self._ranks = ranks
        self._begin = begin
        self.has_disagreed = False

    def poll(self, seconds: float) -> bool:
        if self._begin is not None:
            if not self._begin():
                time.sleep(_TURN_SECONDS)
                return False
            self._begin = None
        status = self._link.poll(seconds)
        if status in (native.PEER_GONE, native.CORRUPT):
            what = "has left the group's" if status == native.PEER_GONE else "has nonsense in its part of the"
            raise BrokenConnectionError(f"rank {self._ranks[self._link.awaited()]} {what} shared memory")
        self.has_disagreed = status == native.DISAGREED
        return status != native.PENDING
