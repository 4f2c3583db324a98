"""Acts on the timeouts and errors that torch's NCCL watchdog only notes."""

import functools
from collections.abc import Callable

from fabric_pg._c10d.backends import Backend
from fabric_pg._c10d.cuda import device_error
from fabric_pg._c10d.nccl import nccl_error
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
                cause = Cause(Reason.NCCL_ERROR, (self._control.rank,), {"detail": error})
                return Inquiry(functools.partial(self._explain, error, cause), cause)
        return None

    def _explain(self, error: str, own_fault: Cause) -> None:
        # `nccl2` reports a device-side assert like a lost peer.
        if self._control.gpu is not None and (problem := device_error(self._control.gpu)) is not None:
            self._control.fail_with(problem)
        self._symptoms.explain("an NCCL call", error, own_fault)
