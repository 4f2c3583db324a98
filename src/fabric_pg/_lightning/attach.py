"""Attaches a collective to one Fabric or Trainer: which function replaces which method, and what a pickle keeps."""

import copy
from typing import Any

from fabric_pg._formats import FORMAT_VERSION, require_known_format
from fabric_pg._lightning import (
    checkpoints,
    data_parallel,
    ddp,
    guards,
    lifecycle,
    long_waits,
    named_groups,
    renumbering,
)
from fabric_pg._lightning.hook import Hook, Plugin, Replacements, StandIn, install_hooks, internal, is_fabric
from fabric_pg._patches.table import Patch

_ON_ANY_STRATEGY: Replacements = {
    Patch.SETUP_ENVIRONMENT: lifecycle.setup_environment,
    Patch.BARRIER: guards.barrier,
    Patch.BROADCAST: guards.broadcast,
    Patch.ALL_GATHER: named_groups.all_gather,
    Patch.OPTIMIZER_STEP: checkpoints.optimizer_step,
    Patch.SAVE_CHECKPOINT: checkpoints.save_checkpoint,
}
_ON_FABRICS_STRATEGY: Replacements = _ON_ANY_STRATEGY | {
    Patch.ALL_REDUCE: named_groups.all_reduce,
    Patch.SETUP_MODULE: ddp.setup_module,
    Patch.BACKWARD: guards.backward,
}
_ON_TRAINERS_STRATEGY: Replacements = _ON_ANY_STRATEGY | {
    Patch.REDUCE: named_groups.all_reduce,
    Patch.SETUP_MODEL: ddp.setup_module,
    # A Trainer's strategy also runs the user's hooks before and after the pass.
    Patch.PRECISION_BACKWARD: guards.backward,
    Patch.ON_EXCEPTION: lifecycle.on_exception,
    Patch.SETUP: data_parallel.setup,
    Patch.DECISION: guards.reduce_boolean_decision,
    Patch.REMOVE_CHECKPOINT: checkpoints.remove_checkpoint,
}
_ON_FABRIC: Replacements = {Patch.RANK_ZERO_FIRST: long_waits.rank_zero_first, Patch.PRINT: renumbering.print_once}


def attach(plugin: Plugin, owner: Any, strategy: Any) -> None:
    if not lifecycle.is_alone(strategy):
        data_parallel.require_ddp(plugin._runtime, strategy)
    if lifecycle.is_open_on_more_ranks(plugin._runtime, strategy):
        plugin = copy.deepcopy(plugin)
    if is_fabric(owner):
        internal(owner, "fabric._do_nothing")
        install_hooks({Patch.LAUNCH: lifecycle.launch}, plugin, owner, strategy, _StartHook)
        install_hooks(_ON_FABRICS_STRATEGY | _ON_FABRIC, plugin, owner, strategy)
    else:
        install_hooks({Patch.RUN: lifecycle.run}, plugin, owner, strategy, _StartHook)
        install_hooks(_ON_TRAINERS_STRATEGY, plugin, owner, strategy)
    plugin._runtime.attach(strategy.root_device if lifecycle.is_alone(strategy) else None)
    renumbering.renumber(plugin._runtime, strategy)
    owner.collective = plugin


class Attachment(StandIn):
    """What a saved or copied Fabric or Trainer keeps of its collective. The name is public for the sake of pickles.

    It stands in for the method with which a run begins, and attaches the collective again.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        attach(self._plugin, self._owner, self._owner.strategy)
        return getattr(self._owner, self._method)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reduce_to_attachment(self._plugin, self._owner, self._method, self._previous)

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_format(self, state)
        self._plugin, self._owner = state["collective"], state["owner"]
        self._method, self._previous = state["method"], state["previous"]
        # A copy's `all_reduce` and `all_gather` take group names before any run. The strategy may still be loading.
        if state["strategy"] is not None and vars(state["strategy"]):
            replacements = _ON_FABRICS_STRATEGY if is_fabric(self._owner) else _ON_TRAINERS_STRATEGY
            install_hooks(replacements, self._plugin, self._owner, state["strategy"])


class _StartHook(Hook):
    """The hook on the method with which a run begins. It is saved as an `Attachment`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if lifecycle.is_open_on_more_ranks(self.runtime, self.owner.strategy):
            attach(self.plugin, self.owner, self.owner.strategy)
            return getattr(self.owner, self.__name__)(*args, **kwargs)
        return self.replacement(self, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reduce_to_attachment(self.plugin, self.owner, self.__name__, self._previous)


def _reduce_to_attachment(plugin: Plugin, owner: Any, method: str, previous: Any) -> tuple[Any, ...]:
    state = {"collective": plugin, "owner": owner, "strategy": owner.strategy, "method": method, "previous": previous}
    return object.__new__, (Attachment,), {"version": FORMAT_VERSION, **state}
