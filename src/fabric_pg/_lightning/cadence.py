"""Decides when a Trainer commits. All ranks decide alike, since they go by steps and by an agreed interval."""

import math
from typing import Literal

from fabric_pg._process import clock

# Of the time that training takes. It leaves room for a commit that is slower than the last.
_AUTO_SHARE = 0.017


class Cadence:
    """That of one attempt at a fit."""

    def __init__(self, every: int | Literal["auto"]) -> None:
        self._every = every
        self._interval = 1
        self._seen_step: int | None = None
        self._committed_step: int | None = None
        self._saved_steps: list[int | None] = []
        self._has_saved = False
        self._ended_at = 0.0

    def note_step(self, step: int) -> bool:
        """Returns whether it is another than the last time."""
        last, self._seen_step = self._seen_step, step
        return last is not None and step != last

    def note_save(self) -> None:
        """All ranks have met in `trainer.save_checkpoint`."""
        self._has_saved = True

    def is_due(self, step: int, saved_steps: list[int | None]) -> bool:
        """Also after a callback's checkpoint, which would be written again if the job went back to before it.

        Neither sign of one will do alone: a callback may save on one rank, and a signal handler at any moment.
        """
        last = self._committed_step
        if last is None or (self._has_saved and saved_steps != self._saved_steps):
            return True
        return step - last >= self._interval if self._every == "auto" else step // self._every > last // self._every

    def wish(self, step: int, last_cost: float) -> int:
        """This rank's interval, going by the last commit and the steps since."""
        if self._every != "auto" or self._committed_step is None or step <= self._committed_step:
            return self._interval
        each = (clock.now() - self._ended_at) / (step - self._committed_step)
        return max(math.ceil(last_cost / (_AUTO_SHARE * max(each, 1e-6))), 1)

    def note_commit(self, step: int, saved_steps: list[int | None], interval: int) -> None:
        self._committed_step, self._saved_steps, self._interval = step, saved_steps, interval
        self._has_saved, self._ended_at = False, clock.now()
