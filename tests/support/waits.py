"""The calls in which a Fabric program waits for other ranks."""

import torch


def backward(fabric):
    model = fabric.setup(torch.nn.Linear(1, 1))
    return lambda: fabric.backward(model(torch.ones(1, 1)).sum())


def forward(fabric):
    model = fabric.setup(torch.nn.BatchNorm1d(1))
    return lambda: model(torch.ones(2, 1))


def rank_zero_first(fabric):
    def call():
        with fabric.rank_zero_first():
            pass

    return call


WAITS = {
    "barrier": lambda fabric: fabric.barrier,
    "all_reduce": lambda fabric: lambda: fabric.all_reduce(torch.ones(10_000)),
    "broadcast": lambda fabric: lambda: fabric.broadcast([1], src=2),
    "setup": lambda fabric: lambda: fabric.setup(torch.nn.Linear(1, 1)),
    "forward": forward,
    "backward": backward,
    "rank_zero_first": rank_zero_first,
}
