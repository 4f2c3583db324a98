"""The likely cause of a mismatch or a deadlock, for the classic mistakes in Lightning programs."""

from collections.abc import Iterator, Sequence

from fabric_pg._diagnosis.records import CallRecord, Position

# What a call is made for. Hints depend on these names.
DDP_GRADIENTS = "DDP's gradient all-reduce"
FABRIC_SAVE = "fabric.save"
TRAINER_SAVE = "trainer.save_checkpoint"
LOG = "self.log"
LOG_DIR = "trainer.log_dir"
COMPUTE = "metric.compute"
PROGRESS_BAR = "the progress bar's sync"

SAME_CALLS = (
    "Every member must make the same calls in the same order. "
    "Is one of these lines under a condition that differs between ranks?"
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
    "Every rank must log the same keys with `sync_dist=True`, in the same order. Lightning pairs them by order alone."
)
_METRICS = "Every rank must compute the same metrics, in the same order."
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
    apis = {call["api"] for call in calls}
    if PROGRESS_BAR not in apis and _have_uneven_data(calls):
        return _UNEVEN
    # Two calls that look alike pair, and the mismatch shows only later.
    for paired in (*_paired_earlier(positions), calls):
        names = {call["api"] for call in paired}
        if len(names) > 1 and (hint := next((hint for api, hint in _ONE_SIDED.items() if api in names), None)):
            return hint
    if len({call["call"] for call in calls}) > 1 and apis in ({LOG}, {COMPUTE}):
        return _KEYS if apis == {LOG} else _METRICS
    return _SKIPPED if DDP_GRADIENTS in apis and len(apis) > 1 else SAME_CALLS


def _have_uneven_data(calls: Sequence[CallRecord]) -> bool:
    """Whether one rank is in a batch that another has ended its loop before."""
    moments = [call["moment"] for call in calls]
    batches = [(loop, epoch, batch) for _, loop, epoch, batch, is_past in moments if batch is not None and not is_past]
    ends = [(loop, epoch, batch) for _, loop, epoch, batch, is_past in moments if is_past]
    return len({epoch for _, _, epoch, _, _ in moments}) > 1 or any(
        (loop, epoch) == (other_loop, other_epoch) and batch > (last or 0)
        for loop, epoch, batch in batches
        for other_loop, other_epoch, last in ends
    )


def _paired_earlier(positions: Sequence[Position]) -> Iterator[list[CallRecord]]:
    """The earlier calls that all ranks have made, oldest first."""
    first, *others = ({(call["group"], call["number"]): call for call in row["earlier"]} for row in positions)
    for key, call in first.items():
        if key[1] is not None and all(key in other for other in others):
            yield [call, *(other[key] for other in others)]
