"""Lightning's `Collective` interface, imported without taking over the logger of `pytorch_lightning`.

Each Lightning package points the shared `rank_zero_info` at its own logger as it is imported.
"""

from lightning_utilities.core import rank_zero

_logger = rank_zero.log

from lightning.fabric.plugins.collectives import Collective  # noqa: E402
from lightning.fabric.utilities.types import CollectibleGroup  # noqa: E402

if _logger.name.startswith(("pytorch_lightning.", "lightning_fabric.")):
    rank_zero.log = _logger

__all__ = ["CollectibleGroup", "Collective"]
