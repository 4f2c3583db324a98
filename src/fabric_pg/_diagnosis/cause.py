"""The record of why a job failed."""

import functools
import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fabric_pg._diagnosis.messages import describe_fact, locate, name_processes
from fabric_pg._diagnosis.reasons import LOSSES, Reason
from fabric_pg._errors import CollectiveError, MismatchError
from fabric_pg._process.processes import ProcessTable
from fabric_pg._text import clip

# Every rank prints it.
_LONGEST_MESSAGE = 40_000


@dataclass(frozen=True)
class Cause:
    """Why a job failed, and whose fault it was. It travels as JSON, and becomes text only in `message`."""

    reason: Reason
    ranks: tuple[int, ...] = ()
    # The values for the reason's template: numbers, short strings and records.
    facts: Mapping[str, Any] = field(default_factory=dict)
    group: str | None = None
    op: str | None = None
    # The rank, host and pid of those at fault, if they are few and known.
    processes: Sequence[tuple[int, str, int]] = ()
    # The path of the failure's record on this host. It does not travel.
    record: str = field(default="", compare=False)

    @property
    def is_loss(self) -> bool:
        """Whether `ranks` seem to be gone, so that a recovery need not wait for them."""
        return self.reason in LOSSES

    @property
    def is_final(self) -> bool:
        """Whether a restart would be pointless or unwanted."""
        is_interruption = self.reason in (Reason.INTERRUPTED, Reason.INTERRUPTED_IN_TORCH)
        return is_interruption or self.reason.error_class is MismatchError

    @property
    def is_planned(self) -> bool:
        """Whether nothing has gone wrong, and the job only changes its members."""
        return self.reason is Reason.GROWING

    @functools.cached_property
    def message(self) -> str:
        who = name_processes(self.ranks, self.processes)
        fields = {name: describe_fact(name, value, who) for name, value in self.facts.items()}
        return clip(self.reason.template.format(who=who, group=self.group, op=self.op, **fields), _LONGEST_MESSAGE)

    @property
    def full_message(self) -> str:
        advice = f"\nFor all ranks' stacks: fabric-pg report {shlex.quote(self.record)}" if self.record else ""
        return self.message + advice

    def error(self) -> CollectiveError:
        """A new exception each time, so that tracebacks do not pile up in one."""
        return self.reason.error_class(self.full_message, ranks=self.ranks, group=self.group, op=self.op)

    def with_processes(self, table: ProcessTable) -> "Cause":
        return replace(self, processes=self.processes or locate(self.ranks, table))

    def recorded_in(self, path: Path) -> "Cause":
        return replace(self, record=str(path))

    def encode(self) -> str:
        return json.dumps([self.reason.name, self.ranks, self.facts, self.group, self.op, self.processes])

    @classmethod
    def decode(cls, data: bytes | str) -> "Cause":
        reason, ranks, *rest = json.loads(data)
        return cls(Reason[reason], tuple(ranks), *rest)
