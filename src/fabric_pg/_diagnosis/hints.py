"""The likely cause of a mismatch or a deadlock, for the classic mistakes in Lightning programs."""

import re
from collections.abc import Iterator, Sequence

from fabric_pg._diagnosis.records import CallRecord, Position
from fabric_pg._transports.protocol import Moment

# What a call is made for. Hints depend on these names.
DDP_GRADIENTS = "DDP's gradient all-reduce"
FABRIC_SAVE = "fabric.save"
TRAINER_SAVE = "trainer.save_checkpoint"
LOG = "self.log"
LOG_DIR = "trainer.log_dir"
COMPUTE = "metric.compute"
PROGRESS_BAR = "the progress bar's sync"
# The first word of the term that names a call's subject.
KEY, METRIC = "key", "metric"

SAME_CALLS = (
    "Every member must make the same calls in the same order. "
    "Is one of these lines under a condition that differs between ranks?"
)
_SAME_ARGUMENTS = (
    "Every member must give the same dtype, shape, reduction and root. "
    "For tensors of different lengths, use `collective.cat`."
)
_MESSAGES = (
    "A `send` waits for a `recv` of the same group, tag, dtype and shape. "
    "The collective's never pair with torch's. For a ring, use `sendrecv`."
)
_SKIPPED = (
    "Has a rank skipped a batch, as after an exception or by returning None, or has it run out of data? "
    "Every rank must run the same number of backward passes."
)
_UNEVEN = (
    "The ranks have different numbers of batches. Give each the same, as `DistributedSampler` does, or set "
    "`limit_train_batches` or `limit_val_batches` to the smallest."
)
_KEYS = (
    "Every rank must log the same keys with `sync_dist=True`, in the same order. "
    "Lightning pairs them by order alone, so a key for each rank must not be synced."
)
_METRICS = "Every rank must compute the same metrics, under the same names and in the same order."
# For a call that only some ranks make. The first that applies is shown.
_ONE_SIDED = {
    PROGRESS_BAR: (
        "The progress bar runs on rank 0 alone, and syncs the values that are logged `on_epoch` before "
        "`on_train_epoch_end`. Read `self.trainer.callback_metrics` on every rank at the start of that hook."
    ),
    TRAINER_SAVE: "Every rank must call save_checkpoint; Lightning writes the file on rank 0 only.",
    FABRIC_SAVE: "Every rank must call fabric.save; Lightning writes the file on rank 0 only.",
    LOG_DIR: "`trainer.log_dir` is a broadcast. Read it on every rank, outside `if trainer.is_global_zero`.",
    LOG: "Every rank must call `self.log` with `sync_dist=True`. To log on rank 0 alone, pass `rank_zero_only=True`.",
    COMPUTE: "Every rank must call `compute()`, which syncs the metric. Or make it with `sync_on_compute=False`.",
}


def likely_cause(positions: Sequence[Position]) -> str:
    calls = [position["call"] for position in positions]
    topics = set(map(_topic, calls))
    if any(_has_more_batches(Moment(*one["moment"]), Moment(*other["moment"])) for one in calls for other in calls):
        return _UNEVEN
    # Two calls that look alike pair, and the mismatch shows only later.
    for paired in (*_paired_earlier(positions), calls):
        names = set(map(_topic, paired))
        if len(names) > 1 and (hint := next((hint for api, hint in _ONE_SIDED.items() if api in names), None)):
            return hint
    if len({call["call"] for call in calls}) > 1 and topics in ({LOG}, {COMPUTE}):
        return _KEYS if topics == {LOG} else _METRICS
    if DDP_GRADIENTS in topics and len(topics) > 1:
        return _SKIPPED
    if all(call["call"].startswith(("send(", "recv(")) for call in calls):
        return _MESSAGES
    is_one_call = len({(call["call"].partition("(")[0], call["number"], call["source"]) for call in calls}) == 1
    return _SAME_ARGUMENTS if is_one_call and len({call["group"] for call in calls}) == 1 else SAME_CALLS


def for_a_call_alone(call: CallRecord) -> str:
    """For one that the other ranks have left without making. Most often there is nothing to say."""
    return _ONE_SIDED[call["api"]] if call["api"] in (TRAINER_SAVE, FABRIC_SAVE, LOG_DIR) else ""


def _topic(call: CallRecord) -> str:
    """A logged value or a metric is synced by whoever reads it first, such as `ModelCheckpoint`."""
    subjects = {KEY: LOG, METRIC: COMPUTE} if call["api"] != PROGRESS_BAR else {}
    return next((api for word, api in subjects.items() if re.search(rf"(\(|, ){word} ", call["call"])), call["api"])


def _has_more_batches(own: Moment, other: Moment) -> bool:
    """Whether one rank is in a step that the other has ended its loop without."""
    if own.batch is None or own.is_past or not (own.hook.endswith("_step") or not own.hook):
        return False
    if own.epoch is not None and other.epoch is not None and own.epoch != other.epoch:
        return own.loop == "train" and own.epoch < other.epoch
    if own.loop != other.loop:
        return own.loop == "train" and other.has_trained_epoch
    return other.is_past and own.batch > (other.batch or 0)


def _paired_earlier(positions: Sequence[Position]) -> Iterator[list[CallRecord]]:
    """The earlier calls that all ranks have made, oldest first."""
    first, *others = ({(call["group"], call["number"]): call for call in row["earlier"]} for row in positions)
    for key, call in first.items():
        if key[1] is not None and all(key in other for other in others):
            yield [call, *(other[key] for other in others)]
