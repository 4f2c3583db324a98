"""`sendrecv`, over shared memory, TCP and NCCL."""

import functools
import time

import lightning as L
import pytest
import torch
from gpus import endings_on_gpus, gpu_fabric, on_gpus
from harness import die, endings_of, error_of, in_processes, on_ranks, stay_away

from fabric_pg import CollectiveTimeoutError, MismatchError, PeerFailedError, TorchCollective

# More than any buffer holds, so a send ends only once its receive runs.
LARGE = 1 << 21


@pytest.fixture(params=["shm", "tcp", pytest.param("nccl", marks=pytest.mark.nccl)])
def place(request, monkeypatch):
    """The device, the way to get the ranks' results, and the way to get their endings."""
    if request.param == "nccl":
        return "cuda", on_gpus, endings_on_gpus
    if request.param == "tcp":
        monkeypatch.setenv("GLOO_DEVICE_TRANSPORT", "TCP")
    return "cpu", on_ranks, endings_of


def shift(group, device, by=1, length=LARGE, **arguments):
    """Returns the distinct values that have come from the member `by` places before."""
    own, out = torch.full([length], float(group.rank), device=device), torch.empty(length, device=device)
    dst, src = ((group.rank + step) % group.world_size for step in (by, -by))
    result = group.sendrecv(own, out=out, group_dst=dst, group_src=src, **arguments)
    assert (result.wait() if arguments.get("async_op") else result) is out
    return sorted({out.min().item(), out.max().item()})


@pytest.mark.parametrize(("size", "check"), [(2, True), (3, False), (4, "auto")])
def test_a_ring_turns_by_any_distance(size, check, place):
    device, run, _ = place
    ways = [{}, {"async_op": True}, {"timeout": 60}]

    def work(collective):
        return [shift(collective, device, by, **way) for by in range(size) for way in ways]

    expected = [[[(rank - by) % size] for by in range(size) for _ in ways] for rank in range(size)]
    assert run(work, size, check=check) == expected


def test_it_pairs_with_send_and_recv_and_needs_no_other_member(place):
    device, run, _ = place

    def work(collective):
        group, x = collective["all"], torch.full([LARGE], float(collective.rank), device=device)
        if collective.rank == 3:
            group.send(x, 1)
        elif collective.rank == 1:
            group.sendrecv(x, 2, x, 3)
        elif collective.rank == 2:
            group.recv(x, 1)
        last = x[-1].item()
        collective.barrier()
        return last

    assert run(work, 4, groups={"all": [3, 1, 0, 2]}) == [0, 3, 1, 3]


def test_any_strides_and_different_shapes_each_way(place):
    device, run, _ = place

    def work(collective):
        tensors = [torch.arange(6.0, device=device).view(2, 3).t(), torch.arange(4, device=device)[::2]]
        tensor, peer = tensors[collective.rank], 1 - collective.rank
        out = torch.zeros(*tensors[peer].shape, 2, dtype=tensors[peer].dtype, device=device)[..., 0]
        return collective.sendrecv(tensor, peer, out, peer).tolist()

    assert run(work, 2) == [[0, 2], [[0, 3], [1, 4], [2, 5]]]


def test_a_ring_that_turns_both_ways_ends_in_the_jobs_error(place):
    device, _, endings = place

    def work(collective):
        x, following = torch.ones(LARGE, device=device), (collective.rank + 1) % 3
        collective.sendrecv(x, following, x, following, timeout=4)

    assert {type(ending.error) for ending in endings(work, 3)} <= {MismatchError, CollectiveTimeoutError}


def test_a_mismatch_is_named(place):
    device, _, endings = place

    def work(collective):
        x, peer = torch.ones(2 + collective.rank, device=device), 1 - collective.rank
        collective.sendrecv(x, peer, x.clone(), peer, timeout=30)

    for ending in endings(work, 2):
        assert (type(ending.error), "float32[3]" in str(ending.error)) == (MismatchError, True), ending.trace


@pytest.mark.parametrize(("fault", "kind"), [("die", PeerFailedError), ("stay away", CollectiveTimeoutError)])
def test_a_missing_partner_is_named(fault, kind, place):
    device, _, endings = place

    def work(collective):
        shift(collective, device, length=1, timeout=30)
        collective.barrier()
        if collective.rank:
            time.sleep(0.3)
            die() if fault == "die" else stay_away(collective)
        x = torch.ones(1, device=device)
        error, _ = error_of(lambda: collective.sendrecv(x, 1, x, 1, async_op=True).wait(timeout=2))
        return type(error), error.ranks

    assert endings(work, 2)[0].value == (kind, (1,))


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"dst": 1, "src": 1}, TypeError, "`out` must be a tensor"),
        ({"dst": 1, "out": torch.ones(1)}, TypeError, "and `src` or `group_src`"),
        ({"dst": 2, "out": torch.ones(1), "src": 1}, ValueError, "`dst` is 2"),
        ({"dst": 0, "out": torch.ones(1), "src": 1}, ValueError, "the other must be too"),
        ({"dst": 0, "out": torch.ones(2), "src": 0}, ValueError, "`out`"),
        ({"dst": 1, "out": torch.ones(1), "src": 1, "timeout": -1}, ValueError, "`timeout`"),
    ],
)
def test_bad_input_sends_nothing(arguments, kind, words):
    def work(collective):
        if collective.rank == 0:
            with pytest.raises(kind, match=words):
                collective.sendrecv(torch.full([1], 9.0), **arguments)
        return shift(collective, "cpu", length=1)

    assert on_ranks(work, 2, threads=True) == [[1], [0]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.nccl)])
def test_a_chain_and_a_ring_in_a_fabric_program(device):
    def train(fabric):
        fabric.all_reduce(torch.ones(1, device=fabric.device))
        collective, x = fabric.collective, torch.full([LARGE], 7.0 * fabric.global_rank, device=fabric.device)
        calls = [lambda: collective.recv(x, 1), lambda: collective.sendrecv(x, 0, x, 2), lambda: collective.send(x, 1)]
        calls[fabric.global_rank]()
        return x[0].item(), shift(collective, fabric.device)

    on_cpu = functools.partial(L.Fabric, accelerator="cpu", plugins=[TorchCollective()])
    make = (lambda: gpu_fabric(3)) if device == "cuda" else (lambda: on_cpu(devices=3))
    assert in_processes(lambda _: make().launch(train), 3) == [(7, [2]), (14, [0]), (14, [1])]
