"""The private names in the pickled models of release 0.1.0, which must open in every later one.

Those files hold a hook for each method that the plugin replaces, as `fabric_pg._attach.<module>.<class>`, with the
attributes `_collective`, `_owner`, `_target`, `_name` and `_previous`. Only unpickling imports this module.
"""

import sys
import types
from typing import Any

from fabric_pg._lightning import named_groups
from fabric_pg._lightning.attach import Attachment
from fabric_pg._lightning.hook import Hook

_MODULES = (
    "data_parallel", "ddp", "guards", "life_cycle", "long_waits", "named_groups", "renumbering", "results",
    "trainer_signals",
)  # fmt: skip


class _Entry(Attachment):
    """The hook on the method with which a run begins."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = {"collective": "_collective", "owner": "_owner", "method": "_name", "previous": "_previous"}
        super().__setstate__({"version": 1, "strategy": None} | {new: state[old] for new, old in fields.items()})


class _Plain(Hook):
    """Most hooks had no effect in a loaded copy, until a new run, which now replaces them."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.plugin, self.owner, self.target = state["_collective"], state["_owner"], state["_target"]
        self.__name__, self._previous = state["_name"], state["_previous"]
        self.replacement = _call_original


class _OnNamedGroup(_Plain):
    """`all_gather` and `all_reduce` took group names."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.replacement = named_groups.all_gather if self.__name__ == "all_gather" else named_groups.all_reduce


def _call_original(hook: Hook, /, *args: Any, **kwargs: Any) -> Any:
    return hook.original(*args, **kwargs)


def _accept(*args: Any, **kwargs: Any) -> None:
    pass


_NAMES = {
    "_Launched": _Entry,
    "_Run": _Entry,
    "GatherGuard": _OnNamedGroup,
    "ReduceGuard": _OnNamedGroup,
    "_Stop": types.SimpleNamespace,
    "_accept": _accept,
}


class _FormerModule(types.ModuleType):
    """Answers for every class that such a module had."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _NAMES.get(name, _Plain)


for _name in _MODULES:
    sys.modules[f"{__name__}.{_name}"] = _FormerModule(f"{__name__}.{_name}")
