"""The launch of a process that does not simply become a rank: in a job with spares, or in one that is running."""

import contextlib
import os
import secrets
from collections.abc import Callable
from dataclasses import replace

import psutil
from torch.distributed import DistError, Store

from fabric_pg._c10d.stores import tcp_client_of
from fabric_pg._control.plane import SLICE
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._elastic.invitation import Invitation, identity
from fabric_pg._elastic.membership import Member, Membership
from fabric_pg._elastic.standby_store import connect_to_store
from fabric_pg._network.interfaces import family_of, is_loopback
from fabric_pg._network.offers import Binding, make_offer
from fabric_pg._network.ports import Address, reserve
from fabric_pg._network.routes import Route, RouteProbe
from fabric_pg._process import clock
from fabric_pg._process.clock import Deadline
from fabric_pg._process.logs import log
from fabric_pg._process.processes import ProcessId
from fabric_pg._process.threads import Task
from fabric_pg._runtime.generation import OpeningStage
from fabric_pg._runtime.recovery import RECOVERY_TIMEOUT, take_seat
from fabric_pg._runtime.runtime import Runtime
from fabric_pg._runtime.world import Handover, WorldSpec, agent_has_store, connect_on_thread

_PAUSE = 0.1
# A job that is ending withdraws its invitation, and one that is recovering has yet to post it.
_GRACE_SECONDS = 3.0
_FIRST_LOOK_SECONDS = 0.5

# The processes that have launched before. A forked child starts anew.
_veterans: set[int] = set()


def may_be_restarted() -> bool:
    """True once in a process: only its first launch can be a return. torchrun starts all workers again, or none."""
    is_new = os.getpid() not in _veterans
    _veterans.add(os.getpid())
    return is_new and not agent_has_store()


def find_store_or_job(
    runtime: Runtime, rendezvous: Callable[[], Store], address: Address, rank: int, size: int
) -> Store | Invitation:
    """The store of a job that is about to begin, or the invitation of a running one that has lost this rank."""
    while True:
        found = _serve_unless_invited(rendezvous, address) if rank == 0 else connect_on_thread(rendezvous)
        if found is not None and not _has_invitation(found):
            return found
        # On an error, it was the store of a job that has just ended, or that has lost its rank 0.
        with contextlib.suppress(OSError, DistError):
            client = (found and tcp_client_of(found)) or connect_to_store(address)
            if (result := _await_vacancy(runtime, client, rank, size) or found) is not None:
                return result
        clock.sleep(_PAUSE)


def begin(runtime: Runtime, spec: WorldSpec, invitation: Invitation | None) -> None:
    """Open the job, or join it. It returns once this process has a rank."""
    if invitation is not None:
        _join(runtime, spec, invitation)
    elif runtime.settings.spares:
        _open_with_spares(runtime, spec)
    else:
        runtime.open(spec)


def _open_with_spares(runtime: Runtime, spec: WorldSpec) -> None:
    """Every launched process calls this. All meet and choose their addresses, and then the ranks meet alone."""
    runtime.settings.working_size(spec.size)
    runtime.open(spec, until=OpeningStage.NETWORK)
    founding = runtime.current
    membership, spec, network = founding.rendezvous.membership(), founding.spec, founding.network
    assert network is not None
    with reserve(membership.own.address):
        runtime.close()
        _take_seat(runtime, membership, spec, network.choice)


def _join(runtime: Runtime, spec: WorldSpec, invitation: Invitation) -> None:
    """Stand by for the running job, and return as one of its ranks."""
    binding, host = _choose_binding(runtime, invitation)
    charter = invitation.charter
    own_id = spec.rank + charter.launched * (1 + secrets.randbelow(1 << 32))
    log.warning("This process joins the running job in place of its lost rank %d, and stands by.", spec.rank)
    with reserve(Address(host, 0)) as holder:
        own = Member(ProcessId.of_this_process(), Address(host, holder.getsockname()[1]))
        membership = Membership(own_id, invitation.known | {own_id: own}, charter, invitation.seats)
        membership.adopt(invitation.generation, invitation.seats, ())
        _take_seat(runtime, membership, replace(spec, store=None), binding)


def _take_seat(runtime: Runtime, membership: Membership, spec: WorldSpec, network: Binding | Cause) -> None:
    handover = Handover.within(membership, network, lacks_default_group=spec.default_group != "none")
    take_seat(runtime, membership, replace(spec, size=len(membership.members), handover=handover))


def _serve_unless_invited(rendezvous: Callable[[], Store], address: Address) -> Store | None:
    """Rank 0 would serve a new store and wait for the others. A running job has the port, or writes to that store."""

    def is_invited() -> bool:
        # The port may belong to a program that never answers.
        look = Task("connect", lambda: Invitation.read(connect_to_store(address)))
        return look.poll(_GRACE_SECONDS) and look.error is None and look.result() is not None

    serving, next_look = Task("connect", rendezvous), Deadline(_FIRST_LOOK_SECONDS)
    while not serving.poll(SLICE):
        if not next_look.remaining:
            if is_invited():
                return None
            next_look = Deadline(2 * _FIRST_LOOK_SECONDS)
    is_taken = serving.error is not None and "address already in use" in str(serving.error).lower()
    return None if is_taken and Deadline(_GRACE_SECONDS).poll_until(is_invited) else serving.result()


def _has_invitation(store: Store) -> bool:
    """If the store is gone already, the launch that follows says whose fault that is."""
    with contextlib.suppress(DistError):
        return connect_on_thread(lambda: Invitation.read(tcp_client_of(store) or store)) is not None
    return False


def _await_vacancy(runtime: Runtime, store: Store, rank: int, size: int) -> Invitation | None:
    """None if no job is running on this store. The job may not know yet that it has lost this rank."""
    settings, grace = runtime.settings, Deadline(_GRACE_SECONDS)
    patience = Deadline((settings.heartbeat_timeout or 0) + RECOVERY_TIMEOUT)
    while (invitation := Invitation.read(store)) is not None:
        deadline, holder = grace, invitation.holder_of(rank)
        if difference := invitation.difference_from(rank, size, identity(settings.shared_part())):
            why = f"This process is of another job, going by {difference}. Give it a MASTER_PORT of its own."
        elif not invitation.is_open:
            why = "It takes no more processes, since it is past its first fit or launched function."
        elif holder is None:
            return invitation
        else:
            why = f"Its rank {rank} is still there, as pid {holder.process.pid} on {holder.process.host}."
            deadline = grace if _is_running_here(holder.process) else patience
            # After a kill, the grace begins only with the job's recovery.
            grace = grace if deadline is grace else Deadline(_GRACE_SECONDS)
        if not deadline.remaining:
            host, port = invitation.charter.main_address or ("", 0)
            raise RuntimeError(f"A job is already running at {host}:{port}. {why}")
        clock.sleep(_PAUSE)
    return None


def _is_running_here(process: ProcessId) -> bool:
    with contextlib.suppress(psutil.Error):
        if process.pid_namespace == ProcessId.of_this_process().pid_namespace and process.pid != os.getpid():
            return psutil.Process(process.pid).status() in (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING)
    return False


def _choose_binding(runtime: Runtime, invitation: Invitation) -> tuple[Binding, str]:
    """Gloo's, on the way to the job's members, and the address for this process's standby store."""
    hosts = [member.address.host for member in invitation.known.values()]
    target = next((host for host in hosts if not is_loopback(host)), hosts[0])
    source = RouteProbe.take(target).source or target
    offer = make_offer(runtime.settings.network, Route(source, f"the route to {target}"))
    if offer.problem:
        raise ValueError(offer.problem)
    binding = offer.binding(family_of(target) if family_of(target) in offer.endpoints else None)
    return binding, binding.endpoints[0].address or source
