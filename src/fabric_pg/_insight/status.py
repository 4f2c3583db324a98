"""What each rank tells the store about itself every second. `fabric-pg top` shows it, and a failure's record has it."""

import os
import socket
from collections import deque
from collections.abc import Callable
from typing import Literal, TypedDict

from fabric_pg._control import journal
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.store import ControlStore
from fabric_pg._control.tracker import PendingOp
from fabric_pg._diagnosis.messages import describe_place
from fabric_pg._process.stacks import ProgramThread
from fabric_pg._text import clip
from fabric_pg._transports.protocol import NOWHERE, Call

State = Literal["computing", "waiting", "loading", "saving", "finished"]

TICKS_PER_STATUS = 5
# The share of waiting is that over so many statuses.
_AVERAGED = 14
_LONGEST_CALL = 120
# Until then an NCCL call may be pending only because its check has yet to run.
_GPU_PATIENCE = 0.3


class Collective(TypedDict):
    """A call, as text."""

    group: str
    number: int | None
    call: str
    api: str
    # The line, and in a Trainer the hook and the batch.
    place: str


class RankStatus(TypedDict):
    """One rank at one moment."""

    # Goes up with each status, so that a reader needs no clock to tell a rank that is silent.
    count: int
    host: str
    pid: int
    step: int
    state: State
    # The call that it waits in.
    call: Collective | None
    line: str
    waiting: float
    # The latest last.
    collectives: list[Collective]
    # By thread. The program's is first.
    stacks: dict[str, list[str]]


class StatusWriter:
    """Also keeps the last status of the next rank, which would be lost if that died together with the store."""

    def __init__(self, control: ControlPlane, step: Callable[[], int]) -> None:
        self.of_next_rank: dict[int, RankStatus] = {}
        self._control = control
        self._step = step
        self._program = ProgramThread()
        self._count = 0
        self._history = deque([(journal.now(), 0.0)], maxlen=_AVERAGED)

    def post(self, store: ControlStore, name: str) -> None:
        """Runs on the store worker."""
        control = self._control
        store.post_status(name, self.take(calls=4))
        self._history.append((journal.now(), control.journal.waited_so_far()))
        self.of_next_rank = store.statuses(name, [(control.rank + 1) % control.size]) or self.of_next_rank

    def take(self, calls: int) -> RankStatus:
        """It never touches the GPU, so any thread may call it at any time."""
        own, (line, stacks) = self._control.journal, self._program.describe()
        op = next(filter(self._holds_program, self._control.tracker.tracked()), None)
        since, waited = self._history[0]
        self._count += 1
        return RankStatus(
            count=self._count,
            host=socket.gethostname(),
            pid=os.getpid(),
            step=self._step(),
            state="waiting" if op is not None or own.is_waiting else own.activity or "computing",
            call=None if op is None else _describe(op.group, op.call),
            line=line,
            waiting=min((own.waited_so_far() - waited) / (journal.now() - since), 1.0),
            collectives=[_describe(*entry) for entry in list(own.calls)[-calls:]],
            stacks=stacks,
        )

    def _holds_program(self, op: PendingOp) -> bool:
        if op.is_on_gpu and op.thread is None:
            return op.blocking and op.waited > _GPU_PATIENCE and not op.is_left_to_gpu
        return op.thread is not None and (op.thread == self._program.ident or op.is_foreign)


def _describe(group: str, call: Call) -> Collective:
    place = describe_place(call.moment or NOWHERE, call.source)
    return Collective(group=group, number=call.number, call=clip(str(call), _LONGEST_CALL), api=call.api, place=place)
