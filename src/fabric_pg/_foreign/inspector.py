"""Acts on the timeouts and errors that torch's NCCL watchdog only notes."""

import functools
from collections.abc import Callable

from fabric_pg._c10d.backends import Backend, nccl_error
from fabric_pg._control.inspector import Inquiry, StallInspector
from fabric_pg._control.plane import ControlPlane
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._foreign.symptoms import Symptoms


class NcclInspector(StallInspector):
    """A `StallInspector` that looks at the NCCL backends too, whenever the pending calls need no inquiry."""

    def __init__(
        self, control: ControlPlane, warn_after: float | None, symptoms: Symptoms, backends: Callable[[], list[Backend]]
    ) -> None:
        super().__init__(control, warn_after)
        self._symptoms = symptoms
        self._backends = backends

    def _choose_inquiry(self, now: float) -> Inquiry | None:
        if inquiry := super()._choose_inquiry(now):
            return inquiry
        for backend in self._backends():
            if (error := nccl_error(backend)) is not None:
                cause = Cause(Reason.NCCL_ERROR, facts={"rank": self._control.rank, "detail": error})
                return Inquiry(functools.partial(self._symptoms.explain, "an NCCL call", error), cause)
        return None
