"""Makes `self.log(sync_dist=True)` pair its values by key, and gets the mean of an epoch right.

The patches are on a class, and so last. They do nothing while no collective takes the process's calls.
"""

import functools
from collections.abc import Callable
from typing import Any

from fabric_pg._c10d.door import handlers
from fabric_pg._diagnosis.hints import KEY
from fabric_pg._foreign.origins import Subject
from fabric_pg._lightning.hook import internal
from fabric_pg._patches.table import Patch

_patched: set[type] = set()


def compare_logged_keys(trainer: Any) -> None:
    module = internal(trainer, "trainer.connectors.logger_connector.result")
    if (kind := Patch.LOG_STEP.target(module)) not in _patched:
        update, get_cache = kind.update_metrics, Patch.LOG_EPOCH.target(module)._get_cache
        Patch.LOG_STEP.install(module, _wrap_update(update))
        Patch.LOG_EPOCH.install(module, staticmethod(_wrap_get_cache(get_cache)))
        _patched.add(kind)


def _is_synced(result: Any) -> bool:
    """A logged `Metric` is named by itself, since one rank may compute it through its key, and another directly."""
    return bool(result.is_tensor and result.meta.sync.should and handlers())


def _key_of(result: Any) -> Subject:
    return Subject(f"{KEY} {result.meta.name!r}")


def _wrap_update(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def update_metrics(results: Any, key: str, *args: Any, **kwargs: Any) -> None:
        if not _is_synced(results[key]):
            return original(results, key, *args, **kwargs)
        with _key_of(results[key]):
            return original(results, key, *args, **kwargs)

    return update_metrics


def _wrap_get_cache(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def _get_cache(result: Any, on_step: bool) -> Any:
        if on_step or result._computed is not None or not _is_synced(result):
            return original(result, on_step)
        state = vars(result)
        counts = {name: state[name] for name in state.keys() & {"cumulated_batch_size"}}
        # Lightning averages the ranks' counts in place, in an integer, which turns 1.5 into 1.
        state.update({name: count.to(result.value.dtype, copy=True) for name, count in counts.items()})
        try:
            with _key_of(result):
                return original(result, on_step)
        finally:
            state.update(counts)

    return _get_cache
