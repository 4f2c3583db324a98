"""The last duty of the rank that hosts the job's store: to stay while others need it."""

import functools
import logging
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch.distributed import ProcessGroup, Store

from fabric_pg import _compat
from fabric_pg._control import blame
from fabric_pg._control.board import FAILED, LEFT, Board
from fabric_pg._control.cause import Cause
from fabric_pg._control.departure import DELIVERY_SECONDS
from fabric_pg._control.job import Job
from fabric_pg._control.process_exit import ExitHook, set_the_exit_code
from fabric_pg._control.waiting import roll_call_seconds
from fabric_pg._errors import PeerFailedError
from fabric_pg._settings import Settings
from fabric_pg._threads import Deadline
from fabric_pg._transports.c10d import close_sockets

log = logging.getLogger("fabric_pg")

_COURTESY_SECONDS = 2.0


@dataclass
class StoreHost:
    """Holding `store` keeps its server up, even if the user destroys the default group."""

    store: Store
    job: Job
    settings: Settings
    # Groups that we have let go of, and that the user may still hold.
    former_groups: Iterable[ProcessGroup]
    # Closing such a group's sockets in the usual way could kill a peer.
    is_lazy: Callable[[ProcessGroup], bool]

    def stay(self, board: Board, deadline: Deadline, exiting: bool) -> None:
        """Wait for the peers here and now."""
        peers = _Peers(board, self.job, self.settings.heartbeat_timeout, deadline)
        if not Deadline(min(DELIVERY_SECONDS, deadline.remaining)).poll_until(peers.are_gone):
            # They may be waiting for this very rank, in torch's own calls. Its exit would have freed them.
            for group in {*self.former_groups, *(_compat.registered_groups() if exiting else ())}:
                for backend in filter(_compat.is_gloo, () if self.is_lazy(group) else _compat.backends_of(group)):
                    close_sockets(backend)
            deadline.poll_until(peers.are_gone)
        self._tell_of_later_failure(peers, exiting)

    def stay_until_exit(self, board: Board) -> None:
        """For a store that outlives the collective, where a long wait at teardown would be a barrier."""
        courtesy = Deadline(_COURTESY_SECONDS)
        peers = _Peers(board, self.job, self.settings.heartbeat_timeout, courtesy)
        if not courtesy.poll_until(peers.are_gone) or peers.failure is not None:
            ExitHook(functools.partial(self._stay_at_exit, board.prefix))

    def _stay_at_exit(self, prefix: str, error: BaseException | None) -> None:
        deadline = Deadline(math.inf if error is None else self.settings.teardown_timeout)
        self.stay(Board(self.store, prefix, self.job.rank), deadline, exiting=True)

    def _tell_of_later_failure(self, peers: "_Peers", exiting: bool) -> None:
        """With Lightning's own launcher, the exit code of rank 0 is the job's."""
        if self.job.failure is None and peers.failure is not None:
            self.job.later_failure = peers.failure
            log.error("The job failed after rank %d had finished: %s", self.job.rank, peers.failure.message)
            if exiting:
                set_the_exit_code(1)


class _Peers:
    """The ranks that may still use the store."""

    def __init__(self, board: Board, job: Job, heartbeat_timeout: float | None, deadline: Deadline) -> None:
        self._board = board
        self._job = job
        self.failure: Cause | None = None
        self._patience = heartbeat_timeout or math.inf
        self._deadline = deadline
        self._after_failure: Deadline | None = None
        self._asked_at = time.monotonic()
        # The last beat of each, and how long it has been silent since.
        self._heard: dict[int, tuple[int | str | None, float]] = {
            rank: (None, 0.0) for rank in range(job.size) if rank != job.rank
        }

    def are_gone(self) -> bool:
        beats, now = self._board.beats(self._heard), time.monotonic()
        # A long gap means that this process was suspended, which is no silence of theirs.
        elapsed, self._asked_at = min(now - self._asked_at, 0.25), now
        ended, silent = self._job.roster.ended(self._heard), []
        for rank, (last_beat, silence) in list(self._heard.items()):
            beat = beats.get(rank)
            self._heard[rank] = (beat, silence + elapsed if beat == last_beat else 0.0)
            if beat in (LEFT, FAILED) or rank in ended:
                del self._heard[rank]
            elif self._heard[rank][1] > self._patience:
                silent.append(rank)
                del self._heard[rank]
        published = self._board.failure()
        if published is None and (found := self._job.find_dead_neighbours(self._board) or self._blame(silent)):
            published = self._board.publish(found)
        self.failure = published
        if self._after_failure is None and published is not None:
            # From then on they need the store only to read the cause.
            self._after_failure = Deadline(min(roll_call_seconds(self._job), self._deadline.remaining / 2))
        # A frozen culprit would never say that it knows.
        for rank in published.ranks if published is not None and published.kind is PeerFailedError else ():
            if rank in self._heard and self._heard[rank][1] > 2 * self._job.tick:
                del self._heard[rank]
        return not self._heard or (self._after_failure is not None and not self._after_failure.remaining)

    def _blame(self, silent: list[int]) -> Cause | None:
        return blame.for_silence(silent, self._patience, self._job.roster) if silent else None
