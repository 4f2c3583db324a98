"""The records from which a failure is diagnosed. All travel between ranks as JSON."""

import traceback
from collections.abc import Mapping
from typing import Literal, TypedDict

from fabric_pg._errors import CollectiveError
from fabric_pg._process.logs import logging_errors
from fabric_pg._text import text_of
from fabric_pg._transports.protocol import Moment

# Of an exception's summary, its traceback, or an abort's reason. The store takes no value of over 8 MB.
LONGEST_TEXT = 16_000


class CallRecord(TypedDict):
    """A call as a message shows it."""

    group: str
    # The sequence number in its group. Point-to-point calls have none.
    number: int | None
    call: str
    # What the program has called, if this is a foreign call.
    api: str
    moment: Moment
    source: str


class OpRecord(CallRecord):
    """A call that a rank has begun and not finished. `PendingOp` explains the fields that it shares with this."""

    key: str
    op: str
    peers: list[int]
    blocking: bool
    # Whether one of the peers is enough, as in a receive from any source.
    needs_one_peer: bool
    # On its rank's clock.
    started: float
    is_foreign: bool
    # A point-to-point call's tag, and its dtype and shape.
    tag: int
    data: str
    holds_thread: bool
    is_on_gpu: bool
    holds_stream: bool


class ErrorRecord(TypedDict):
    """An exception."""

    summary: str
    traceback: str


class RankReport(TypedDict):
    """A rank's answer to a roll call."""

    # The number of the roll call.
    answers: int
    has_left: bool
    # Whether its program has ended too, so that it will make no `torch.distributed` call either.
    has_finished: bool
    # The exception that the rank was handling as it left.
    error: ErrorRecord | None
    # By group key, the sequence number of the last call that it has entered.
    entered: dict[str, int]
    pending: list[OpRecord]
    # Whether `pending` has all its point-to-point calls.
    is_complete: bool
    # How many of its messages have ended, those that it has sent by receiver.
    received: int
    sent: dict[str, int]
    # Only a full report has these: where the program is, its last foreign calls, and the threads that might make one.
    line: str
    moment: Moment
    recent: list[CallRecord]
    free_threads: list[str]


# By rank, of those that have answered.
Reports = Mapping[int, RankReport]


class Comparison(TypedDict):
    """What the ranks gave where all should have given the same."""

    # Ranks, their value, and their source line. The most common value is first.
    rows: list[tuple[list[int], str, str]]
    omitted: int


class Position(TypedDict):
    """Ranks that are in the same call, and the calls that the first of them has made before."""

    ranks: list[int]
    call: CallRecord
    earlier: list[CallRecord]


class Positions(TypedDict):
    """Where the ranks are that should all be in one call, and the likely cause."""

    rows: list[Position]
    omitted: int
    hint: str


RankState = Literal["running", "closed", "silent"]
# Ranks, their state, and the source line of those that are running.
Place = tuple[list[int], RankState, str]


class Stall(TypedDict, total=False):
    """Who holds up a call. It is empty if all members have arrived."""

    # Ranks, the ranks that they wait for, and the call in which they do if it is not the stalled one.
    chain: list[tuple[list[int], list[int], OpRecord | None]]
    # The ranks at the end of the chain.
    places: list[Place]
    cycle: list[int]


def record_error(error: BaseException) -> ErrorRecord:
    text, trace = text_of(error), ""
    summary = f"{type(error).__name__}: {text}" if text else type(error).__name__
    with logging_errors("format a traceback"):
        if not isinstance(error, CollectiveError):
            trace = "".join(traceback.format_exception(error))[-LONGEST_TEXT:]
    return ErrorRecord(summary=summary.partition("\n")[0][:LONGEST_TEXT], traceback=trace)


def for_display(call: OpRecord) -> OpRecord:
    """Without the list of peers, which grows with the job. Every rank reads a cause."""
    return {**call, "peers": []}
