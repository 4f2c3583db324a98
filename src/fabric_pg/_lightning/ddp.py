"""The hook on the strategy's method that wraps a module."""

from typing import Any

from fabric_pg._lightning.data_parallel import ddp_arguments
from fabric_pg._lightning.guards import transfer
from fabric_pg._lightning.hook import Hook
from fabric_pg._patches.table import Patch


def setup_module(hook: Hook, *args: Any, **kwargs: Any) -> Any:
    model = _wrap(hook, *args, **kwargs)
    if insight := hook.runtime.insight:
        # In post-local SGD the replicas are meant to differ.
        insight.watch_model(model, is_replicated=getattr(hook.target, "_model_averaging_period", None) is None)
    return model


def _wrap(hook: Hook, *args: Any, **kwargs: Any) -> Any:
    if (own := vars(hook.target).get(Patch.DDP_ARGUMENTS.attribute)) is None:
        return transfer(hook, *args, **kwargs)
    with Patch.DDP_ARGUMENTS.installed(hook.target, own | ddp_arguments(hook.runtime)):
        return transfer(hook, *args, **kwargs)
