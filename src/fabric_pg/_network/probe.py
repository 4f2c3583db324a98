"""Connecting one rank of each host, to learn within seconds what Gloo would take its whole timeout to find."""

import contextlib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import psutil
from torch.distributed import Store

from fabric_pg._c10d.backends import new_gloo_backend
from fabric_pg._control.plane import ControlPlane
from fabric_pg._diagnosis.messages import name_ranks
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._network.agreement import Fault, Offers
from fabric_pg._process import clock
from fabric_pg._process.clock import Deadline
from fabric_pg._process.threads import Task

# Connecting takes milliseconds once all have met. A short group timeout must not cut it off on a busy host.
CONNECT_SECONDS = 60.0
# By then TCP has asked at least three times.
_UNANSWERED_SECONDS = 5.0
_LOOK_SECONDS = 0.25
_LARGEST_SET = 16
_GLOO_PEER = re.compile(r"remote=\[([^\]]+)\]")

# The address that a rank could not reach, if it knows one, and what happened.
ProbeFailure = tuple[str | None, str]


def representatives_of(offers: Offers, is_optional: bool) -> list[int]:
    """On one host, a probe is worth its time only for a certificate, or if the job can continue after a failure."""
    representatives = [ranks[0] for ranks in offers.places()]
    return (
        [0, 1]
        if len(representatives) == 1 and (is_optional or offers.binding(0).transport == "tcp_tls")
        else representatives
    )


class ConnectionProbe:
    """A Gloo backend made only as a test. Keep it until all ranks have reported, or closing it cuts them off."""

    def __init__(
        self, control: ControlPlane, offers: Offers, representatives: list[int], key: str, store: Callable[[str], Store]
    ) -> None:
        self._control = control
        self._key = key
        # In a large job the sets are small, and each is spread over the whole job.
        sets = -(-len(representatives) // _LARGEST_SET)
        own_set = representatives.index(control.rank) % sets if control.rank in representatives else 0
        representatives = representatives[own_set::sets]
        self._peers = {address for rank in representatives for address in offers.addresses(rank)}
        binding = replace(offers.binding(control.rank), is_lazy=False)

        def connect() -> object:
            place = (representatives.index(control.rank), len(representatives))
            return new_gloo_backend(store(f"probe/{own_set}"), *place, binding.open_devices(), CONNECT_SECONDS)

        self._connecting = Task("connect", connect) if control.rank in representatives else None

    def wait(self) -> ProbeFailure | None:
        if self._connecting is None:
            return None
        failure = self._watch(self._connecting)
        if failure is not None:
            self._control.request(lambda store: store.count(f"{self._key}/failures", add=1))
        return failure

    def _watch(self, connecting: Task[object]) -> ProbeFailure | None:
        deadline, since = Deadline(CONNECT_SECONDS), dict[str, float]()
        while not connecting.poll(_LOOK_SECONDS):
            if self._control.request(lambda store: store.count(f"{self._key}/failures")):
                return None
            now = clock.now()
            since = {address: since.get(address, now) for address in _unanswered(self._peers)}
            if overdue := [address for address, start in since.items() if now - start > _UNANSWERED_SECONDS]:
                return overdue[0], f"no answer in {_UNANSWERED_SECONDS:.0f} s"
            if not deadline.remaining:
                return None, f"not connected after {CONNECT_SECONDS:g} s"
        return None if connecting.error is None else describe_failure(connecting.error)


def describe_failure(error: BaseException) -> ProbeFailure:
    text = str(error)
    peer = _GLOO_PEER.search(text)
    return peer and peer[1], re.sub(r"^\[[^\]]*\] *", "", text).splitlines()[0]


def blame_for_failures(failures: Mapping[int, ProbeFailure], offers: Offers, suspects: Sequence[int]) -> Fault:
    """Without `suspects`, both ends of a broken link are. Of those, blame any that are off their route to the store."""
    places = offers.places()
    by_address = {address: ranks for ranks in places for address in offers.addresses(ranks[0])}
    ends, lines = set(failures), []
    for rank, (address, text) in sorted(failures.items()):
        ends.update(targets := by_address.get(address or "", []))
        target = f" to {name_ranks(targets)} at {address}" if targets else ""
        lines.append(f"rank {rank} cannot connect{target}: {text}")
    blamed = [rank for ranks in places if not set(suspects or ends).isdisjoint(ranks) for rank in ranks]
    off_route = [rank for rank in blamed if not offers.offers[rank].is_on_route] or blamed
    advice = (
        "Gloo listens on any free port, so no firewall may stand between these addresses. "
        "To test each pair, run `fabric-pg doctor` under the same launcher."
    )
    if offers.binding(0).transport == "tcp_tls":
        advice = f"Each rank's CA must have signed the certificates of all. {advice}"
    return Fault("\n".join(lines[:3]), off_route, advice, Reason.NETWORK_FAILED)


def _unanswered(addresses: Collection[str]) -> set[str]:
    with contextlib.suppress(psutil.Error):
        connections = psutil.Process().net_connections("tcp")
        return {
            link.raddr.ip for link in connections if link.status == psutil.CONN_SYN_SENT and link.raddr.ip in addresses
        }
    return set()
