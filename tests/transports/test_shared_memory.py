"""What is special to shared memory. The conformance and fault suites run on it too."""

import functools
import json
import os
import random
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from harness import ROOT, die, endings_of, in_processes, on_ranks
from running import fresh_python, python

from fabric_pg import GlooCollective, PeerFailedError, TorchCollective
from fabric_pg._transports.shm import native

MPI = Path(sys.prefix, "mpi")
WITHOUT_THE_MODULE = "import sys; sys.modules['fabric_pg._transports.shm._native'] = None; "


def segments():
    return [path for path in Path("/proc/self/fd").iterdir() if "/dev/shm/fabric_pg" in os.path.realpath(path)]


def test_auto_takes_it_unless_the_variable_is_set(either_transport):
    def work(collective):
        return {group.transport for group in collective.groups.values()}

    assert on_ranks(work, 3, groups={"pair": [0, 1], "one": [2]}) == [{either_transport}] * 3


def test_one_member_that_does_without_takes_its_groups_along():
    def work(rank):
        collective = GlooCollective(transport="tcp" if rank == 2 else "auto", groups={"pair": [0, 1]})
        with collective.setup(backend="gloo"):
            return collective.transport, rank == 2 or collective["pair"].transport, collective.sum(1)

    assert in_processes(work, 3) == [("tcp", "shm", 3), ("tcp", "shm", 3), ("tcp", True, 3)]


def test_across_hosts_only_the_groups_of_one_host_take_it(cluster):
    def work(rank):
        with TorchCollective().setup(backend="gloo") as collective:
            return (
                collective.transport,
                collective["node"].transport,
                collective["node"].sum(rank),
                os.listdir("/dev/shm"),
            )

    endings = cluster.endings(work, "aabb")
    assert [ending.value for ending in endings] == [("tcp", "shm", total, []) for total in (1, 1, 5, 5)]


def test_across_hosts_it_cannot_be_insisted_on(cluster):
    for ending in cluster.endings(lambda _: GlooCollective(transport="shm").setup(backend="gloo"), "ab"):
        assert "group 'world' cannot share memory: its members do not see the same /dev/shm" in str(ending.error)


def test_a_full_folder_means_gloo(cluster):
    def work(rank):
        # In the rank's own mount namespace. There is room for the messages and the first two groups.
        subprocess.run(["mount", "--bind", cluster.folder / "small", "/dev/shm"], check=True)
        with TorchCollective(groups={"third": [0, 1]}).setup(backend="gloo") as collective:
            totals = [group.all_reduce(torch.ones(500_000)).sum().item() for group in collective.groups.values()]
            return [group.transport for group in collective.groups.values()], totals, os.listdir("/dev/shm")

    (small := cluster.folder / "small").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={7 * native.REGION_BYTES}", "tmpfs", small], check=True)
    try:
        assert [it.value for it in cluster.endings(work, "aa")] == [(["shm", "shm", "tcp"], [1e6] * 3, [])] * 2
    finally:
        subprocess.run(["umount", small], check=True)


def test_segments_are_private_small_reserved_and_nameless():
    def work(collective):
        collective.all_reduce(torch.ones(5_000_000))
        facts = [path.stat() for path in segments()]
        return [(it.st_mode & 0o777, it.st_nlink, it.st_size <= min(it.st_blocks * 512, 3 << 20)) for it in facts]

    assert on_ranks(work, 3) == [[(0o600, 0, True)] * 3] * 3


def test_a_killed_member_is_noticed_without_the_monitor():
    def work(collective):
        collective._runtime.current.control.processes.local_pids = {}
        collective.barrier()
        if collective.rank:
            die()
        collective.barrier()

    error = endings_of(work, 2, heartbeat_timeout=None)[0].error
    assert (type(error), error.ranks) == (PeerFailedError, (1,))


def bits(tensor):
    """All NaNs count as one."""
    return tensor.masked_fill(tensor.isnan(), torch.nan).view(torch.uint8)


@pytest.mark.parametrize("world_size", [2, 3, 5])
def test_every_rank_has_the_bits_of_a_fold_in_member_order(world_size):
    def work(collective):
        # One rank flushes denormals, and must not round differently for that.
        for count in (7, 5000, 8192, 65_537, 200_003):
            draw = torch.Generator().manual_seed(count)
            pieces = torch.randn(world_size, count, generator=draw) * torch.logspace(-42, 5, count)
            expected, own = functools.reduce(torch.add, pieces), pieces[collective.rank].clone()
            torch.set_flush_denormal(collective.rank == 1)
            collective.all_reduce(own)
            torch.set_flush_denormal(False)
            assert torch.equal(bits(own), bits(expected)), count

    on_ranks(work, world_size, transport="shm")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("world_size", [2, 3])
def test_every_half_is_reduced_in_float32_and_rounded_once(dtype, world_size):
    every = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype)
    draw = torch.Generator().manual_seed(0)
    pieces = [
        torch.cat([every.roll(rank), every[torch.randperm(1 << 16, generator=draw)]]) for rank in range(world_size)
    ]
    wide = [piece.float() for piece in pieces]
    total = functools.reduce(torch.add, wide)
    expected = {"sum": total, "mean": total / world_size, "prod": functools.reduce(torch.mul, wide)}

    def work(collective):
        for op, result in expected.items():
            assert torch.equal(
                bits(collective.all_reduce(pieces[collective.rank].clone(), op)), bits(result.to(dtype))
            ), op

    on_ranks(work, world_size, transport="shm")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_extremes_are_those_of_gloo(dtype):
    odd = torch.tensor([torch.nan, -torch.inf, -1, -0.0, 0.0, 1, torch.inf], dtype=dtype)

    def work(collective):
        own = torch.cartesian_prod(odd, odd, odd)[:, collective.rank]
        return [bits(collective.all_reduce(own.contiguous(), op)).tolist() for op in ("min", "max")]

    assert on_ranks(work, 3, transport="shm") == on_ranks(work, 3, transport="tcp")


@pytest.mark.parametrize("kind", ["all_reduce", "reduce_scatter", "all_to_all"])
def test_nonsense_in_a_peers_header_stays_within_the_buffers(kind):
    """The sanitizers see more of this than the margins do."""
    draw, outcomes, length = random.Random(0), set(), 300_000
    pieces = {"all_reduce": [0, 0, 0, 0], "reduce_scatter": [0, 1, 2, 2], "all_to_all": [0, 1, 2, 3]}[kind]
    for _ in range(200):
        with tempfile.TemporaryFile() as file:
            file.truncate(2 * native.REGION_BYTES)
            with open(f"/proc/self/fd/{file.fileno()}", "r+b") as again:
                links = [native.Link(it.fileno(), rank, 2) for rank, it in enumerate((file, again))]
            memory = [[torch.ones(length + 128, dtype=torch.uint8) for _ in range(4)] for _ in links]
            for link, buffers in zip(links, memory, strict=True):
                script = link.prepare(1, 0, kind, "max", "uint8", [(index, length) for index in pieces])
                link.start(script, 1, [buffer.data_ptr() + 64 for buffer in buffers])
            links[1].poll(0)
            # The step, the rounds or the packing, in the slot that member 1 has just published.
            slot = os.pread(file.fileno(), native.REGION_BYTES, native.REGION_BYTES).index(struct.pack("=I", 1), 4)
            value = draw.choice([0, 1, 2, 3, 4, draw.getrandbits(32)])
            os.pwrite(file.fileno(), struct.pack("=I", value), native.REGION_BYTES + slot + draw.choice([0, 4, 8]))
            outcomes.add([(links[0].poll(0), links[1].poll(0))[0] for _ in range(12)][-1])
            assert all(buffer[:64].all() and buffer[-64:].all() for buffer in memory[0])
    assert outcomes >= {native.DONE, native.CORRUPT}


def test_without_a_compiler_the_build_goes_on(tmp_path):
    code, output = fresh_python("setup.py", "build_ext", "-b", tmp_path, "-t", tmp_path, cwd=ROOT, CC="false")
    assert (code, list(tmp_path.rglob("*.so"))) == (0, []), output


def test_without_the_module_all_goes_over_gloo(tmp_path):
    program = (
        "import fabric_pg.testing, fabric_pg._cli; "
        "print(fabric_pg.testing.run(lambda it: (it.transport, it.sum(1)), 2)); "
        "fabric_pg._cli.main(['doctor']); fabric_pg.GlooCollective(transport='shm')"
    )
    _, output = python("-c", WITHOUT_THE_MODULE + program, cwd=tmp_path)
    assert "[('tcp', 2), ('tcp', 2)]" in output
    assert "far slower than shared memory, because fabric-pg was installed without its C module" in output
    assert "ValueError: `transport` asks for 'shm', but fabric-pg was installed without its C module" in output


@pytest.mark.sample("no-mpi")
@pytest.mark.parametrize("rival", ["mpi", "no-mpi"])
def test_bench(rival, tmp_path):
    if not (packages := next(MPI.glob("lib/*/site-packages"), None)):
        pytest.skip("needs the Open MPI that `make test` installs")
    variables = {
        "PYTHONPATH": os.pathsep.join([*sys.path, str(packages)]),
        "PATH": f"{MPI}/bin:{os.environ['PATH']}",
        "MPI4PY_LIBMPI": f"{MPI}/lib",
    }
    arguments = ["--sizes", "4", "64K", "--rounds=1", "--json", *["--no-mpi"] * (rival != "mpi")]
    code, output = python("-m", "fabric_pg", "bench", *arguments, cwd=tmp_path, **variables)
    assert code == 0, output
    found = json.JSONDecoder().raw_decode(output[output.index("{\n") :])[0]
    assert (found["transport"], len(found["rows"])) == ("shm", 24)
    for row in found["rows"]:
        rivals = {"gloo", "mpi"} if rival == "mpi" and row["op"] != "new_shape" else {"gloo"}
        assert row["microseconds"].keys() - {"local_add"} == {"fabric_pg", *rivals}
        assert min(row["microseconds"].values()) > 0
