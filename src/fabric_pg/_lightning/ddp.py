"""The hook on the strategy's method that wraps a module, and the hooks on the DDP module that it returns."""

import functools
import weakref
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from fabric_pg._compat import not_compiled
from fabric_pg._lightning.data_parallel import ddp_arguments
from fabric_pg._lightning.guards import Guard
from fabric_pg._lightning.hook import Hook, Plugin
from fabric_pg._patches.table import Patch

# Other strategies run the user's code here, which should stay on its thread.
_OTHER_SETUP = Guard()
_DDP_SETUP = Guard(needs_thread=lambda module: True)


def setup_module(hook: Hook, *args: Any, **kwargs: Any) -> Any:
    strategy, runtime = hook.target, hook.runtime
    if (own := vars(strategy).get(Patch.DDP_ARGUMENTS.attribute)) is None:
        module = _OTHER_SETUP(hook, *args, **kwargs)
    else:
        with Patch.DDP_ARGUMENTS.installed(strategy, own | ddp_arguments(runtime)):
            module = _DDP_SETUP(hook, *args, **kwargs)
    if isinstance(module, DistributedDataParallel) and module.process_group.size() > 1:
        for patch in (Patch.DDP_PRE_FORWARD, Patch.DDP_POST_FORWARD, Patch.DDP_BROADCAST):
            on_thread = patch is Patch.DDP_BROADCAST and module.device_type == "cpu"
            patch.install(module, _ForwardHook(hook.plugin, module, patch.attribute, on_thread))
        runtime.watch_gradients(module)
    return module


class _ForwardHook:
    """Guards one method of DDP, which broadcasts buffers and its buckets' order in the forward pass."""

    def __init__(self, plugin: Plugin, module: DistributedDataParallel, name: str, on_thread: bool) -> None:
        self._plugin = plugin
        # A reference cycle would keep the model's memory until the next collection.
        self._module = weakref.ref(module)
        self._name = name
        self._on_thread = on_thread

    @not_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        method, module = self._original()
        call = functools.partial(method, module, *args, **kwargs)
        return self._plugin._runtime.guard(self._name, call, on_thread=self._on_thread)

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved or copied module gets the plain method back, and no private name of ours."""
        return functools.partial, self._original()

    def _original(self) -> tuple[Any, Any]:
        module = self._module()
        return getattr(type(module), self._name), module
