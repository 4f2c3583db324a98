"""Aborting Gloo backends that connect lazily.

The usual way, a receive from each peer, would start connections, and one that reaches a closed backend kills that
process. But a receive that has already ended can be waited for again. That times out too, and closes all sockets.
"""

import contextlib
from collections import defaultdict
from datetime import timedelta

import torch

from fabric_pg._c10d.backends import Backend, NativeWork, gloo_context_count

_FIRST_TAG = (1 << 31) - (1 << 16)
_MILLISECOND = timedelta(milliseconds=1)


class AbortHandles:
    """One such receive for each interface of each backend. It keeps the backend's sockets open until it is dropped."""

    def __init__(self) -> None:
        self._works: dict[str, list[NativeWork]] = defaultdict(list)

    def add(self, key: str, backend: Backend) -> None:
        """Every member calls this on a new backend. It blocks until both neighbours in the ring have."""
        rank, size = backend.rank(), backend.size()
        # The tag chooses among the backend's contexts, one for each interface.
        for tag in range(_FIRST_TAG, _FIRST_TAG + gloo_context_count(backend)) if size > 1 else ():
            scraps = [[torch.zeros(1, dtype=torch.uint8, device="cpu")] for _ in range(2)]
            receipt = backend.recv(scraps[0], (rank - 1) % size, tag)
            backend.send(scraps[1], (rank + 1) % size, tag).wait()
            receipt.wait()
            self._works[key].append(receipt)

    def close_sockets(self) -> None:
        for work in [work for works in list(self._works.values()) for work in works]:
            with contextlib.suppress(RuntimeError):
                work.wait(_MILLISECOND)

    def drop(self, key: str) -> None:
        self._works.pop(key, None)

    def drop_all(self) -> None:
        self._works.clear()
