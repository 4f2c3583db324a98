"""The hooks that tell the job's insight of a run's progress: its step, its epochs, and its waits for data."""

import functools
import weakref
from typing import Any

from fabric_pg._lightning.hook import Hook, Plugin, Replacements, install_hooks, is_fabric
from fabric_pg._patches.table import Patch


def begin_run(plugin: Plugin, owner: Any) -> None:
    """Once a job of several ranks is open."""
    if (insight := plugin._runtime.insight) is None:
        return
    if is_fabric(owner):
        insight.begin_run(lambda: None)
        return
    insight.begin_run(functools.partial(_global_step, weakref.ref(owner)))
    replacements: Replacements = {
        Patch.EPOCH: _epoch,
        Patch.BEFORE_FETCH: _before_fetch,
        Patch.AFTER_FETCH: _after_fetch,
    }
    install_hooks(replacements, plugin, owner, owner.strategy)


def _global_step(reference: "weakref.ref[Any]") -> int | None:
    trainer = reference()
    return None if trainer is None else int(trainer.global_step)


def _epoch(hook: Hook) -> None:
    """A Trainer stops after a loader's last batch, and so never exhausts it."""
    hook.original()
    if insight := hook.runtime.insight:
        insight.end_epoch()


def _before_fetch(hook: Hook) -> None:
    hook.original()
    if insight := hook.runtime.insight:
        insight.journal.begin_activity("loading")


def _after_fetch(hook: Hook) -> None:
    if insight := hook.runtime.insight:
        insight.journal.end_activity()
    hook.original()
