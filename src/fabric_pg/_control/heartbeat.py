"""Heartbeats: sending this rank's, and detecting peers whose own have stopped."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.store import LEFT, SIGNED_OFF, Beat, ControlStore
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._process.clock import PauseDetector
from fabric_pg._process.logs import logging_errors

_TICKS_PER_BEAT = 5
_BEATS_PER_TIMEOUT = 10
# Looking at the processes of this host needs no request, so it need not slow down in a large job.
_PROCESS_SECONDS = 0.75
# The first two heartbeats that a rank reads after a pause may have been written during it.
_BEATS_AFTER_A_PAUSE = 3

# Runs on the store worker at the first tick, and after an alarm. It returns whether to run at the next tick too.
Responder = Callable[[ControlStore], bool]


def longest_harmless_pause(heartbeat_timeout: float | None) -> float:
    """After a longer one, the peers may have taken this rank for lost: by its heartbeat, or in a roll call."""
    return min(2.0, (heartbeat_timeout or math.inf) / 2)


class HeartbeatChecker:
    """Measures for how long the heartbeats of some ranks have not changed. Time for which we were paused is free."""

    def __init__(self, ranks: Iterable[int], timer: PauseDetector) -> None:
        self._timer = timer
        # By rank: its last heartbeat, and when that was first read.
        self._heard: dict[int, tuple[Beat | None, float]] = dict.fromkeys(ranks, (None, timer.running_time))

    @property
    def ranks(self) -> list[int]:
        """Those that are still watched."""
        return list(self._heard)

    def update(self, beats: Mapping[int, Beat]) -> bool:
        """Returns whether any rank has a new heartbeat. Ranks that have signed off are no longer watched."""
        self.forget(rank for rank, beat in beats.items() if beat in SIGNED_OFF)
        new = [rank for rank, (last, _) in self._heard.items() if beats.get(rank) != last]
        self._heard.update({rank: (beats.get(rank), self._timer.running_time) for rank in new})
        return bool(new)

    def silent_for(self, seconds: float) -> list[int]:
        return [rank for rank, (_, heard_at) in self._heard.items() if self._timer.running_time - heard_at > seconds]

    def find_silence(self, timeout: float | None) -> Cause | None:
        silent = self.silent_for(timeout or math.inf)
        return Cause(Reason.NO_HEARTBEAT, tuple(silent), {"seconds": timeout}) if silent else None

    def forget(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            self._heard.pop(rank, None)


class Heartbeat:
    """What a rank does in the store at every tick: beat, notice a failure, answer roll calls, and check its peers.

    The ranks form a ring in which each checks the heartbeat of the next. Each also checks the processes on its host.
    """

    def __init__(
        self, control: ControlPlane, timeout: float | None, timer: PauseDetector, responders: Sequence[Responder]
    ) -> None:
        self._control = control
        self._timeout = timeout
        self._timer = timer
        self._responders = responders
        self._due = responders
        beat_interval = min(control.tick * _TICKS_PER_BEAT, (timeout or math.inf) / _BEATS_PER_TIMEOUT)
        self.interval = min(control.tick, beat_interval)
        self._ticks_per_beat = round(beat_interval / self.interval)
        self._ticks_per_look = min(max(round(_PROCESS_SECONDS / self.interval), 1), self._ticks_per_beat)
        self._ticks = 0
        self._answered_at = 0.0
        self._alarms = 0
        self._inquiries = 0
        self._successors: Iterator[int] = iter(())
        self._checker = HeartbeatChecker((), timer)
        self._pauses_seen = 0
        self._beats_to_hear = 0

    @property
    def is_unconfirmed(self) -> bool:
        """Whether this process was paused, and no peer has yet shown that the job is still waiting for it."""
        return self._timer.pauses != self._pauses_seen or self._beats_to_hear > 0

    def watch_peers(self) -> None:
        """Call it once all ranks have joined."""
        rank, size = self._control.rank, self._control.size
        self._successors = iter([*range(rank + 1, size), *range(rank)])

    def check_store(self) -> None:
        """For the watchdog's thread. The store worker never returns from a request to a frozen host."""
        control, silence = self._control, self._timer.running_time - self._answered_at
        if silence > (self._timeout or math.inf):
            control.lose_store(f"no answer for {self._timeout:g} s")
        # The host's forked children, such as DataLoader workers, keep its sockets open after its death.
        host = control.store_host
        if silence > 2 * self.interval and host is not None and control.processes.exited([host]):
            control.lose_store("its process is gone")

    def tick(self, store: ControlStore) -> None:
        """Runs on the store worker, and may block."""
        control = self._control
        if control.has_failed:
            return
        alarms, is_beat = store.alarms(), self._ticks % self._ticks_per_beat == 0
        is_look = self._ticks % self._ticks_per_look == 0
        self._ticks, self._answered_at = self._ticks + 1, self._timer.running_time
        if is_beat:
            store.beat(self._ticks)
        if alarms != self._alarms:
            if control.poll_failure(store):
                return
            self._due = self._responders
        self._due = [responder for responder in self._due if _respond(responder, store)]
        if alarms != self._alarms:
            self._answer_roll_call(store, alarms)
        if is_look and control.poll_local_processes(store):
            return
        if is_beat:
            if cause := self._check_successor(store):
                control.publish(store, cause)
            self._expire_hopeless_receives(store)

    def _answer_roll_call(self, store: ControlStore, alarms: int) -> None:
        self._alarms = alarms
        store.report(self._control.tracker.report(alarms))
        if (inquiries := store.inquiries()) != self._inquiries:
            store.report(self._control.full_report(inquiries), is_full=True)
            self._inquiries = inquiries

    def _expire_hopeless_receives(self, store: ControlStore) -> None:
        """A receive from any source is the one wait that no closed socket ends."""
        for op in self._control.tracker.tracked():
            may_be_alone = op.needs_one_peer and not op.is_foreign and store.departures() >= len(op.peers)
            if may_be_alone and set(store.beats(op.peers).values()) == {LEFT}:
                op.expire_within(0)

    def _check_successor(self, store: ControlStore) -> Cause | None:
        if not self._checker.ranks:
            self._checker = HeartbeatChecker(itertools.islice(self._successors, 1), self._timer)
        pauses = self._timer.pauses
        if self._checker.update(store.beats(self._checker.ranks)):
            beats_to_hear = self._beats_to_hear if pauses == self._pauses_seen else _BEATS_AFTER_A_PAUSE
            self._beats_to_hear, self._pauses_seen = max(beats_to_hear - 1, 0), pauses
        return self._checker.find_silence(self._timeout)


def _respond(responder: Responder, store: ControlStore) -> bool:
    with logging_errors("answer another rank"):
        return responder(store)
    return True
