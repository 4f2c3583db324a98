"""Tells the workers that torchrun has just started from those that it started before, on a store that it keeps.

`TORCHELASTIC_RESTART_COUNT` cannot: each agent has its own, and counts only the failures of its own workers.
"""

import math

from torch.distributed import PrefixStore, Store

from fabric_pg._diagnosis.messages import name_ranks
from fabric_pg._errors import CollectiveTimeoutError
from fabric_pg._process.clock import Deadline
from fabric_pg._process.logs import log


def join_attempt(store: Store, rank: int, size: int, seconds: float, warn_after: float | None) -> Store:
    """Every rank calls this, and waits for the others. All get the same part of the store, which is empty."""
    root, deadline = f"fabric_pg/attempts/{size}", Deadline(seconds)
    while True:
        attempt = _Attempt(PrefixStore(root, store), size)
        if not attempt.claim_rank(rank):
            attempt.end()
        # Earlier workers may have claimed the other ranks, and died. Only living ones come to the second meeting.
        elif all(attempt.meet(step, rank, deadline, seconds, warn_after) for step in ("claimed", "confirmed")):
            return PrefixStore(f"{root}/{attempt.number}/keys", store)


class _Attempt:
    """One start of all workers. Each claims its rank in it."""

    def __init__(self, store: Store, size: int) -> None:
        self._store = store
        self._size = size
        self.number = store.add("current", 0)

    def claim_rank(self, rank: int) -> bool:
        """False if an earlier worker of this rank has it."""
        return self._store.add(f"{self.number}/rank/{rank}", 1) == 1

    def end(self) -> None:
        self._store.compare_set("current", str(self.number), str(self.number + 1))

    def meet(self, step: str, rank: int, deadline: Deadline, seconds: float, warn_after: float | None) -> bool:
        """False if some rank has ended this attempt first."""
        key = f"{self.number}/{step}"

        def is_full() -> bool:
            return self._store.add(key, 0) >= self._size

        def is_decided() -> bool:
            return is_full() or self._store.add("current", 0) != self.number

        self._store.add(f"{key}/{rank}", 1)
        self._store.add(key, 1)
        if (
            not Deadline(min(warn_after or math.inf, deadline.remaining)).poll_until(is_decided, self._size)
            and deadline.remaining
        ):
            late = name_ranks(self._missing(key))
            log.warning("setup() has waited %g s on rank %d\n%s still to arrive.", warn_after, rank, late)
        if not deadline.poll_until(is_decided, self._size):
            missing = self._missing(key)
            message = f"setup() timed out after {seconds:g} s on rank {rank}\n{name_ranks(missing)} never arrived."
            raise CollectiveTimeoutError(message, ranks=missing, group="world", op="setup")
        return is_full()

    def _missing(self, key: str) -> list[int]:
        return [rank for rank in range(self._size) if not self._store.check([f"{key}/{rank}"])]
