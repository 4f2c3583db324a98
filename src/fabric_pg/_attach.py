"""The private names in the pickled models of release 0.1.0, which must open in every later one.

Those files hold a hook for each method that the plugin replaces, as `fabric_pg._attach.<module>.<class>`, with the
attributes `_collective`, `_owner`, `_target`, `_name` and `_previous`. Only unpickling imports this module.
"""

import sys
import types
from typing import Any

from fabric_pg._lightning.hook import Hook
from fabric_pg._lightning.life_cycle import Attachment
from fabric_pg._lightning.named_groups import GatherGuard, ReduceGuard

_MODULES = (
    "data_parallel", "ddp", "guards", "life_cycle", "long_waits", "named_groups", "renumbering", "results",
    "trainer_signals",
)  # fmt: skip


class _Entry(Attachment):
    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = {"collective": "_collective", "owner": "_owner", "method": "_name", "previous": "_previous"}
        super().__setstate__({"version": 1, "strategy": None} | {new: state[old] for new, old in fields.items()})


def _accept(*args: Any, **kwargs: Any) -> None:
    pass


# The other hooks had no effect in a loaded copy, until a new run, which now replaces them.
_NAMES = {
    "_Launched": _Entry,
    "_Run": _Entry,
    "GatherGuard": GatherGuard,
    "ReduceGuard": ReduceGuard,
    "_Stop": types.SimpleNamespace,
    "_accept": _accept,
}


class _FormerModule(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _NAMES.get(name, Hook)


for _name in _MODULES:
    sys.modules[f"{__name__}.{_name}"] = _FormerModule(f"{__name__}.{_name}")
