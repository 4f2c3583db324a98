"""Transports, interfaces and lazy connections, on one host."""

import os
import pickle
import resource
import signal
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from harness import (
    endings_of,
    endings_of_processes,
    error_of,
    fake,
    in_processes,
    isolated,
    needs_lazy,
    on_ranks,
    soon,
)
from models import new_fabric
from running import python
from test_hosts import launch, listening

from fabric_pg import AbortedError, GlooCollective, MismatchError, PeerFailedError, TorchCollective
from fabric_pg._c10d import backends
from fabric_pg._network import interfaces, transports
from fabric_pg._network.interfaces import Interface
from fabric_pg._network.offers import make_offer
from fabric_pg._network.options import NetworkOptions
from fabric_pg._network.routes import Route, RouteProbe, find_route

HOST = [
    Interface("lo", ("127.0.0.1", "::1")),
    Interface("docker0", ("172.17.0.1",)),
    Interface("eth1", ("10.1.0.1",), is_up=False),
    Interface("eth10", ("10.10.0.1",)),
    Interface("eth2", ("10.2.0.1", "10.2.0.2", "fd02::1")),
    Interface("ib0", ("fd03::1",)),
    Interface("spare", ()),
]


def alone(kind=GlooCollective, **arguments):
    return kind(**arguments).setup(store=dist.HashStore(), rank=0, world_size=1, backend="gloo")


def pretend(built, answer):
    """A torch with this transport. Returns the list in which it notes how each device was asked for."""
    asked = []

    def new_device(address="", interface="", lazy=False):
        asked.append((os.environ.get("GLOO_DEVICE_TRANSPORT"), address, interface, lazy))
        if interface == "no such interface":
            raise RuntimeError(answer)

    transports._claimed.clear()
    transports.is_built = lambda name: name in ("tcp", built)
    fake(backends.new_gloo_device, new_device)
    return asked


@pytest.mark.parametrize(
    ("interface", "expected"),
    [
        (None, "eth2 10.2.0.2"),
        ("eth", "eth2 10.2.0.2"),
        ("^docker,lo", "eth2 10.2.0.2"),
        ("^eth", "ib0 fd03::1"),
        ("^=eth2,docker0,eth", "eth10 10.10.0.1"),
        (" ib , mlx ", "ib0 fd03::1"),
        ("eth10,eth2,", "eth10 10.10.0.1, eth2 10.2.0.2"),
        ("=eth10,eth7", "eth10 10.10.0.1"),
        ("eth2,ib0", "eth2 fd02::1, ib0 fd03::1"),
        ("eth1", "matches no interface that is up"),
        ("=eth", "eth1 (down), eth10 (10.10.0.1)"),
        ("spare", "spare (no address)"),
        ("eth10,ib0", "no address family in common"),
    ],
)
@isolated
def test_which_interfaces_a_setting_stands_for(interface, expected):
    del os.environ["GLOO_SOCKET_IFNAME"]
    pretend("tcp", "Unable to find address")
    interfaces.find_all = lambda: HOST
    offer = make_offer(NetworkOptions.parse(interface=interface), Route("10.2.0.2", "the route"))
    assert expected in offer.problem or f" on {expected} (" in offer.describe()


def test_without_a_main_address_no_bridge_is_chosen(monkeypatch):
    monkeypatch.setattr(interfaces, "find_all", lambda: HOST)
    monkeypatch.setattr(interfaces, "resolve", lambda name: ["127.0.1.1"])
    here, there = RouteProbe("here", None, None), RouteProbe("there", None, None)
    assert [find_route(here, job).address for job in ([here], [here, there])] == ["127.0.0.1", "10.10.0.1"]


@pytest.mark.parametrize(
    ("variable", "arguments", "address"),
    [
        ("", {}, "127.0.0.1"),
        ("nothing", {"hostname": "127.0.0.5"}, "127.0.0.5"),
        ("nothing", {"interface": "lo"}, "127.0.0.1"),
    ],
)
def test_the_choice_governs_torchs_groups_until_teardown(variable, arguments, address):
    def work(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = variable
        constructor = dist.ProcessGroupGloo.__init__
        fabric = launch("aa", **arguments)
        dist.barrier(dist.new_group())
        found = listening(but=int(os.environ["MASTER_PORT"]))
        fabric.collective.teardown()
        return found, dist.ProcessGroupGloo.__init__ == constructor, os.environ["GLOO_SOCKET_IFNAME"]

    assert in_processes(work, 2) == [({address}, True, variable)] * 2


def test_an_interface_that_no_rank_has():
    for ending in endings_of_processes(lambda _: launch("aa", interface="nothing0"), 2):
        assert type(ending.error) is ValueError
        assert "This host has: lo (127.0.0.1" in str(ending.error)


def test_too_few_descriptors():
    def work(rank):
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100 if rank else 1000))
        return str(error_of(lambda: launch("aa"))[0]), resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    (message, raised_limit), _ = in_processes(work, 2)
    assert ("rank 1 cannot set up Gloo" in message, "`ulimit -n` is 100" in message, raised_limit) == (True, True, 144)


def test_a_hostname_of_another_host():
    with pytest.raises(ValueError, match=r"leads to 203\.0\.113\.7, which this host does not have"):
        alone(hostname="203.0.113.7")


@isolated
def test_one_device_starts_whatever_gloos_variables_say():
    os.environ.update(GLOO_SOCKET_IFNAME="nothing0", GLOO_DEVICE_TRANSPORT="PIGEON")
    collective = new_fabric(1).collective
    assert (collective.all_reduce(torch.ones(1)).item(), collective.group.size()) == (1, 1)


@pytest.mark.parametrize("name", [name for name in transports.KINDS if not transports.is_built(name)])
def test_a_transport_that_torch_lacks_is_refused_and_spoils_nothing(name, tmp_path):
    with pytest.raises(ValueError, match=f"asks for '{name}', but torch .* without that transport. It has 'tcp'"):
        GlooCollective(transport=name.upper())
    if name == "uv":
        program = """
import os, pytest, torch.distributed as dist, fabric_pg
with pytest.raises(ValueError, match="GLOO_DEVICE_TRANSPORT asks for 'uv'"):
    fabric_pg.TorchCollective().setup(rank=0, world_size=1, backend="gloo")
with fabric_pg.GlooCollective(transport="tcp").setup(rank=0, world_size=1) as collective:
    dist.barrier()
    print("on", collective.transport, os.environ["GLOO_DEVICE_TRANSPORT"])
"""
        code, output = python("-c", program, cwd=tmp_path, GLOO_DEVICE_TRANSPORT="UV")
        assert (code, "on tcp UV" in output) == (0, True), output


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"GLOO_DEVICE_TRANSPORT": "pigeon"}, "names no transport. This torch has 'tcp'"),
        ({"TORCH_GLOO_LAZY_INIT": "perhaps"}, "neither on nor off"),
    ],
)
@isolated
def test_a_variable_that_means_nothing(variables, message):
    os.environ.update(variables)
    with pytest.raises(ValueError, match=message):
        alone()


@needs_lazy
@isolated
def test_a_second_transport_in_one_process_is_refused():
    dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")
    transports._claimed.clear()
    transports.is_built = lambda name: name in ("tcp", "uv")
    with pytest.raises(ValueError, match=r"already uses Gloo over 'tcp'.*This torch has 'tcp', 'uv'"):
        alone(transport="uv")


@isolated
def test_uv_up_to_the_call_into_torch():
    asked = pretend("uv", "UV transport does not support lazy init")
    os.environ.update(GLOO_DEVICE_TRANSPORT="TCP", TORCH_GLOO_LAZY_INIT="1")
    with pytest.raises(ValueError, match="TORCH_GLOO_LAZY_INIT is on, but 'uv' cannot"):
        alone(transport="uv")
    with alone(transport="UV", lazy_init=False) as collective:
        assert (collective.transport, asked[0][0], asked[-1][1:]) == ("uv", "UV", ("127.0.0.1", "", False))


@pytest.mark.parametrize(
    ("variables", "interface", "device"),
    [({}, None, "mlx5_0"), ({"TORCH_GLOO_IBV_NAME": "mlx5_1"}, None, "mlx5_1"), ({}, "^mlx5_0", "mlx5_1")],
)
@isolated
def test_ibverbs_up_to_the_call_into_torch(variables, interface, device):
    asked = pretend("ibverbs", "transport does not support lazy init")
    interfaces.infiniband_devices = lambda: ["mlx5_0", "mlx5_1"]
    os.environ.update(variables, GLOO_DEVICE_TRANSPORT="ibverbs", GLOO_SOCKET_IFNAME="")
    with pytest.raises(ValueError, match="This host has: mlx5_0, mlx5_1"):
        alone(interface="eth0")
    with alone(interface=interface) as collective:
        assert (collective.transport, asked[0][0], asked[-1][1:]) == ("ibverbs", "IBVERBS", ("", device, False))


def test_the_arguments_survive_a_pickle():
    original = GlooCollective(interface=["eth0", "eth1"], lazy_init=True)
    assert pickle.loads(pickle.dumps(original))._runtime.settings.network == NetworkOptions(
        "auto", "eth0,eth1", None, True
    )


@needs_lazy
@pytest.mark.parametrize(
    ("variable", "argument", "is_lazy"), [("1", None, True), ("0", True, True), ("1", False, False)]
)
def test_lazy_ranks_connect_on_first_use(variable, argument, is_lazy):
    def count():
        return sum(it.status == psutil.CONN_ESTABLISHED for it in psutil.Process().net_connections())

    def work(rank):
        os.environ["TORCH_GLOO_LAZY_INIT"] = variable
        fabric = launch("aaaa", lazy_init=argument)
        fabric.collective.barrier()
        before = count()
        fabric.collective.barrier()
        gloo = torch.distributed.group.WORLD._get_backend(torch.device("cpu"))
        gloo.alltoall_base(taken := torch.zeros(4), torch.ones(4), [], []).wait()
        grew = count() > before
        fabric.collective.teardown()
        return taken.sum().item(), grew

    assert in_processes(work, 4)[1:] == [(4, is_lazy)] * 3


@needs_lazy
def test_ranks_must_agree_on_being_lazy():
    endings = endings_of_processes(lambda rank: launch("aaa", lazy_init=rank == 1), 3)
    assert [(type(ending.error), ending.error.ranks) for ending in endings] == [(MismatchError, (1,))] * 3


@needs_lazy
def test_lazy_messages_start_at_once_and_keep_their_order():
    def work(collective):
        if collective.rank == 0:
            return None
        peer, tensors = 3 - collective.rank, [torch.tensor(index * (collective.rank == 1)) for index in range(20)]
        move = collective.send if collective.rank == 1 else collective.recv
        works = [move(tensor, peer, async_op=True) for tensor in tensors]
        return [(work.wait(), tensor.item())[1] for work, tensor in zip(works, tensors, strict=True)]

    assert on_ranks(work, 3, lazy_init=True)[1:] == [list(range(20))] * 2


@needs_lazy
@pytest.mark.parametrize("wait", ["recv", "send", "torch"])
def test_an_abort_frees_ranks_that_wait_for_a_lazy_connection(wait):
    def work(collective):
        rank = collective.rank
        if rank == 0:
            time.sleep(0.5)
            return collective.abort()
        # Neither 1 and 2 nor 2 and 3 ever answer each other.
        call = {
            "recv": lambda: collective.recv(torch.ones(1), rank % 3 + 1),
            "send": lambda: collective.send(torch.ones(1), rank % 3 + 1),
            "torch": lambda: dist.recv(torch.ones(1), 0),
        }[wait]
        error, seconds = error_of(call)
        return isinstance(error, RuntimeError if wait == "torch" else AbortedError), seconds < 8

    assert [ending.value for ending in endings_of(work, 4, lazy_init=True)[1:]] == [(True, True)] * 3


@needs_lazy
@pytest.mark.parametrize("victim", [0, 1, 2])
def test_a_rank_that_dies_before_its_first_lazy_connection(victim):
    def work(rank):
        fabric = launch("aaa", lazy_init=True)
        if rank == victim:
            soon(lambda: os.kill(os.getpid(), signal.SIGKILL)).join()
        error, _ = error_of(fabric.barrier)
        return type(error), error.ranks

    found = [ending.value for rank, ending in enumerate(endings_of_processes(work, 3)) if rank != victim]
    assert found == [(PeerFailedError, (victim,))] * 2


def test_a_torch_collective_takes_no_network_arguments():
    with pytest.raises(TypeError, match="interface"):
        TorchCollective(interface="lo")
