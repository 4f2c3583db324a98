"""Ranks on GPUs: real ones, or those of tests/simulator.

The ranks are forked, and CUDA does not survive a fork. So a test touches a GPU only inside its ranks.
"""

import ctypes
import os

import lightning as L
import pytest
import torch
from harness import DEADLINE, endings_of_processes
from lightning.fabric.accelerators import ACCELERATOR_REGISTRY
from lightning.pytorch.accelerators import AcceleratorRegistry
from models import QUIET

from fabric_pg import TorchCollective
from fabric_pg.testing import _ranks

_process = ctypes.CDLL(None)
IS_SIMULATED = hasattr(_process, "simulator_host_waits")
# For tests that use `host_waits` or `fail_nccl`. On real GPUs they are deselected.
needs_simulator = pytest.mark.simulator

LINKS = {
    "network": {"SIMULATED_LINK": "network", "NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"},
    "nvlink": {"SIMULATED_LINK": "nvlink", "NCCL_P2P_DISABLE": "0", "NCCL_SHM_DISABLE": "0"},
}


def device_of(rank):
    """The GPU of this process, which is `rank`. Ranks share the cards if there are too few."""
    host, index = divmod(rank, torch.cuda.device_count())
    if host:
        # NCCL refuses two ranks on one card unless they claim to be on different hosts.
        os.environ["NCCL_HOSTID"] = f"host-{host}"
    return torch.device("cuda", index)


def set_link(link):
    """Over a "network" NCCL reports a dead peer, and over "nvlink" it does not.

    Call it in the test, or in every rank before NCCL connects. Ranks that share a real card always use the network.
    """
    os.environ.update(LINKS[link])


def contexts():
    """The indices of the GPUs on which this process has a context. Asking makes none."""
    driver = ctypes.CDLL("libcuda.so.1")

    def has_context(index):
        flags, is_active = ctypes.c_uint(), ctypes.c_int()
        # It fails and writes nothing in a process that has not initialised CUDA.
        driver.cuDevicePrimaryCtxGetState(index, ctypes.byref(flags), ctypes.byref(is_active))
        return bool(is_active.value)

    return set(filter(has_context, range(torch.cuda.device_count())))


def host_waits():
    """How many calls of this process have synchronised with a GPU so far, on any thread. Polling does not count."""
    assert IS_SIMULATED, "mark this test with `needs_simulator`"
    return _process.simulator_host_waits()


def fail_nccl():
    """The communicators that this rank has now report ncclSystemError, and move no more data. Later ones work."""
    assert IS_SIMULATED, "mark this test with `needs_simulator`"
    _process.simulator_fail_nccl()


def endings_on_gpus(fn, size, deadline=DEADLINE, **collective_arguments):
    """How each rank of `on_gpus` ends, for tests in which ranks raise or die."""

    def main(rank):
        # First, since nccl2 makes its communicator on the current GPU as the group is made.
        torch.cuda.set_device(device_of(rank))
        with TorchCollective(**{"backend": "nccl", **collective_arguments}).setup() as collective:
            return fn(collective)

    return endings_of_processes(main, size, deadline)


def on_gpus(fn, size, deadline=DEADLINE, **collective_arguments):
    """Call `fn(collective)` on the ranks of an NCCL job, where "cuda" is each rank's own GPU. Returns the results."""
    return _ranks.unwrap(endings_on_gpus(fn, size, deadline, **collective_arguments))


def _let_ranks_share_cards(registry):
    """In place of Lightning's "cuda", since FSDP takes no accelerator of another name. It lasts for the process."""

    class SharingCards(type(registry.get("cuda"))):
        @staticmethod
        def parse_devices(devices):
            return devices

        @staticmethod
        def get_parallel_devices(devices):
            return [torch.device("cuda", rank % torch.cuda.device_count()) for rank in range(devices)]

        def setup_device(self, device):
            super().setup_device(device_of(int(os.environ["LOCAL_RANK"])))

    registry.register("cuda", SharingCards, override=True)


def placement(kind, size, strategy="auto"):
    """The arguments that put a `kind`, which is `L.Fabric` or `L.Trainer`, on the GPUs of `size` ranks.

    Inside `in_processes` every strategy works. In an `isolated` test, the default strategy forks the ranks itself.
    """
    if strategy == "auto":
        strategy = "ddp" if "LOCAL_RANK" in os.environ else "ddp_fork"
    if size > torch.cuda.device_count():
        _let_ranks_share_cards(ACCELERATOR_REGISTRY if kind is L.Fabric else AcceleratorRegistry)
    return {"accelerator": "cuda", "devices": size, "strategy": strategy}


def gpu_fabric(size=2, strategy="auto", precision=None, **collective_arguments):
    plugins = [TorchCollective(**collective_arguments)]
    return L.Fabric(**placement(L.Fabric, size, strategy), precision=precision, plugins=plugins)


def gpu_trainer(size=2, strategy="auto", *, plugin=None, **arguments):
    plugins = [plugin or TorchCollective()]
    return L.Trainer(**placement(L.Trainer, size, strategy), plugins=plugins, **{**QUIET, "max_epochs": 1, **arguments})
