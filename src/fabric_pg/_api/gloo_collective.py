"""`GlooCollective`: the plugin that is fixed to Gloo, and takes Gloo's settings as arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from torch import Tensor

from fabric_pg._api.collective import TorchCollective
from fabric_pg._api.lookup import new_runtime
from fabric_pg._arguments import Duration, as_backend
from fabric_pg._network import transports
from fabric_pg._network.options import NetworkOptions
from fabric_pg._runtime.abort_steps import Step


class GlooCollective(TorchCollective):
    """A `TorchCollective` that uses Gloo whatever the job's backend. CUDA tensors go through the CPU.

    It takes the arguments of `TorchCollective`, of which `backend` can only be "gloo", and these:

    Args:
        transport: "shm", "tcp", "tcp_tls", "uv" or "ibverbs". "auto" goes by ``GLOO_DEVICE_TRANSPORT``. Without that
            it is shared memory for a group on one host, and else the platform's own.
        interface: Where to bind: a name, several, or a pattern as in ``NCCL_SOCKET_IFNAME``. Default:
            ``GLOO_SOCKET_IFNAME``, else the interface that routes to the main address.
        hostname: A name or address of this host, in place of `interface`.
        lazy_init: Whether two ranks connect only when they first talk. Default: ``TORCH_GLOO_LAZY_INIT``.
    """

    def __init__(
        self,
        *,
        transport: str = "auto",
        interface: str | Sequence[str] | None = None,
        hostname: str | None = None,
        lazy_init: bool | None = None,
        groups: Mapping[str, Sequence[int] | Tensor] | None = None,
        mesh: Mapping[str, int] | None = None,
        data_parallel: str | None = None,
        backend: str | None = None,
        timeout: Duration | None = None,
        warn_after: Duration | None = 60,
        heartbeat_timeout: Duration | None = 60,
        teardown_timeout: Duration = 10,
        stop_signals: Sequence[int | str] | int | str = (),
        check: bool | Literal["auto"] = "auto",
        on_abort: Sequence[Step] | Step = (),
        on_divergence: Literal["warn", "raise", "ignore"] = "warn",
        report_dir: str | Path | None = None,
        max_restarts: int = 0,
        commit_every: int | Literal["auto"] = "auto",
        spares: int = 0,
    ) -> None:
        if as_backend(backend) == "nccl":
            raise ValueError("`backend` is 'nccl', but a `GlooCollective` is fixed to Gloo. Use `TorchCollective`.")
        super().__init__(
            groups=groups,
            mesh=mesh,
            data_parallel=data_parallel,
            backend="gloo",
            timeout=timeout,
            warn_after=warn_after,
            heartbeat_timeout=heartbeat_timeout,
            teardown_timeout=teardown_timeout,
            stop_signals=stop_signals,
            check=check,
            on_abort=on_abort,
            on_divergence=on_divergence,
            report_dir=report_dir,
            max_restarts=max_restarts,
            commit_every=commit_every,
            spares=spares,
        )
        network = NetworkOptions.parse(transport, interface, hostname, lazy_init)
        if network.transport != "auto":
            transports.require_built(network.transport, "`transport`")
        self._begin(new_runtime(replace(self._runtime.settings, network=network)))
