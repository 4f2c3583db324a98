"""Making Lightning go by the ranks of a job that has recovered. Local ranks stay, and with them the devices."""

import functools
from typing import Any

from fabric_pg._attach.attachable import Attachable
from fabric_pg._attach.data_parallel import shard_samplers
from fabric_pg._attach.hook import Hook


def renumber(collective: Attachable, strategy: Any) -> None:
    environment, session = getattr(strategy, "cluster_environment", None), collective._session
    if environment is None or session is None or session.site.heritage is None:
        return
    # Under SLURM and torchrun the setters do nothing.
    environment.global_rank = functools.partial(int, session.site.rank)
    environment.world_size = functools.partial(int, session.site.size)
    environment.validate_settings = _accept
    # This is also what tells `rank_zero_only`.
    for name in ("_set_world_ranks", "set_world_ranks"):
        getattr(strategy, name, _accept)()
    shard_samplers(collective, strategy)


class Print(Hook):
    """Fabric prints on local rank 0, which may be lost."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if (session := self._collective._session) is None or session.site.heritage is None:
            self._original(*args, **kwargs)
        elif session.job.roster.on_this_host()[0] == session.job.rank:
            print(*args, **kwargs)


def _accept(*args: Any, **kwargs: Any) -> None:
    pass
