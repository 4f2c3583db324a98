"""Makes Lightning use the ranks of a job that has recovered. Local ranks stay, and with them the devices."""

from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_only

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


def print_once(hook: Hook, *args: Any, **kwargs: Any) -> None:
    """Fabric prints on local rank 0, which may be lost."""
    if not hook.runtime.has_recovered:
        hook.original(*args, **kwargs)
    elif hook.runtime.is_first_on_host:
        print(*args, **kwargs)
