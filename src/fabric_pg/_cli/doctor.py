"""`fabric-pg doctor`."""

import argparse
import contextlib
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch.distributed as dist
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment

from fabric_pg._cli import diagnosis, host, links, tables
from fabric_pg._cli.findings import Findings, Problem, Rank
from fabric_pg._control.plane import ControlPlane
from fabric_pg._diagnosis.messages import name_ranks
from fabric_pg._errors import CollectiveError, CollectiveTimeoutError, MismatchError
from fabric_pg._network.negotiation import Negotiation
from fabric_pg._network.offers import make_offer
from fabric_pg._network.options import NetworkOptions
from fabric_pg._network.routes import RouteProbe, find_route
from fabric_pg._patches.versions import judge_versions
from fabric_pg._process.environment import redirected
from fabric_pg._runtime.bootstrap import connect_to_job, find_rank
from fabric_pg._runtime.generation import OpeningStage
from fabric_pg._runtime.runtime import Runtime
from fabric_pg._runtime.settings import Settings
from fabric_pg._runtime.world import on_store

_SETTING_CURE = "Change that setting, or give this host what it asks for."
_STORE_CURE = (
    "Start every rank, and let every host reach the main address and port. If they start slowly, raise "
    "--timeout. For this host alone, pass --local."
)


class Place(NamedTuple):
    """This process's rank in the job, and the address of the job's store."""

    rank: int
    size: int
    address: str | None
    port: int | str | None


def run(options: argparse.Namespace) -> int:
    try:
        network = NetworkOptions.parse(options.transport, options.interface, options.hostname)
        place = _find_place(options.main_address, options.main_port, options.local)
    except ValueError as error:
        print(f"fabric-pg doctor: error: {error}", file=sys.stderr)
        return 2
    with _stdout_kept_clean() as write:
        findings = host.examine(place.address)
        can_run = _note_versions(findings)
        route_probe = RouteProbe.take(place.address)
        offer = make_offer(network, find_route(route_probe, ()))
        # The main host's choice depends on what the other hosts see.
        if (place.address is None or route_probe.main) and not (place.size > 1 and route_probe.is_on_main_host):
            host.note_choice(findings.host, offer)
        if offer.problem:
            findings.problems.append(Problem(offer.problem, _SETTING_CURE))

        def show() -> None:
            write(tables.as_json(findings) if options.json else tables.as_text(findings))

        if place.size == 1:
            host.judge_alone(findings, offer, route_probe)
            show()
        else:
            for problem in findings.problems:
                problem.ranks = [place.rank]
            _join_job(place, network, options.timeout, findings, show, can_go=can_run and route_probe.main is not None)
    return int(bool(findings.problems))


def _note_versions(findings: Findings) -> bool:
    """Returns whether a job can run on them."""
    if (verdict := judge_versions()) is None:
        return True
    if verdict.can_run:
        findings.notes.insert(0, f"{verdict.what} {verdict.cure}")
    else:
        findings.problems.insert(0, Problem(verdict.what, verdict.cure))
    return verdict.can_run


def _find_place(address: str | None, port: int | None, is_local: bool) -> Place:
    variables = os.environ
    address, own_port = address or variables.get("MASTER_ADDR"), port or variables.get("MASTER_PORT")
    rank, size = 0, 1
    if variables.get("WORLD_SIZE") and variables.get("RANK"):
        rank, size = find_rank(None, None, None)
    # A batch script has SLURM_NTASKS too, and is only one process.
    elif "SLURM_STEP_NUM_TASKS" in variables and "SLURM_PROCID" in variables:
        rank, size = int(variables["SLURM_PROCID"]), int(variables["SLURM_STEP_NUM_TASKS"])
        nodes = variables.get("SLURM_STEP_NODELIST") or variables.get("SLURM_NODELIST", "")
        address = address or SLURMEnvironment.resolve_root_node_address(nodes)
        # The port that Lightning would use in this job.
        own_port = own_port or 15000 + int(variables.get("SLURM_JOB_ID", "0")) % 10000
    if own_port is not None and not (str(own_port).isdecimal() and 0 < int(own_port) < 1 << 16):
        raise ValueError(f"The main port is {own_port!r}, and must be a number from 1 to 65535.")
    if is_local:
        return Place(0, 1, address, own_port)
    if size > 1 and not (address and own_port):
        raise ValueError(
            f"There are {size} ranks. Give --main-address and --main-port, or MASTER_ADDR and MASTER_PORT."
        )
    return Place(rank, size, address, own_port)


def _join_job(
    place: Place, network: NetworkOptions, seconds: float, findings: Findings, show: Callable[[], None], can_go: bool
) -> None:
    """Rank 0 shows the findings of all. If it cannot, others show their own."""
    if not can_go:
        return show()
    address = str(place.address).strip("[]")
    url = f"tcp://{f'[{address}]' if ':' in address else address}:{place.port}"
    try:
        store = connect_to_job(url, place.rank, place.size, seconds)
    except (CollectiveError, dist.DistError, OSError, ValueError) as error:
        findings.problems.append(Problem(str(error).splitlines()[0], _STORE_CURE, [0]))
        return show()
    spec = on_store(store, place.rank, place.size, "gloo", seconds)
    runtime = Runtime(replace(Settings.parse(warn_after=None, heartbeat_timeout=max(seconds, 10)), network=network))
    is_shown = False
    try:
        runtime.open(spec, until=OpeningStage.RENDEZVOUS)
        control, negotiation = runtime.current.control, runtime.current.rendezvous.negotiation
        assert negotiation is not None
        with control.failure.delivering():
            _examine_job(control, negotiation, findings)
            if is_shown := place.rank == 0:
                show()
            # A launcher ends all ranks once one has exited with a problem.
            negotiation.exchange(None)
    except CollectiveError as error:
        what, cure = str(error), _STORE_CURE
        if isinstance(error, CollectiveTimeoutError):
            what = f"Not there after {seconds:g} s: {name_ranks(error.ranks)}."
        elif isinstance(error, MismatchError):
            what, _, cure = what.rpartition("\n")
        findings.problems.append(Problem(what, cure, list(error.ranks)))
        if not is_shown and (place.rank == 0 or 0 in error.ranks or not error.ranks):
            show()
    finally:
        runtime.close()
    return None


def _examine_job(control: ControlPlane, negotiation: Negotiation, findings: Findings) -> None:
    offers = negotiation.exchange_offers()
    host.note_choice(findings.host, offers.offers[control.rank])
    own = [[problem.what, problem.cure] for problem in findings.problems]
    notes = negotiation.exchange([findings.host.versions, own])
    sufferers: dict[tuple[str, str], list[int]] = defaultdict(list)
    for rank, (_, problems) in sorted(notes.items()):
        for what, cure in problems:
            sufferers[what, cure].append(rank)
    findings.problems = [Problem(*problem, ranks) for problem, ranks in sufferers.items()]
    findings.problems += diagnosis.find_odd_versions({rank: note[0] for rank, note in notes.items()})
    findings.ranks = [Rank(rank, offers.hosts[rank], offers.describe(rank)) for rank in range(control.size)]
    if (fault := offers.find_fault()) is None:
        findings.links = links.measure(control, negotiation, offers)
        figures = diagnosis.best_figures(findings.links)
        for rank, (latency, rate) in figures.items():
            findings.ranks[rank].latency_us, findings.ranks[rank].megabytes_per_second = latency, rate
        findings.problems += diagnosis.find_unreachable(findings.links, offers.hosts)
        findings.problems += diagnosis.find_slow(figures, offers.hosts)
    elif not any((offer.problem, _SETTING_CURE) in sufferers for offer in offers.offers.values()):
        what = f"{fault.title[0].upper()}{fault.title[1:]}."
        findings.problems.append(Problem(what, fault.advice or _SETTING_CURE, fault.ranks))


@contextlib.contextmanager
def _stdout_kept_clean() -> Iterator[Callable[[str], object]]:
    """Some builds of Gloo print to it, which would spoil the JSON. Gives the one way to write there."""
    sys.stdout.flush()
    with redirected(1, 2) as saved, open(saved, "w", buffering=1, errors="replace", closefd=False) as real:
        yield real.write
