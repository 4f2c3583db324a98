"""Makes the sync of a metric that is not bound pair only with that of the same metric.

The patch is on the class, and so lasts. It does nothing while no collective takes the process's calls.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch.nn import Module
from torchmetrics import Metric

from fabric_pg._c10d.door import handlers
from fabric_pg._compat import not_compiled
from fabric_pg._diagnosis.hints import METRIC
from fabric_pg._foreign.origins import Subject
from fabric_pg._patches.table import Patch


class _Names:
    """The attributes under which a LightningModule has its metrics, by id: a metric hashes by its states."""

    def __init__(self) -> None:
        self._module: Callable[[], Module | None] = lambda: None
        self._paths: dict[int, tuple[weakref.ref[Module], str]] = {}

    def look_in(self, module: Module | None) -> None:
        self._module, self._paths = (lambda: None) if module is None else weakref.ref(module), {}

    def describe(self, metric: Metric) -> str:
        known = self._paths.get(id(metric))
        known = known if known is not None and known[0]() is metric else None
        if known is None and (module := self._module()) is not None:
            parts = [(metric, ""), *((part, path) for path, part in module.named_modules() if isinstance(part, Metric))]
            self._paths = {id(part): (weakref.ref(part), path) for part, path in parts}
            known = self._paths[id(metric)]
        path = known[1] if known else ""
        return f"{METRIC} {type(metric).__name__} {path!r}" if path else f"{METRIC} {type(metric).__name__}"


_names = _Names()


def compare_metrics(module: Module | None) -> None:
    """Metrics of one class are told apart if they are parts of `module`."""
    _patch()
    _names.look_in(module)


@functools.cache
def _patch() -> None:
    original = Patch.METRIC_SYNC_DIST.target(Metric)._sync_dist

    @not_compiled
    @functools.wraps(original)
    def _sync_dist(metric: Metric, *args: Any, **kwargs: Any) -> Any:
        if not handlers():
            return original(metric, *args, **kwargs)
        with Subject(_names.describe(metric)):
            return original(metric, *args, **kwargs)

    Patch.METRIC_SYNC_DIST.install(Metric, _sync_dist)
