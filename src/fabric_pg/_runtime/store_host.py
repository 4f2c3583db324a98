"""Keeps the rank that serves the job's store alive while other ranks need it."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from torch.distributed import ProcessGroup, Store

from fabric_pg._c10d.abort import close_sockets
from fabric_pg._c10d.backends import backends_of, is_gloo
from fabric_pg._c10d.tables import registered_groups
from fabric_pg._control.departure import DELIVERY_SECONDS
from fabric_pg._control.heartbeat import HeartbeatChecker
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.roll_call import roll_call_seconds
from fabric_pg._control.store import ControlStore
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._errors import PeerFailedError
from fabric_pg._network.gloo_network import GlooNetwork
from fabric_pg._process.clock import Deadline, PauseDetector
from fabric_pg._process.exit import ExitHook, set_exit_code
from fabric_pg._process.logs import log
from fabric_pg._runtime.settings import Settings

_COURTESY_SECONDS = 2.0


@dataclass
class StoreHost:
    """Waits for the other ranks after this one has closed. Holding `store` keeps its server up."""

    store: Store
    control: ControlPlane
    settings: Settings
    # Process groups that we have released, and that the program may still hold.
    former_groups: Iterable[ProcessGroup]
    network: GlooNetwork | None

    def stay(self, client: ControlStore, deadline: Deadline, is_exiting: bool) -> None:
        """Wait for the peers here and now."""
        peers = _Peers(client, self.control, self.settings.heartbeat_timeout, deadline)
        if not Deadline(min(DELIVERY_SECONDS, deadline.remaining)).poll_until(peers.are_gone):
            # They may be waiting for this very rank, in torch's own calls. Its exit would have freed them.
            for group in {*self.former_groups, *(registered_groups() if is_exiting else ())}:
                if not (self.network and self.network.is_lazy_group(group)):
                    for backend in filter(is_gloo, backends_of(group)):
                        close_sockets(backend)
            deadline.poll_until(peers.are_gone)
        if not self.control.has_failed and peers.failure is not None:
            self.control.failure.note_late(peers.failure)
            log.error("The job failed after rank %d had finished: %s", self.control.rank, peers.failure.message)
            # With Lightning's own launcher, the exit code of rank 0 is the job's.
            if is_exiting:
                set_exit_code(1)

    def stay_until_exit(self, client: ControlStore) -> None:
        """For a store that outlives the collective, where a long wait at teardown would be a barrier."""
        courtesy = Deadline(_COURTESY_SECONDS)
        peers = _Peers(client, self.control, self.settings.heartbeat_timeout, courtesy)
        if not courtesy.poll_until(peers.are_gone) or peers.failure is not None:
            ExitHook(functools.partial(self._stay_at_exit, client.prefix))

    def _stay_at_exit(self, prefix: str, error: BaseException | None) -> None:
        deadline = Deadline(math.inf if error is None else self.settings.teardown_timeout)
        self.stay(ControlStore(self.store, prefix, self.control.rank), deadline, is_exiting=True)


class _Peers:
    """The ranks that may still use the store."""

    def __init__(
        self, client: ControlStore, control: ControlPlane, heartbeat_timeout: float | None, deadline: Deadline
    ) -> None:
        self.failure: Cause | None = None
        self._client = client
        self._control = control
        self._heartbeat_timeout = heartbeat_timeout
        self._deadline = deadline
        self._after_failure: Deadline | None = None
        self._timer = PauseDetector()
        self._checker = HeartbeatChecker((rank for rank in range(control.size) if rank != control.rank), self._timer)

    def are_gone(self) -> bool:
        control, checker = self._control, self._checker
        self._timer.tick()
        checker.update(self._client.beats(checker.ranks))
        checker.forget(control.processes.exited(checker.ranks))
        self.failure = control.poll_failure(self._client)
        if silence := checker.find_silence(self._heartbeat_timeout):
            self.failure = self.failure or control.publish(self._client, silence)
            checker.forget(silence.ranks)
        if self.failure is None:
            return not checker.ranks
        # From now on they need the store only to read the cause.
        seconds = min(roll_call_seconds(control), self._deadline.remaining / 2)
        self._after_failure = self._after_failure or Deadline(seconds)
        if self.failure.reason.error_class is PeerFailedError:
            # A frozen culprit would never say that it knows.
            checker.forget(set(self.failure.ranks).intersection(checker.silent_for(2 * control.tick)))
        return not checker.ranks or not self._after_failure.remaining
