"""Jobs on several hosts."""

import json
import multiprocessing
import os
import re

import lightning as L
import psutil
import pytest
import torch
import torch.distributed as dist
from harness import FOREVER, ROOT, error_of, logged
from hosts import PORT, address_of
from test_gpu_path import pretend_to_have_nccl

from fabric_pg import GlooCollective, MismatchError, PeerFailedError, TorchCollective
from fabric_pg.testing._ranks import unwrap

# Far below the minute after which a connection is given up.
SECONDS = 30


def launch(layout, **arguments):
    nodes = len(set(layout))
    plugins = [GlooCollective(**arguments)]
    fabric = L.Fabric(accelerator="cpu", strategy="ddp", devices=len(layout) // nodes, num_nodes=nodes, plugins=plugins)
    fabric.launch()
    return fabric


def listening():
    sockets = psutil.Process().net_connections()
    return {it.laddr.ip for it in sockets if it.status == psutil.CONN_LISTEN and it.laddr.port != PORT}


def use_all_groups(fabric):
    """Ours, Lightning's, and one that torch makes later. Returns where they listen."""
    dist.all_reduce(later := torch.ones(1), group=dist.new_group(backend="gloo"))
    totals = [later, fabric.all_reduce(1.0, reduce_op="sum"), fabric.collective.all_reduce(torch.ones(1))]
    assert [total.item() for total in totals] == [fabric.world_size] * 3
    addresses = listening()
    fabric.collective.teardown()
    return addresses


def failures(cluster, layout, arguments, **options):
    """What `launch` raises on each rank, given the arguments of each host."""

    def work(rank):
        error, seconds = error_of(lambda: launch(layout, **arguments.get(layout[rank], {})))
        assert seconds < SECONDS
        return error

    return unwrap(cluster.endings(work, layout, **options))


@pytest.mark.parametrize("launcher", ["torchrun", "num_nodes"])
def test_training_equals_one_process(cluster, launcher):
    def command(node):
        program = ROOT / "tests/programs/across_hosts.py"
        if launcher == "num_nodes":
            return [program], {"MASTER_ADDR": "a", "NODE_RANK": str(node)}
        place = ["--nnodes=2", "--nproc-per-node=2", f"--node-rank={node}", "--master-addr=a", f"--master-port={PORT}"]
        return ["-m", "torch.distributed.run", *place, program], {}

    results = cluster.programs({"a": command(0), "b": command(1)})
    for (code, output), host, ranks in zip(results, "ab", ([0, 1], [2, 3]), strict=True):
        assert code == 0, output
        node = [ranks, sum(ranks), [f"rank-{rank}" for rank in ranks]]
        expected = {"host": host, "node": node, "error": pytest.approx(0, abs=1e-6)}
        assert [json.loads(line) for line in re.findall("^seen (.*)", output, re.M)] == [expected] * 2


@pytest.mark.parametrize(("main", "family"), [("a", 4), (address_of("a"), 4), (address_of("a", 6), 6)])
def test_hosts_whose_names_lead_to_loopback_connect_by_the_route(cluster, main, family):
    found = unwrap(cluster.endings(lambda _: use_all_groups(launch("aabb")), "aabb", main))
    assert found == [{address_of(host, family)} for host in "aabb"]


def test_a_collective_that_stands_alone_connects_by_the_route(cluster):
    def work(rank):
        with TorchCollective() as collective:
            dist.all_reduce(total := torch.ones(1))
            return total.item(), collective["node"].ranks, listening()

    assert unwrap(cluster.endings(work, "aba")) == [
        (3, ranks, {address_of(host)}) for host, ranks in zip("aba", [(0, 2), (1,), (0, 2)], strict=True)
    ]


@pytest.mark.parametrize("interface", ["^docker,lo", "eth", "=eth0", "ib,eth", "^=lo", ["eth0", "eth0"]])
def test_patterns_are_understood_as_nccl_does(cluster, interface):
    def work(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "overruled"
        return use_all_groups(launch("ab", interface=interface))

    assert unwrap(cluster.endings(work, "ab")) == [{address_of(host)} for host in "ab"]


def test_the_variable_can_name_several_interfaces(cluster):
    for host in "ab":
        cluster.ip(host, f"address add {address_of(host).replace('.7.', '.9.')}/24 dev eth0 label eth0:1")

    def work(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0,eth0:1"
        return use_all_groups(launch("ab"))

    assert unwrap(cluster.endings(work, "ab")) == [{"10.7.0.1", "10.9.0.1"}, {"10.7.0.2", "10.9.0.2"}]


def test_an_interface_that_one_host_lacks(cluster):
    first, second = failures(cluster, "ab", {"b": {"interface": "ib0"}})
    assert (type(first), first.ranks, type(second)) == (PeerFailedError, (1,), ValueError)
    assert re.search(r"rank 0 +host a +tcp on eth0 10\.7\.0\.1", str(first))
    for error in (first, second):
        assert re.search(r"interface='ib0' matches no interface.*eth0 \(10\.7\.0\.2, fd07::2\)", str(error))


@pytest.mark.parametrize(
    ("arguments", "ranks", "words"),
    [
        ({"b": {"interface": "lo"}}, (1,), r"on loopback\n.*eth0 10\.7\.0\.1.*\n.*lo 127\.0\.0\.1"),
        ({"a": {"hostname": "a"}, "b": {"hostname": "b"}}, (0, 1), r"on loopback\n.*127\.0\.1\.1"),
        ({"a": {"interface": "docker0"}, "b": {"interface": "docker0"}}, (0, 1), r"same address.*\n.*172\.17\.0\.1"),
        ({"a": {"hostname": "10.7.0.1"}, "b": {"hostname": "fd07::2"}}, (0, 1), r"IPv6.*\n.*10\.7\.0\.1.*\n.*fd07::2"),
        ({"b": {"interface": "eth0,aux0"}}, (0, 1), "different numbers of interfaces"),
    ],
)
def test_choices_that_cannot_work_together(cluster, arguments, ranks, words):
    for error in failures(cluster, "ab", arguments):
        assert (type(error), error.ranks) == (MismatchError, ranks)
        assert re.search(words, str(error))


def test_a_rank_that_needs_ipv6_takes_the_others_along(cluster):
    def work(rank):
        return use_all_groups(launch("ab", hostname="fd07::2" if rank else None))

    assert unwrap(cluster.endings(work, "ab")) == [{"fd07::1"}, {"fd07::2"}]


@pytest.mark.parametrize("host", ["a", "b"])
def test_an_interface_that_leads_nowhere(cluster, host):
    for error in failures(cluster, "aabb", {host: {"interface": "aux0"}}):
        assert (type(error), error.ranks) == (PeerFailedError, (0, 1) if host == "a" else (2, 3))
        assert re.search(r"cannot connect to .* no answer(.*\n)+.*tcp on aux0 10\.6", str(error))


@pytest.mark.parametrize("verdict", ["drop", "reject"])
def test_a_firewall_that_lets_only_the_store_through(cluster, verdict):
    cluster.leave_only_the_store("b", verdict)
    for error in failures(cluster, "ab", {}):
        assert type(error) is PeerFailedError
        assert re.search(r"rank 1 cannot connect to rank 0 at 10\.7\.0\.1(.*\n)+.*firewall", str(error))


@pytest.mark.parametrize("traffic", ["ours", "backward", "lazy"])
@pytest.mark.parametrize("main", ["a", address_of("a", 6)])
def test_a_cut_link_ends_the_job_on_both_sides(cluster, main, traffic):
    def work(rank):
        fabric = launch("aabb", heartbeat_timeout=3, lazy_init=traffic == "lazy")
        model = fabric.setup(torch.nn.Linear(300, 300))

        def run():
            for step in range(1_000_000):
                if (rank, step) == (0, 5):
                    cluster.filter("b", "drop")
                if traffic == "backward":
                    fabric.backward(model(torch.ones(300)).sum())
                else:
                    fabric.collective.all_reduce(torch.ones(100_000))

        error, seconds = error_of(run)
        # These hosts can see each other's processes, which real ones cannot.
        all_have_raised.wait(FOREVER)
        assert seconds < SECONDS
        return type(error), {"aabb"[culprit] for culprit in error.ranks}

    all_have_raised = multiprocessing.get_context("fork").Barrier(4)
    assert unwrap(cluster.endings(work, "aabb", main)) == [(PeerFailedError, {other}) for other in "bbaa"]


@pytest.mark.parametrize(
    "variables",
    [{"GLOO_SOCKET_IFNAME": name} for name in ("ib0", "lo", "aux0")] + [{"GLOO_DEVICE_TRANSPORT": "IBVERBS"}],
)
def test_an_nccl_job_gets_over_gloos_variables(cluster, variables, caplog):
    def work(rank):
        os.environ.update(variables)
        with pretend_to_have_nccl() as collective:
            return collective.all_reduce(torch.ones(1)).item(), logged(caplog)

    (total, (warning,)), second = unwrap(cluster.endings(work, "ab"))
    assert (total, second) == (2, (2, []))
    assert re.match(r"CPU tensors go by tcp on eth0 10\.7\.0\.1", warning)


def test_an_nccl_job_tries_nccls_interface(cluster):
    cluster.leave_only_the_store("b", "reject", "10.7.0.0/24")
    for host in "ab":
        cluster.ip(host, f"address add {address_of(host).replace('.7.', '.9.')}/24 dev eth0 label eth0:1")

    def work(rank):
        os.environ["NCCL_SOCKET_IFNAME"] = "eth0:"
        with pretend_to_have_nccl() as collective:
            return collective.all_reduce(torch.ones(1)).item(), f"10.9.0.{rank + 1}" in listening()

    assert unwrap(cluster.endings(work, "ab")) == [(2, True)] * 2


@pytest.mark.parametrize("obstacle", ["firewall", "tls"])
def test_an_nccl_job_starts_even_without_gloo(cluster, obstacle, caplog):
    if obstacle == "firewall":
        cluster.leave_only_the_store("b", "reject")

    def work(rank):
        if obstacle == "tls":
            os.environ["GLOO_DEVICE_TRANSPORT"] = "TCP_TLS"
        with pretend_to_have_nccl(mesh={"dp": -1}) as collective:
            with pytest.raises(RuntimeError, match="needs Gloo, and the job was started with NCCL alone, because rank"):
                collective["dp"].all_reduce(torch.ones(1))
            assert collective["dp"]._channel().gpu is not None
            return collective.transport, collective.status().failure, [text[:33] for text in logged(caplog)]

    found = unwrap(cluster.endings(work, "ab"))
    assert found == [("none", None, ["The job goes on with NCCL alone: "]), ("none", None, [])]
