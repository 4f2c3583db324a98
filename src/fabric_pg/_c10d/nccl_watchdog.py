"""Keeping torch's NCCL watchdog from ending the survivors of a failure."""

import contextlib
import os

import torch

from fabric_pg._process.environment import environment_set

# torch has no other way to set these. It reads them whenever it constructs an NCCL backend.
_VARIABLES = {
    # The watchdog then only notes a timeout or an error, and our watchdog acts on it. torchrun sets 1.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    # It sleeps four times this long after an error, which holds up the abort. The default is 15 s.
    f"TORCH_{'FR' if torch.__version__ >= '2.16.0a0' else 'NCCL'}_WAIT_TIMEOUT_DUMP_MILSEC": "10",
    # It would end the process on a device-side assert, before the peers have been told.
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # It overrules the first. Our own errors say which rank is behind.
    "TORCH_NCCL_DESYNC_DEBUG": "0",
}


def would_torch_end_process() -> bool:
    """On a timeout or an error, by the program's own setting. Call it outside `nccl_watchdog_disabled`."""
    return os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") != "0"


def nccl_watchdog_disabled(is_needed: bool = True) -> contextlib.AbstractContextManager[None]:
    """Only for groups that our watchdog watches: nothing else ends their calls."""
    return environment_set(_VARIABLES if is_needed else {})
