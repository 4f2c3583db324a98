"""Making a commit, so that a fault at any moment leaves the last whole one.

A rank has two snapshots. It overwrites the older only once all ranks have begun the next commit, and so have finished
the newer.
"""

import functools
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from fabric_pg._control.waiting import FailOnError
from fabric_pg._diagnosis.messages import name_ranks
from fabric_pg._process import clock
from fabric_pg._state.choice import Holding
from fabric_pg._state.generators import GENERATORS, Generators
from fabric_pg._state.parts import Part, describe, layouts_of
from fabric_pg._state.peers import Peers
from fabric_pg._state.snapshot import Buffers, Capture, Index, Path, Snapshot


class _Opening(NamedTuple):
    """What a rank says before anything is overwritten."""

    keys: int
    problem: str | None
    generators: int
    note: Any


class Commits:
    """The snapshots of one rank. They outlive its generations."""

    def __init__(self) -> None:
        # The oldest comes first.
        self.snapshots: list[Snapshot] = []
        self.buffers = Buffers()
        self.are_restored = False
        self._peers: Peers | None = None
        self._count = 0
        self._host_seconds = 0.0
        self._gpu_events: tuple[Any, Any] | None = None

    def settle(self) -> None:
        """Wait until the last commit has ended, or the job has failed."""
        if self._peers is not None:
            self._peers.settle()

    def measure_cost(self) -> float:
        """For how long the last commit has held up this rank or its GPU, without the wait for its peers."""
        self.settle()
        if self._gpu_events is None or not self._gpu_events[1].query():
            return self._host_seconds
        start, end = self._gpu_events
        return max(self._host_seconds, float(start.elapsed_time(end)) / 1000)

    def commit(self, peers: Peers, parts: Mapping[Path, Part], note: Any = None) -> list[Any]:
        """Every rank calls this, and gets the `note` of each. On a GPU, the commit ends on a thread."""
        self.settle()
        if peers is not self._peers:
            self._peers, self._count = peers, 0
        began = clock.now()
        capture, problem = _capture(peers, {**parts, GENERATORS: Generators()})
        own = _Opening(
            zlib.crc32(repr(sorted(map(describe, parts))).encode()),
            None if problem is None else str(problem),
            0 if problem else zlib.crc32(capture.trees[GENERATORS].outline),
            note,
        )
        preparing = clock.now() - began
        openings = peers.gather("commit", own)
        _require_agreement(peers, openings, parts, problem)
        with FailOnError(peers.control):
            peers.connect()
            began, self._count = clock.now(), self._count + 1
            are_alike = len({opening.generators for opening in openings}) == 1
            self._write(
                peers, capture, Snapshot((peers.generation, self._count), peers.seats, are_alike, is_unshared=True)
            )
        self._host_seconds = preparing + clock.now() - began
        return [opening.note for opening in openings]

    def holdings(self) -> list[Holding]:
        self.settle()
        return list(map(Holding.of, self.snapshots))

    def note_restore(self) -> None:
        """The program asks for its commits, and so loses nothing if it is restarted."""
        self.are_restored = True

    def keep_only(self, kept: Snapshot | None) -> None:
        """The memory of another is used again."""
        if others := [snapshot for snapshot in self.snapshots if snapshot is not kept]:
            self.buffers = Buffers(others[-1].data.values())
        self.snapshots = [] if kept is None else [kept]

    def _write(self, peers: Peers, capture: Capture, snapshot: Snapshot) -> None:
        self.keep_only(self.snapshots[-1] if self.snapshots else None)
        buffers, self.buffers = self.buffers, Buffers()
        self.snapshots.append(snapshot)
        finish = functools.partial(_finish, peers, capture, snapshot, buffers)
        # In a job on NCCL even a number on the host may have come from an aborted call.
        if (gpu := capture.gpu or peers.control.gpu) is None:
            capture.copy(buffers)
            finish(lambda: None)
            return
        stream = torch.cuda.current_stream(gpu)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record(stream)
        capture.copy(buffers)
        end.record(stream)
        self._gpu_events = (start, end)
        peers.run_beside(functools.partial(finish, peers.fence.wait_later(gpu)))


def _capture(peers: Peers, parts: Mapping[Path, Part]) -> tuple[Capture, Exception | None]:
    capture = Capture(layouts_of(parts.values()), peers.seat)
    for path, part in parts.items():
        try:
            capture.add(path, part.save, part.is_essential)
        except Exception as error:
            peers.control.raise_if_failed()
            problem = TypeError(f"{describe(path)} cannot be copied: {type(error).__name__}: {error!s:.300}")
            problem.__cause__ = error
            return capture, problem
    return capture, None


def _require_agreement(
    peers: Peers, openings: list[_Opening], parts: Mapping[Path, Part], own_problem: Exception | None
) -> None:
    """All ranks raise alike, so the job is unharmed."""
    if problems := {rank: opening.problem for rank, opening in enumerate(openings) if opening.problem}:
        first = next(iter(problems.values()))
        ranks = name_ranks(rank for rank, problem in problems.items() if problem == first)
        advice = "Give it `state_dict` and `load_state_dict`, or leave it out. Nothing was committed."
        raise TypeError(f"On {ranks}, {first}\n{advice}") from own_problem and own_problem.__cause__
    if len({opening.keys for opening in openings}) > 1:
        everyones = peers.gather("commit", set(map(describe, parts)))
        odd = sorted(set.union(*everyones) - set.intersection(*everyones))[:8]
        lines = (f"  {key} on {name_ranks(r for r, keys in enumerate(everyones) if key in keys)}\n" for key in odd)
        raise ValueError(
            f"The ranks have different keys in `state`. These are not on all:\n{''.join(lines)}"
            "Give every rank the same keys. Their values may differ. Nothing was committed."
        )


def _finish(peers: Peers, capture: Capture, snapshot: Snapshot, buffers: Buffers, wait: Callable[[], None]) -> None:
    wait()
    index = capture.finish(snapshot)
    if peers.size > 1:
        _share(peers, snapshot, index, buffers)
    snapshot.is_unshared = False
    # No rank goes on before all have finished, so one that dies right after a commit does not take it along.
    snapshot.fingerprints.update(zip(peers.seats, peers.gather("commit", index.fingerprint, True), strict=True))


def _share(peers: Peers, snapshot: Snapshot, index: Index, buffers: Buffers) -> None:
    """The partner gets the pieces that it does not have itself."""
    partner, keys = peers.partners[peers.rank], set(snapshot.data)
    wards = [rank for rank, other in enumerate(peers.partners) if other == peers.rank]
    messages = {
        rank: (index if rank == partner else None, keys if rank in wards else None) for rank in {partner, *wards}
    }
    answers = peers.swap_objects("commit", messages)
    sent = [snapshot.data[piece.key] for piece in index.pieces.values() if piece.key not in answers[partner][1]]
    received = {
        ward: {
            piece.key: buffers.take(piece.dtype, piece.shape)
            for piece in answers[ward][0].pieces.values()
            if piece.key not in keys
        }
        for ward in wards
    }
    peers.transfer("commit", {partner: sent}, {ward: list(pieces.values()) for ward, pieces in received.items()})
    for ward, pieces in received.items():
        snapshot.data.update(pieces)
        snapshot.indexes[peers.seats[ward]] = answers[ward][0]
