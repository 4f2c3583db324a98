"""What one host can tell about itself."""

import os
import platform
import socket

import torch
import torch.distributed as dist

from fabric_pg._c10d.backends import has_nccl
from fabric_pg._cli.findings import Findings, Host, Problem
from fabric_pg._cli.versions import version_of
from fabric_pg._lightning.connectors import accept_in_plugins
from fabric_pg._network import interfaces, shared_memory, transports
from fabric_pg._network.interfaces import Pattern
from fabric_pg._network.offers import INTERFACE_VARIABLE, Offer
from fabric_pg._network.routes import RouteProbe
from fabric_pg._process.threads import Task
from fabric_pg._transports.shm import WHY_MISSING

_DNS_SECONDS = 3.0
_PREFIXES = ("GLOO_", "TORCH_GLOO_", "NCCL_", "TORCH_NCCL_", "TORCH_DISTRIBUTED_", "MASTER_")
_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "NODE_RANK", "CUDA_VISIBLE_DEVICES", "SLURM_PROCID", "SLURM_NTASKS")


def examine(main_address: str | None) -> Findings:
    packages = {name: version_of(name) for name in ("fabric-pg", "lightning")}
    host = Host(
        name=socket.gethostname(),
        versions={"python": platform.python_version(), "torch": str(torch.__version__), **packages},
        backends={"gloo": dist.is_gloo_available(), "nccl": has_nccl()},
        transports={name: transports.is_built(name) for name in transports.NAMES},
        interfaces=interfaces.find_all(),
        variables={
            name: os.environ[name] for name in sorted(os.environ) if name.startswith(_PREFIXES) or name in _NAMES
        },
        main_address=main_address,
    )
    return Findings(host, problems=_find_problems(host), notes=_take_notes(host))


def note_choice(host: Host, offer: Offer) -> None:
    if not offer.problem:
        host.choice = offer.describe()
        host.chosen_interfaces = [endpoint.interface for endpoint in offer.binding().endpoints]


def judge_alone(findings: Findings, offer: Offer, route_probe: RouteProbe) -> None:
    """What the choice would mean in a job, without other ranks to compare with."""
    main, variables = findings.host.main_address, os.environ
    if variables.get("SLURM_NTASKS", "1") != "1":
        findings.notes.append("No ranks were connected. For that, start this command with srun.")
    if main is None:
        findings.notes.append("To see the choice in a job on several hosts, give --main-address.")
    elif route_probe.is_on_main_host:
        findings.notes.append("This is the main host. In a job on several, it binds where the others find it.")
    elif route_probe.main is not None and not (offer.problem or offer.is_on_route):
        if any(endpoint.address and interfaces.is_loopback(endpoint.address) for endpoint in offer.binding().endpoints):
            what = f"Gloo would bind loopback ({offer.reason}), where the host of {main} cannot reach it."
            findings.problems.append(Problem(what, "Leave that setting out, or name an interface that others reach."))
        else:
            findings.notes.append(f"The chosen interface is not the one that routes to {main}.")


def _is_dns_slow(main_address: str) -> bool:
    """torch also asks for the name behind each connection to the store."""

    def look_up() -> None:
        for address in interfaces.resolve(main_address)[:1]:
            # torch prefers IPv6 sockets, and a line of /etc/hosts for an IPv4 address does not match their form of it.
            is_mapped = ":" not in address and socket.has_dualstack_ipv6()
            socket.getnameinfo((f"::ffff:{address}" if is_mapped else address, 0), 0)

    return not Task("probe", look_up).poll(_DNS_SECONDS)


def _find_problems(host: Host) -> list[Problem]:
    problems = []
    try:
        accept_in_plugins()
    except RuntimeError as error:
        problems.append(Problem(str(error), "Install versions of fabric-pg and Lightning that go together."))
    if torch.cuda.device_count() and not dist.is_nccl_available():
        problems.append(
            Problem("This host has GPUs, but torch has no NCCL.", "Install a CUDA build of torch for Linux.")
        )
    if host.main_address and _is_dns_slow(host.main_address):
        what = f"DNS takes over {_DNS_SECONDS:g} s for {host.main_address}, and torch asks it for every connection."
        cure = "Mend /etc/resolv.conf, or list the job's hosts in /etc/hosts, IPv4 addresses also as ::ffff:ADDRESS."
        problems.append(Problem(what, cure))
    if host.main_address and RouteProbe.take(host.main_address).main is None:
        if addresses := interfaces.resolve(host.main_address):
            what = f"There is no route to the main address {host.main_address} ({', '.join(addresses)})."
        else:
            what = f"The main address {host.main_address} does not resolve."
        problems.append(Problem(what, "Set MASTER_ADDR to an address of rank 0's host that every host can reach."))
    nccl = Pattern.parse(text := os.environ.get("NCCL_SOCKET_IFNAME", ""))
    if nccl.names and not any(interface.is_usable and nccl.matches(interface.name) for interface in host.interfaces):
        what = f"NCCL_SOCKET_IFNAME={text} matches no interface that is up, so NCCL cannot start."
        problems.append(Problem(what, f"Unset it, or name one of: {', '.join(map(str, host.interfaces))}."))
    return problems


def _take_notes(host: Host) -> list[str]:
    notes = []
    if reason := WHY_MISSING or shared_memory.try_folder():
        notes.append(f"Ranks on this host will use Gloo, which is far slower than shared memory, because {reason}.")
    gloo = Pattern.parse(os.environ.get(INTERFACE_VARIABLE, ""))
    if gloo.names and (gloo.is_exact or not gloo.is_list_of(host.interfaces)):
        notes.append(f"{INTERFACE_VARIABLE} is a pattern. Programs without fabric_pg take only whole names.")
    own = interfaces.resolve(host.name)
    if not gloo.names and (not own or interfaces.is_loopback(own[0])):
        found = f"resolves to {own[0]}" if own else "does not resolve"
        notes.append(f"This host's name {found}. Without fabric_pg, Gloo would bind loopback and fail across hosts.")
    elif not gloo.names and host.main_address and RouteProbe.take(host.main_address).source not in (None, *own):
        notes.append(f"Without fabric_pg, Gloo would bind {own[0]}. If that is the faster network, name its interface.")
    if os.environ.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL":
        notes.append("TORCH_DISTRIBUTED_DEBUG=DETAIL is slow, and hides torch's own calls from an abort.")
    if host.transports["tcp_tls"]:
        notes.append("Some builds that have tcp_tls do not encrypt. Test this one with `--transport tcp_tls`.")
    return notes
