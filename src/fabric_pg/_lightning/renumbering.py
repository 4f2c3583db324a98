"""Makes Lightning use the ranks of a job that has recovered. Local ranks stay, and with them the devices."""

import contextlib
import functools
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_only
from torch.distributed.device_mesh import init_device_mesh

from fabric_pg._errors import CollectiveError
from fabric_pg._lightning.data_parallel import shard_samplers
from fabric_pg._lightning.hook import Hook, Replacements, install_hooks
from fabric_pg._patches.table import Patch
from fabric_pg._runtime.runtime import Runtime


def renumber(runtime: Runtime, strategy: Any) -> None:
    if getattr(strategy, "cluster_environment", None) is None or not runtime.has_recovered:
        return
    rank, size = runtime.rank, runtime.size
    answers: Replacements = {
        Patch.GLOBAL_RANK: lambda hook: rank,
        Patch.WORLD_SIZE: lambda hook: size,
        Patch.VALIDATE_SETTINGS: lambda hook, *args, **kwargs: None,
    }
    install_hooks(answers, None, None, strategy)
    # A subclass may keep ranks of its own there.
    for name in ("_set_world_ranks", "set_world_ranks"):
        getattr(strategy, name, lambda: None)()
    Patch.RANK_ZERO_ONLY.install(rank_zero_only, rank)
    shard_samplers(runtime, strategy)
    if (width := _tensor_parallel_size(strategy)) is not None and size % width == 0:
        Patch.DATA_PARALLEL_SIZE.install(strategy, size // width)


def renumber_within_run(runtime: Runtime, strategy: Any) -> None:
    """A Fabric does not set up its environment again, and so would keep the mesh of the last generation."""
    renumber(runtime, strategy)
    if (width := _tensor_parallel_size(strategy)) is not None:
        names = strategy.device_mesh.mesh_dim_names
        # The program's next call raises the failure, where it can be caught.
        with contextlib.suppress(CollectiveError):
            shape = (runtime.size // width, width)
            create = functools.partial(init_device_mesh, strategy.root_device.type, shape, mesh_dim_names=names)
            Patch.DEVICE_MESH.install(strategy, runtime.guard("init_device_mesh", create))


def declare_rows(runtime: Runtime, strategy: Any) -> None:
    """Tell the runtime which ranks are of use only together."""
    width = _tensor_parallel_size(strategy)
    runtime.keep_rows_of({} if width is None else {"data_parallel": -1, "tensor_parallel": width})


def _tensor_parallel_size(strategy: Any) -> int | None:
    """None unless it is a `ModelParallelStrategy`."""
    size = getattr(strategy, "_tensor_parallel_size", None)
    return int(strategy.num_processes) if size == "auto" else size


def print_once(hook: Hook, *args: Any, **kwargs: Any) -> None:
    """Fabric prints on local rank 0, which may be lost."""
    if not hook.runtime.has_recovered:
        hook.original(*args, **kwargs)
    elif hook.runtime.is_first_on_host:
        print(*args, **kwargs)
