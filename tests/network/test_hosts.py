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
from fake_nccl import pretend_to_have_nccl
from harness import FOREVER, ROOT, error_of, fake, has, in_processes, logged, needs_lazy
from hosts import PORT, address_of

from fabric_pg import GlooCollective, MismatchError, PeerFailedError, TorchCollective
from fabric_pg._c10d.backends import backend_name, backends_of, has_nccl
from fabric_pg._c10d.nccl import new_nccl_backend
from fabric_pg.testing._ranks import unwrap

# Far below the minute after which a connection is given up.
SECONDS = 30
# As Kubernetes does for a service's address.
SERVICE = """table ip service {
    chain to_main { type nat hook output priority -100; ip daddr 10.96.0.5 dnat to 10.7.0.1; }
    chain from_here { type nat hook postrouting priority 100; ip saddr 10.96.0.5 masquerade; }
}
"""


def launch(layout, **arguments):
    nodes = len(set(layout))
    plugins = [GlooCollective(**arguments)]
    fabric = L.Fabric(accelerator="cpu", strategy="ddp", devices=len(layout) // nodes, num_nodes=nodes, plugins=plugins)
    fabric.launch()
    return fabric


def listening(but=PORT):
    sockets = psutil.Process().net_connections()
    return {it.laddr.ip for it in sockets if it.status == psutil.CONN_LISTEN and it.laddr.port != but}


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


@pytest.mark.slow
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


@pytest.mark.sample("a-4")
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


@pytest.mark.sample("eth")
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


@pytest.mark.slow
@pytest.mark.parametrize("host", ["a", "b"])
def test_an_interface_that_leads_nowhere(cluster, host):
    for error in failures(cluster, "aabb", {host: {"interface": "aux0"}}):
        assert (type(error), error.ranks) == (PeerFailedError, (0, 1) if host == "a" else (2, 3))
        assert re.search(r"cannot connect to .* no answer(.*\n)+.*tcp on aux0 10\.6", str(error))


@pytest.mark.sample("abc-b-reject-ranks2")
@pytest.mark.parametrize(
    ("layout", "host", "verdict", "ranks"),
    [
        ("ab", "b", "drop", (0, 1)),
        ("abc", "a", "reject", (0,)),
        ("abc", "b", "reject", (1,)),
        ("abc", "c", "drop", (2,)),
    ],
)
def test_a_firewall_that_lets_only_the_store_through(cluster, layout, host, verdict, ranks):
    cluster.leave_only_the_store(host, verdict)
    for error in failures(cluster, layout, {}):
        assert (type(error), error.ranks) == (PeerFailedError, ranks)
        # An older Gloo does not always say whom it could not reach.
        target = r" to rank . at 10\.7\.0\." if has("torch>=2.8") else ""
        assert re.search(rf"rank . cannot connect{target}.(.*\n)+.*firewall", str(error))


@pytest.mark.parametrize("obstacle", ["a closed network", "an address that every host holds"])
def test_the_hosts_names_stand_in_for_a_route_that_fails(cluster, obstacle):
    for number, host in enumerate("ab", 1):
        cluster.ip(host, f"address add 10.9.0.{number}/24 dev eth0", "address add 10.96.0.5/32 dev docker0")
        (cluster.folder / f"hosts-{host}").write_text("127.0.0.1 localhost\n10.9.0.1 a\n10.9.0.2 b\n")
    if is_closed := obstacle == "a closed network":
        cluster.leave_only_the_store("b", "reject", "10.7.0.0/24")
    else:
        cluster.on("b", "nft", "-f", "-", script=SERVICE)
    found = cluster.endings(lambda _: use_all_groups(launch("ab")), "ab", "10.7.0.1" if is_closed else "10.96.0.5")
    assert [own in addresses for own, addresses in zip(("10.9.0.1", "10.9.0.2"), unwrap(found), strict=True)] == [
        True
    ] * 2


@pytest.mark.sample("a-backward")
@pytest.mark.parametrize("traffic", ["ours", "backward", pytest.param("lazy", marks=needs_lazy)])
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


@pytest.mark.sample("variables0")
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
    assert re.match(r"Gloo goes by tcp on eth0 10\.7\.0\.1", warning)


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
            assert collective["dp"]._comm().cuda is not None
            return collective.transport, collective.status().failure, [text[:33] for text in logged(caplog)]

    found = unwrap(cluster.endings(work, "ab"))
    assert found == [("none", None, ["The job continues with NCCL alone"]), ("none", None, [])]


def test_an_nccl_job_that_asks_for_the_check_needs_gloo(cluster):
    cluster.leave_only_the_store("b", "reject")
    endings = cluster.endings(lambda _: pretend_to_have_nccl(check=True), "ab")
    assert [type(ending.error) for ending in endings] == [PeerFailedError] * 2


def test_torchs_groups_do_not_fall_back_from_tls_to_plain_text():
    def work(rank):
        dist.init_process_group("gloo")
        os.environ["GLOO_DEVICE_TRANSPORT"] = "TCP_TLS"
        # The default group stands in for NCCL's.
        fake(has_nccl, lambda: True)
        fake(backend_name, lambda group: "nccl")
        fake(new_nccl_backend, lambda *_: backends_of(dist.group.WORLD)[0])
        fabric = L.Fabric(accelerator="cpu", devices=2, plugins=[TorchCollective()])
        fabric.launch()
        with fabric.collective, pytest.raises(RuntimeError, match="asked for TLS, and cannot be trusted"):
            dist.new_group(backend="gloo")
        return fabric.collective.transport

    assert in_processes(work, 2) == ["none"] * 2
