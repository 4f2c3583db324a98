"""Restoring: the ranks agree on a commit, fetch the pieces that they lack, and only then change the program's state."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from fabric_pg._control.waiting import FailOnError
from fabric_pg._diagnosis.messages import name_ranks
from fabric_pg._process.logs import log
from fabric_pg._state.choice import Choice, choices
from fabric_pg._state.commits import Commits
from fabric_pg._state.generators import GENERATORS, Generators
from fabric_pg._state.parts import Part, describe, layouts_of
from fabric_pg._state.peers import Peers
from fabric_pg._state.saved import Saved, Sources
from fabric_pg._state.snapshot import Index, Path, Snapshot


def find_commit(commits: Commits, peers: Peers) -> "Restoration | None":
    """Every rank calls this. The newest commit that is whole, if there is one."""
    candidates = choices(peers.gather("restore", commits.holdings()))
    if (choice := next((one for one in candidates if not one.lost), None)) is not None:
        return Restoration(commits, peers, choice)
    if candidates and candidates[0].fingerprints.keys() >= set(candidates[0].seats):
        text = "No commit is whole: the state of %s was lost, and so was the copy that another rank kept of it."
        _say(peers, text, name_ranks(map(candidates[0].seats.index, candidates[0].lost)))
    elif candidates:
        _say(peers, "No commit is whole: the job failed before its first one had ended, or was known to be right.")
    return None


class Restoration:
    """One commit on its way back into the program. All ranks make the same calls of `load`."""

    def __init__(self, commits: Commits, peers: Peers, choice: Choice) -> None:
        self._commits = commits
        self._peers = peers
        self._choice = choice
        own = next((snapshot for snapshot in commits.snapshots if snapshot.id == choice.id), None)
        self._snapshot = own or Snapshot(*choice[:3])
        self._snapshot.fingerprints.update(choice.fingerprints)
        commits.keep_only(self._snapshot)
        self._columns = {seat: column for seat, (_, column) in peers.places.items()}
        self._source = choice.source_for(peers.seat, self._columns)
        self._indexes = self._gather_indexes()
        if borrowers := [
            rank for rank, seat in enumerate(peers.seats) if seat in choice.seats and seat not in choice.holders
        ]:
            text = (
                "The commit is whole, but for the random generators, metrics and buffers of %s, and what callbacks and "
                "hooks had saved there. Those were lost with their copy, and another rank's take their place."
            )
            _say(peers, text, name_ranks(borrowers))

    @property
    def keys(self) -> list[Hashable]:
        """Those of the state that was committed."""
        return list(dict.fromkeys(path[0] for path in self._indexes[self._source].trees))

    def load(self, parts: Mapping[Path, Part], with_generators: bool = True) -> None:
        """If the commit does not fit on some rank, all raise `ValueError`, and nothing has changed."""
        peers, snapshot = self._peers, self._snapshot
        parts = {**parts, GENERATORS: Generators()} if with_generators else parts
        is_own, row = self._source == peers.seat, peers.places[peers.seat][0]
        sources = Sources(snapshot, self._indexes, self._columns, self._source, is_own, row, layouts_of(parts.values()))
        steps, problem = self._plan(parts, sources)
        missing = {key: seat for key, seat in sources.wanted.items() if key not in snapshot.data}
        requests = peers.gather("restore", (problem, {} if problem else self._ask_for(missing)))
        if problems := {rank: problem for rank, (problem, _) in enumerate(requests) if problem}:
            first = next(iter(problems.values()))
            raise ValueError(f"On {name_ranks(problems)}, the commit does not fit {first}. Nothing was restored.")
        with FailOnError(peers.control), torch.no_grad():
            self._fetch([asked for _, asked in requests])
            for step in steps:
                step()

    def _gather_indexes(self) -> dict[int, Index]:
        """The replicas of a large job would each send the same."""
        peers, choice, held = self._peers, self._choice, self._snapshot.indexes
        needed = choice.distinct_seats(self._columns)
        for rank, seat in enumerate(peers.seats):
            if rank not in choice.holders[source := choice.source_for(seat, self._columns)]:
                needed.add(source)
        own = {seat: held[seat] for seat in needed if choice.holders[seat][0] == peers.rank}
        return {seat: index for posted in peers.gather("restore", own) for seat, index in posted.items()} | held

    def _plan(self, parts: Mapping[Path, Part], sources: Sources) -> tuple[list[Callable[[], None]], str | None]:
        steps, trees = [], self._indexes[self._source].trees
        for path, part in parts.items():
            if path not in trees:
                if part.is_essential:
                    return [], f"{describe(path)}: it has no such key"
                continue
            try:
                steps.append(part.plan(Saved(sources, path)))
            except Exception as error:
                return [], f"{describe(path)}: {error if isinstance(error, ValueError) else repr(error)}"
        return steps, None

    def _ask_for(self, missing: Mapping[tuple[Any, ...], int]) -> dict[int, list[tuple[Any, ...]]]:
        """By rank. Any that holds an equal state has the piece, and they share the work."""
        asked, choice = defaultdict(list), self._choice
        for turn, (key, seat) in enumerate(missing.items()):
            holders = choice.holders[seat]
            asked[holders[turn % len(holders)]].append(key)
        return dict(asked)

    def _fetch(self, requests: list[dict[int, list[tuple[Any, ...]]]]) -> None:
        peers, snapshot = self._peers, self._snapshot
        if not any(requests):
            return
        peers.connect()
        sends = {rank: [snapshot.data[key] for key in asked.get(peers.rank, ())] for rank, asked in enumerate(requests)}
        arriving = {
            rank: {key: self._commits.buffers.take(key[1], key[2]) for key in keys}
            for rank, keys in requests[peers.rank].items()
        }
        peers.transfer("restore", sends, {rank: list(pieces.values()) for rank, pieces in arriving.items()})
        for pieces in arriving.values():
            snapshot.data.update(pieces)
        index = self._indexes[self._source]
        if all(piece.key in snapshot.data for piece in index.pieces.values()):
            # So a second fault before the next commit finds one more copy.
            snapshot.indexes[self._source] = index


def _say(peers: Peers, text: str, *arguments: Any) -> None:
    log.log(logging.WARNING if peers.rank == 0 else logging.INFO, text, *arguments)
