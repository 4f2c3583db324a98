"""Connecting one rank of each host, to learn within seconds what Gloo would take its whole timeout to find."""

import contextlib
import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import psutil
from torch.distributed import Store

from fabric_pg import _compat
from fabric_pg._control.cause import name_ranks
from fabric_pg._control.job import Job
from fabric_pg._errors import PeerFailedError
from fabric_pg._network.agreement import Fault, Offers
from fabric_pg._threads import Deadline, Task

# Connecting takes milliseconds once all have met. A short group timeout must not cut it off on a busy host.
CONNECT_SECONDS = 60.0
# By then TCP has asked at least three times.
_UNANSWERED_SECONDS = 5.0
_LOOK_SECONDS = 0.25
_GLOO_PEER = re.compile(r"remote=\[([^\]]+)\]")

# The address that a rank could not reach, if it knows one, and what happened.
Complaint = tuple[str | None, str]


def delegates_of(offers: Offers, is_optional: bool) -> list[int]:
    """On one host, a trial is worth its time only for a certificate, or if the job can go on after a failure."""
    delegates = [ranks[0] for ranks in offers.places()]
    return [0, 1] if len(delegates) == 1 and (is_optional or offers.binding(0).transport == "tcp_tls") else delegates


class Trial:
    """Keep it until all ranks have said how theirs went: closing would cut off those that are still connecting."""

    def __init__(self, job: Job, offers: Offers, delegates: list[int], key: str, store: Callable[[], Store]) -> None:
        self._job = job
        self._key = key
        self._delegates = delegates
        self._peers = {address for rank in delegates for address in offers.addresses(rank)}
        binding = replace(offers.binding(job.rank), is_lazy=False)

        def connect() -> object:
            place = (delegates.index(job.rank), len(delegates))
            return _compat.new_gloo_backend(store(), *place, binding.open_devices(), CONNECT_SECONDS)

        self._connecting = Task("connect", connect) if job.rank in delegates else None

    def see_through(self) -> Complaint | None:
        if self._connecting is None:
            return None
        complaint = self._watch(self._connecting)
        if complaint is not None:
            self._job.ask(lambda board: board.count(f"{self._key}/complaints", add=1))
        return complaint

    def _watch(self, connecting: Task[object]) -> Complaint | None:
        deadline, since = Deadline(CONNECT_SECONDS), dict[str, float]()
        # With many hosts a listener's queue may overflow, which also loses requests.
        patience = _UNANSWERED_SECONDS + len(self._delegates) / 50
        while not connecting.poll(_LOOK_SECONDS):
            if self._job.ask(lambda board: board.count(f"{self._key}/complaints")):
                return None
            now = time.monotonic()
            since = {address: since.get(address, now) for address in _unanswered(self._peers)}
            if overdue := [address for address, start in since.items() if now - start > patience]:
                return overdue[0], f"no answer in {patience:.0f} s"
            if not deadline.remaining:
                return None, f"not connected after {CONNECT_SECONDS:g} s"
        return None if connecting.error is None else complaint_about(connecting.error)


def complaint_about(error: BaseException) -> Complaint:
    text = str(error)
    peer = _GLOO_PEER.search(text)
    return peer and peer[1], re.sub(r"^\[[^\]]*\] *", "", text).splitlines()[0]


def blame_for(complaints: Mapping[int, Complaint], offers: Offers, suspects: Sequence[int]) -> Fault:
    """Without `suspects`, both ends of a broken link are. Of those, blame any that are off their route to the store."""
    places = offers.places()
    by_address = {address: ranks for ranks in places for address in offers.addresses(ranks[0])}
    ends, lines = set(complaints), []
    for rank, (address, text) in sorted(complaints.items()):
        ends.update(targets := by_address.get(address or "", []))
        lines.append(f"rank {rank} cannot connect{f' to {name_ranks(targets)} at {address}' * bool(targets)}: {text}")
    blamed = [rank for ranks in places if not set(suspects or ends).isdisjoint(ranks) for rank in ranks]
    astray = [rank for rank in blamed if not offers.offers[rank].is_on_route] or blamed
    advice = (
        "Gloo listens on any free port, so no firewall may stand between these addresses. "
        "To test each pair, run `fabric-pg doctor` under the same launcher."
    )
    if offers.binding(0).transport == "tcp_tls":
        advice = f"Each rank's CA must have signed the certificates of all. {advice}"
    return Fault("\n".join(lines[:3]), astray, advice, PeerFailedError)


def _unanswered(addresses: Collection[str]) -> set[str]:
    with contextlib.suppress(psutil.Error):
        connections = psutil.Process().net_connections("tcp")
        return {it.raddr.ip for it in connections if it.status == psutil.CONN_SYN_SENT and it.raddr.ip in addresses}
    return set()
