"""Keeping torch's NCCL watchdog from ending the survivors of a failure."""

import contextlib
import os
from collections.abc import Iterator

# torch has no other way to set these. It reads them whenever it constructs an NCCL backend.
_VARIABLES = {
    # The watchdog then only notes a timeout or an error, and the monitor acts on it. torchrun sets 1.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    # It sleeps four times this long after an error, which holds up the abort. The default is 15 s.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "10",
}


@contextlib.contextmanager
def muzzled_watchdog() -> Iterator[None]:
    """Only for groups that the monitor watches: nothing else ends their calls."""
    before = {name: os.environ.get(name) for name in _VARIABLES}
    os.environ.update(_VARIABLES)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
