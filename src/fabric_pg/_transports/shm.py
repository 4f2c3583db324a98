"""Collectives among the processes of one host, through memory that they share."""

import functools
import time
from collections.abc import Callable, Generator, Mapping, Sequence

import torch
from torch import Tensor

from fabric_pg._shm import native
from fabric_pg._transports.digests import balance, digest, digest_of
from fabric_pg._transports.protocol import (
    BrokenConnectionError,
    Call,
    DisagreementError,
    Phases,
    Request,
    Sequenced,
    Transfer,
    Transport,
)

_TURN_SECONDS = 0.0002


class ShmTransport:
    """Messages go by another transport."""

    def __init__(self, link: "native.Link", ranks: Sequence[int], rank: int, is_checked: bool, messages: Transport):
        self.link = link
        self._ranks = ranks
        self._rank = rank
        self._is_checked = is_checked
        self._messages = messages

    def start(self, request: Request, call: Call, seconds: float) -> Transfer:
        if request.is_message:
            return self._messages.start(request, call, seconds)
        return Sequenced(self._collective(request, call))

    def resume(self, call: Call) -> Transfer:
        """The rest of a call that a `Repeater` has begun."""
        return Sequenced(self._checked(call, _Exchange(self.link, self._ranks)))

    def abort(self) -> None:
        self.link.leave()
        self._messages.abort()

    def close(self) -> None:
        self.link.close()
        self._messages.close()

    def prepare(self, request: Request, call: Call, buffer_of: Callable[[Tensor], int]) -> object:
        """The script of a call. Kinds and lengths are compared even without the check, since that costs nothing."""
        dtype = str(next(iter(request.gives.values())).dtype).removeprefix("torch.") if request.reduction else ""
        op, members = request.reduction or "", range(len(self._ranks))
        terms = (digest_of(call),) if self._is_checked else ()
        pieces = [
            (0, 0) if (piece := side.get(member)) is None else (buffer_of(piece), piece.nbytes)
            for side in (request.gives, request.takes)
            for member in members
        ]
        shares = balance(call, self._rank) if self._is_checked else 0
        return self.link.prepare(
            digest(request.kind, op, dtype, request.root, *terms), shares, request.kind, op, dtype, pieces
        )

    def _collective(self, request: Request, call: Call) -> Phases:
        yield from self._checked(call, self._exchange(request, call))

    def _checked(self, call: Call, exchange: "_Exchange") -> Phases:
        yield exchange
        if exchange.has_disagreed:
            raise DisagreementError((yield from self._compare(call)))

    def _exchange(self, request: Request, call: Call) -> "_Exchange":
        buffers: dict[int, int] = {}
        script = self.prepare(request, call, lambda piece: buffers.setdefault(piece.data_ptr(), len(buffers)))
        begin = functools.partial(self.link.start, script, call.number or 0, list(buffers))
        return _Exchange(self.link, self._ranks, begin, request)

    def _compare(self, call: Call) -> Generator[Transfer, None, dict[int, Call]]:
        """Fetch every member's call. All members have seen the check fail, so all are here."""
        text = torch.frombuffer(bytearray(call.encode(len(self._ranks))), dtype=torch.uint8)
        lengths = torch.zeros(len(self._ranks), 1, dtype=torch.int64, device="cpu")
        yield self._gather(torch.tensor([len(text)], device="cpu"), dict(enumerate(lengths)))
        texts = {member: text.new_empty(int(length)) for member, length in enumerate(lengths)}
        yield self._gather(text, texts)
        return {member: Call.decode(it.numpy().tobytes()) for member, it in texts.items()}

    def _gather(self, own: Tensor, everyones: Mapping[int, Tensor]) -> Transfer:
        return self._exchange(Request("all_gather", dict.fromkeys(everyones, own), dict(everyones)), Call("compare"))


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
