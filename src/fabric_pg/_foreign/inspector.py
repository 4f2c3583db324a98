"""Warnings and departures for foreign calls, found by polling torch's flight recorder."""

import functools

from fabric_pg._c10d.backends import nccl_error
from fabric_pg._control.inspector import DEPARTURE_INTERVAL, DepartureCheck, Inquiry, StallInspector
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._foreign.calls import ForeignCalls
from fabric_pg._foreign.recorder import groups_under_way

_POLL_SECONDS = 1.0


class ForeignStallInspector(StallInspector):
    """A `StallInspector` that looks at foreign calls too, whenever ours need no inquiry."""

    def __init__(self, foreign: ForeignCalls, warn_after: float | None) -> None:
        super().__init__(foreign.control, warn_after)
        self._foreign = foreign
        self._foreign_departures = DepartureCheck(foreign.control, "has_finished")
        # Since when each backend has had a call under way and finished none.
        self._stalled_since: dict[object, float] = {}
        self._warned_of: set[object] = set()
        self._next_poll = 0.0
        self._position: object = None

    def _choose_inquiry(self, now: float) -> Inquiry | None:
        if (inquiry := super()._choose_inquiry(now)) or now < self._next_poll:
            return inquiry
        control, foreign = self._control, self._foreign
        # Reading the recorder during a group's first call can crash, so the program must have stood still for a tick.
        before, self._position = self._position, foreign.program.rough_position()
        is_still = before == self._position or any(op.blocked >= _POLL_SECONDS for op in control.tracker.tracked())
        if is_still:
            self._next_poll, self._position = now + _POLL_SECONDS, None
        for backend in foreign.nccl_backends():
            if (error := nccl_error(backend)) is not None:
                cause = Cause(Reason.NCCL_ERROR, facts={"rank": control.rank, "detail": error})
                return Inquiry(functools.partial(foreign.explain, "an NCCL call", error), cause)
        if not is_still:
            return None
        stalled: dict[object, float] = {key: self._stalled_since.get(key, now) for key in groups_under_way()}
        self._stalled_since = stalled
        self._warned_of &= stalled.keys()
        if any(now - since >= self._warn_after for key, since in stalled.items() if key not in self._warned_of):
            self._warned_of = set(stalled)
            return Inquiry(self._warn_of_foreign_call)
        overdue = {key for key, since in stalled.items() if now - since >= DEPARTURE_INTERVAL}
        return self._foreign_departures.inquiry(
            now, overdue, lambda: [call.record for call in foreign.read() if not call.is_finished]
        )

    def _warn_of_foreign_call(self) -> None:
        # An NCCL call of ours is in the recorder too.
        if any(op.blocking for op in self._control.tracker.pending()):
            return
        under_way = groups_under_way()
        for call in self._foreign.read():
            if not call.is_finished and call.record["blocking"] and call.age >= self._warn_after:
                self._warn(call.record, lambda: under_way <= groups_under_way())
                return
