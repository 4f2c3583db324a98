"""A dead man's switch for a process whose GIL is held by a call that waits for a stuck GPU.

No Python thread can run then, so none can abort NCCL. Like torch's own watchdog, a native thread ends the process.
"""

import contextlib
import ctypes
import faulthandler
import signal
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fabric_pg._process import _deadman as native
else:
    try:
        import fabric_pg._process._deadman as native
    except ImportError:
        native = None


def use_device(index: int) -> None:
    """The GPU of this process's NCCL calls. Until it is known, the switch does nothing."""
    if native is not None:
        native.use_device(index)


def feed(patience: float, grace: float) -> None:
    """If the next call does not come within `patience`, and the GPU then stays busy for `grace`, the process exits."""
    if native is not None:
        native.feed(patience, grace)


@contextlib.contextmanager
def armed(set_device: Any, synchronize: Any, message: str) -> Iterator[None]:
    """Takes CUDA's two functions, from `ctypes`. Call `feed` first."""
    if native is None or set_device is None or synchronize is None:
        yield
        return
    # Only a signal makes `faulthandler` print the stacks without the GIL. Few programs use this one.
    stack_signal = signal.SIGRTMAX - 2
    faulthandler.register(stack_signal, file=2)
    try:
        addresses = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in (set_device, synchronize)]
        native.start(addresses[0], addresses[1], stack_signal, message)
        yield
    finally:
        native.stop()
        faulthandler.unregister(stack_signal)
