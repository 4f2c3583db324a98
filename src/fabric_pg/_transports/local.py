"""The transports of groups that send nothing over the network."""

from fabric_pg._transports.pieces import deliver
from fabric_pg._transports.protocol import (
    BrokenConnectionError,
    Call,
    Capabilities,
    MultiStepTransfer,
    Request,
    Transfer,
)


class LocalTransport:
    """The transport of a group of one, for tensors on any device."""

    capabilities = Capabilities()

    def __init__(self, name: str = "none") -> None:
        self.name = name

    def start(self, request: Request, call: Call, seconds: float) -> Transfer:
        deliver(request, request.sends)
        return MultiStepTransfer(iter(()))

    def abort(self) -> None:
        pass

    def close(self) -> None:
        pass


class MissingTransport(LocalTransport):
    """The CPU transport of an NCCL job whose ranks cannot reach each other by Gloo."""

    def start(self, request: Request, call: Call, seconds: float) -> Transfer:
        raise BrokenConnectionError("the job has no Gloo")
