"""Making Lightning go by the ranks of a job that has recovered. Local ranks stay, and with them the devices."""

from typing import Any

from fabric_pg._lightning.attachable import Attachable
from fabric_pg._lightning.data_parallel import shard_samplers
from fabric_pg._lightning.hook import Hook


def renumber(collective: Attachable, strategy: Any) -> None:
    environment, session = getattr(strategy, "cluster_environment", None), collective._session
    if environment is None or session is None or session.site.heritage is None:
        return
    # Under SLURM and torchrun the setters do nothing.
    for name, answer in (
        ("global_rank", session.site.rank),
        ("world_size", session.site.size),
        ("validate_settings", None),
    ):
        setattr(environment, name, _Answer(collective, environment, name, answer))
    # This is also what tells `rank_zero_only`.
    for name in ("_set_world_ranks", "set_world_ranks"):
        if hasattr(strategy, name):
            getattr(strategy, name)()
    shard_samplers(collective, strategy)


class Print(Hook):
    """Fabric prints on local rank 0, which may be lost."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if (session := self._collective._session) is None or session.site.heritage is None:
            self._original(*args, **kwargs)
        elif session.job.roster.on_this_host()[0] == session.job.rank:
            print(*args, **kwargs)


class _Answer(Hook):
    def __init__(self, collective: Attachable, environment: Any, name: str, answer: int | None) -> None:
        super().__init__(collective, None, environment, name)
        self._answer = answer

    def __call__(self, *args: Any, **kwargs: Any) -> int | None:
        return self._answer
