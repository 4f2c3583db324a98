"""The groups that were opened after launch, from one generation to the next."""

import functools
import hashlib
import json
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from fabric_pg._connector import Connector
from fabric_pg._control.ledger import Wait
from fabric_pg._control.waiting import failing_the_job, meet
from fabric_pg._recovery.lineage import Lineage
from fabric_pg._scope import Scope
from fabric_pg._session import Session


class Recipe(NamedTuple):
    name: str
    ids: tuple[int, ...]
    backend: str
    timeout: float
    # Of the handles that are to stay valid.
    epoch: int


def recipes_of(scope: Scope, members: Sequence[int], names: Collection[str] | None) -> list[Recipe]:
    """Of a scope that has closed after a failure. `names` limits them."""
    return [
        Recipe(name, tuple(members[rank] for rank in it.members.ranks), it.backend, it.timeout, scope.epochs[name] - 1)
        for name, it in scope.channels.items()
        if name not in scope.declared and (names is None or name in names)
    ]


def reopen(session: Session, scope: Scope, recipes: Iterable[Recipe], lineage: Lineage) -> None:
    """Every rank calls this. A group that some member was still to create, or had destroyed, stays closed."""
    job = session.job
    # In one order on all ranks.
    planned = sorted((recipe.name, lineage.renumber(recipe.ids), recipe) for recipe in recipes)
    notes = {job.rank: [_digest(name, ranks) for name, ranks, _ in planned]}
    if job.size > 1:
        job.ledger.begin(wait := Wait.at_launch("former-groups", job.size, session.site.launch_timeout))
        with failing_the_job(job, wait):
            notes = meet(job, wait, notes[job.rank])
        job.ledger.end(wait)
    for name, ranks, recipe in planned:
        digest = _digest(name, ranks)
        if all(digest in notes[rank] for rank in ranks):
            settings = {"name": name, "ranks": ranks, "backend": recipe.backend, "timeout": recipe.timeout}
            scope.add(name, functools.partial(Connector.open, **settings))  # type: ignore[arg-type]
            scope.epochs[name] = recipe.epoch


def _digest(name: str, ranks: tuple[int, ...]) -> str:
    return hashlib.sha256(json.dumps([name, ranks]).encode()).hexdigest()[:16]
