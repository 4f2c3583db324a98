"""Gloo stands in for NCCL, where no GPU is at hand."""

import os

import torch
import torch.distributed as dist
from harness import fake

from fabric_pg import TorchCollective
from fabric_pg._c10d import door
from fabric_pg._c10d.backends import has_nccl, new_gloo_backend, new_gloo_device, new_nccl_backend
from fabric_pg._comm.cuda import CudaExecutor
from fabric_pg._foreign import traffic
from fabric_pg._runtime import process_groups
from fabric_pg._transports.nccl import NcclTransport, StreamTransfer


def stand_in(collective, check="auto", blocks=True):
    """Unless it `blocks`, a call returns once it is queued, as with NCCL."""
    comm = collective["world"]._comm()
    comm.cuda = CudaExecutor(comm.cpu, NcclTransport(comm.process_group.get), check)
    # Unequal to the plain CPU device, so every call takes the GPU's path.
    comm.device_for = lambda tensors: torch.device("cpu", 0)
    if not blocks:
        StreamTransfer.order_stream = lambda transfer: None
    return comm


def take_gloo_for_nccl():
    """From now on the door leaves torch's calls to their backend, and checks them beside it."""
    traffic.is_nccl = process_groups.is_nccl = lambda backend: True
    for handler in door.handlers():
        handler._routes.clear()


def pretend_to_have_nccl(**arguments):
    """Open an NCCL job from the launcher's variables. Like the real ones, its communicators connect to nobody yet."""

    def new_backend(*_):
        os.environ.pop("GLOO_DEVICE_TRANSPORT", None)
        return new_gloo_backend(dist.HashStore(), 0, 1, [new_gloo_device("127.0.0.1")], 60)

    fake(has_nccl, lambda: True)
    fake(new_nccl_backend, new_backend)
    store, rank, size = next(dist.rendezvous("env://"))
    return TorchCollective(**arguments).setup(store=store, rank=rank, world_size=size, backend="nccl")
