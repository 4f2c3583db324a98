"""Lightning's `Collective` interface, imported without taking over the logger of `pytorch_lightning`.

Each Lightning package points the shared `rank_zero_info` at its own logger as it is imported.
"""

from lightning_utilities.core import rank_zero

from fabric_pg._patches.table import Patch

_logger = rank_zero.log

from lightning.fabric.plugins.collectives import Collective  # noqa: E402
from lightning.fabric.utilities.types import CollectibleGroup  # noqa: E402

if _logger.name.startswith(("pytorch_lightning.", "lightning_fabric.")):
    Patch.RANK_ZERO_LOG.install(rank_zero, _logger)

__all__ = ["CollectibleGroup", "Collective"]
