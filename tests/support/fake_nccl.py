"""Gloo stands in for NCCL, for the tests of how an NCCL job chooses its network."""

import os

import torch.distributed as dist
from harness import fake

from fabric_pg import TorchCollective
from fabric_pg._c10d.backends import has_nccl, new_gloo_backend, new_gloo_device
from fabric_pg._c10d.nccl import new_nccl_backend


def pretend_to_have_nccl(**arguments):
    """Open an NCCL job from the launcher's variables. Like the real ones, its communicators connect to nobody yet."""

    def new_backend(*_):
        os.environ.pop("GLOO_DEVICE_TRANSPORT", None)
        return new_gloo_backend(dist.HashStore(), 0, 1, [new_gloo_device("127.0.0.1")], 60)

    fake(has_nccl, lambda: True)
    fake(new_nccl_backend, new_backend)
    store, rank, size = next(dist.rendezvous("env://"))
    return TorchCollective(**arguments).setup(store=store, rank=rank, world_size=size, backend="nccl")
