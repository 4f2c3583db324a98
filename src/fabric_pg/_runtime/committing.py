"""Commits in a running job: the job's part in them, and its growth at one."""

import os
from collections.abc import Mapping

from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._runtime import mesh
from fabric_pg._runtime.runtime import Runtime
from fabric_pg._state.commits import Commits
from fabric_pg._state.parts import Part
from fabric_pg._state.peers import Peers
from fabric_pg._state.restoring import Restoration, find_commit
from fabric_pg._state.snapshot import Path


def commit(runtime: Runtime, commits: Commits, parts: Mapping[Path, Part], may_grow: bool, wish: int = 0) -> int:
    """Every rank calls this, and gets the largest `wish`.

    If all ranks say that it `may_grow`, and spares can fill a row, it raises the failure with which the job restarts.
    """
    peers = _peers_of(runtime)
    warn_if_launcher_ends_all(runtime)
    notes = commits.commit(peers, parts, (may_grow and runtime.restarts.are_automatic, wish, runtime.reception.waiting))
    (_, _, spares), row = notes[0], sum(row == 0 for row, _ in peers.places.values())
    if spares and runtime.membership is not None:
        # Rank 0 may be the next to be lost.
        runtime.membership.note_spares(spares)
    if len(spares) >= row and runtime.size < runtime.full_size and all(is_willing for is_willing, _, _ in notes):
        commits.settle()
        with peers.control.failure.delivering():
            peers.control.fail_and_raise(Cause(Reason.GROWING))
    return int(max(wish for _, wish, _ in notes))


def find(runtime: Runtime, commits: Commits) -> Restoration | None:
    """Every rank calls this."""
    return find_commit(commits, _peers_of(runtime))


def warn_if_launcher_ends_all(runtime: Runtime) -> None:
    launcher = runtime.launcher_that_ends_all
    if "TORCHELASTIC_RUN_ID" in os.environ:
        launcher = "torchrun"
    elif os.environ.get("SLURM_KILL_BAD_EXIT", "0") != "0":
        launcher = "`srun --kill-on-bad-exit`"
    if launcher and runtime.size > 1:
        runtime.warn_once(
            f"This job was started by {launcher}, which ends all workers when one dies. So commits and spares help "
            "only after an exception or a stall. To outlive a rank, use Lightning's own 'ddp' launcher, "
            "`srun --kill-on-bad-exit=0 --no-kill`, or start the processes yourself."
        )


def _peers_of(runtime: Runtime) -> Peers:
    if not runtime.groups.is_open:
        raise runtime.why_not_open()
    return runtime.current.peers(lambda: mesh.rows_of(runtime.elastic_mesh(runtime.full_size), runtime.full_size))
