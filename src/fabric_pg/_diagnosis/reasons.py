"""Every reason for which a job can fail, with its exception class and its message."""

import enum

from fabric_pg._diagnosis.hints import SAME_CALLS
from fabric_pg._errors import AbortedError, CollectiveError, CollectiveTimeoutError, MismatchError, PeerFailedError

_ON_CALL = "ranks of group {group!r} disagree on call {number}"


def _mismatch(title: str, advice: str) -> tuple[type[CollectiveError], str]:
    return MismatchError, f"{title}\n{{comparison}}\n{advice}"


class Reason(enum.Enum):
    """A template's fields are the facts of a `Cause`, its `group` and `op`, and `who` for the ranks at fault."""

    # The ranks at fault seem to be gone, so a recovery need not wait for them.
    DIED = PeerFailedError, "{who} died. Was it killed, perhaps for lack of memory, or did it crash?"
    DIED_OF = PeerFailedError, "{who} died: {fate}."
    NO_HEARTBEAT = PeerFailedError, (
        "{who} froze or was cut off: no heartbeat for {seconds:g} s. "
        "For a debugger that stops all threads, set `heartbeat_timeout=None`."
    )  # fmt: skip
    SIGTERM = PeerFailedError, "{who} was ended by SIGTERM. To stop in order, see `stop_signals`."
    LEFT = PeerFailedError, (
        "{who} left the job while rank {rank} waited in {call}.\nDid it run out of data, or return early?{advice}"
    )  # fmt: skip
    LEFT_RAISING = PeerFailedError, "{who} left the job while rank {rank} waited in {call}.\nIt was handling {error}"
    DISCONNECTED = PeerFailedError, "{who} died or was cut off while rank {rank} waited in {call}: {detail}"
    STORE_HOST_LOST = PeerFailedError, "{who} died, froze or was cut off, and the job's store with it: {detail}"
    LAUNCHER_LOST = PeerFailedError, "rank {rank} lost the launcher's store, on the host of {who}: {detail}"
    EXITED_BETWEEN_RUNS = PeerFailedError, "{who} is gone: its process has ended since the last run."
    LOST_AT_LAUNCH = PeerFailedError, "{who} reached the store and then died or froze: no response for {seconds:g} s."
    LEADER_LOST = PeerFailedError, "the new rank 0 was lost as the job recovered"

    RAISED = PeerFailedError, "{who} raised {error}"
    # Somebody wants the program to end, so these two are not retried. The first is for Ctrl+C and `sys.exit`.
    INTERRUPTED = PeerFailedError, "{who} raised {interruption}"
    INTERRUPTED_IN_TORCH = PeerFailedError, "{who} got a KeyboardInterrupt at {line}."
    RESOURCE_LIMIT = PeerFailedError, "{who} {limit}\nIt raised {error}"
    UNPICKLABLE = PeerFailedError, "{who} raised TypeError in {op} of group {group!r}: {detail}"
    GROUP_DESTROYED = PeerFailedError, "{who} destroyed the group while rank {rank} waited in {call}."
    CONNECTION_LOST = PeerFailedError, (
        "rank {rank} lost a connection in {call}, although all its peers are alive: {detail}"
    )  # fmt: skip
    STORE_LOST = PeerFailedError, "rank {rank} lost the job's store: {detail}"
    NCCL_ERROR = PeerFailedError, "{who} had an NCCL call end in {detail}, although all its peers are alive."
    NETWORK_FAILED = PeerFailedError, "{summary}\n{choices}{advice}"

    ABORTED = AbortedError, "{who} aborted the job"
    ABORTED_WITH_REASON = AbortedError, "{who} aborted the job: {detail}"
    GROWING = AbortedError, "the job restarts from its last commit, to take in the processes that have joined it"
    CLOSED_EARLY = AbortedError, (
        "{who} closed its groups with {call_text} of group {call_group!r} unfinished. "
        "Wait for asynchronous calls, and for threads that make calls, before their group closes."
    )  # fmt: skip

    TIMEOUT = CollectiveTimeoutError, (
        "{call} timed out after {seconds:g} s on rank {rank}\n{stall}\nIf that much time is expected, raise `timeout`."
    )  # fmt: skip
    DEADLOCK = CollectiveTimeoutError, "{call} timed out after {seconds:g} s on rank {rank}\n{stall}"
    UNEXPLAINED_TIMEOUT = CollectiveTimeoutError, "{call} timed out after {seconds:g} s on rank {rank}"
    TORCH_TIMEOUT = CollectiveTimeoutError, "{op} timed out on rank {rank}, and no rank is seen to be behind: {detail}"

    CALLS_DIFFER = _mismatch(_ON_CALL, SAME_CALLS)
    FOREIGN_CALLS_DIFFER = MismatchError, "ranks disagree on collective {number} of {torch_group}\n{positions}"
    DEADLOCKED = (
        MismatchError,
        "ranks are deadlocked: each waits in a cycle for a call that another never makes\n{positions}",
    )
    NUMBERS_DIFFER = _mismatch(
        _ON_CALL, "A call that raised, as for a bad argument, counts too. Did one rank catch that error and continue?"
    )
    GRADIENTS_DIFFER = _mismatch(
        _ON_CALL, "A tensor needs a gradient on some members only. One without data can use `requires_grad=True`."
    )
    SHAPES_DIFFER = _mismatch(_ON_CALL, "The tensors must have the same dtype, and the same shape but for `dim`.")
    COMPUTE_GROUPS_DIFFER = _mismatch(
        _ON_CALL,
        "A `MetricCollection` takes metrics that agree on the first batch for the same, and then updates only one. "
        "On some rank that was by chance. Pass `compute_groups=False`, or list the groups.",
    )
    P2P_DIFFERS = _mismatch(
        "ranks of group {group!r} disagree on a point-to-point call",
        "The sender's and the receiver's tensor must have the same dtype and shape.",
    )
    PIECES_DIFFER = MismatchError, (
        _ON_CALL + "\n{pieces}\nEach piece must have the dtype and shape of the tensor that receives it."
    )  # fmt: skip
    GRAD_MODES_DIFFER = MismatchError, (
        _ON_CALL + ": rank {root} shares a tensor that needs a gradient, and rank {rank} records none ({line}).\n"
        "Detach the tensor, or turn gradients on or off on all ranks."
    )  # fmt: skip
    SKIPPED_CALL = MismatchError, (
        "rank {rank} continued after an invalid argument in call {number} of group {group!r}, "
        "which other members have made."
    )  # fmt: skip
    MEMBERS_DIFFER = _mismatch(
        "ranks disagree on the members of group {group!r}",
        "Every member must give the same `ranks`, in the same order.",
    )
    BACKENDS_DIFFER = _mismatch(
        "ranks disagree on how to open group {group!r}",
        "Every member must make the same call, with the same `backend`.",
    )
    WORLD_SIZES_DIFFER = _mismatch(
        "ranks disagree on the world size", "Give every host the same numbers of nodes and of processes."
    )
    SETTINGS_DIFFER = _mismatch(
        "ranks disagree on the arguments of the collective",
        "Give every rank the same `groups`, `mesh`, `data_parallel`, `check`, `max_restarts`, `commit_every` and "
        "`spares`.",
    )
    RUNS_DIFFER = _mismatch(
        "ranks disagree on which run comes next",
        "Has an exception ended a run on some of them alone? Call `recover()` on all, and agree on the next.",
    )
    LAYOUTS_DIFFER = MismatchError, (
        "the replicas of the model have different parameters or buffers at position {place}\n{table}\n"
        "DDP pairs them by position, and so mixes them up. Is the model built from a set, or by rank?"
    )  # fmt: skip
    WEIGHTS_DIFFER = MismatchError, (
        "the replicas of the model have diverged {when}, in {parameters}\nThese differ from each other: {sides}.\n{why}"
    )  # fmt: skip
    NETWORKS_DIFFER = MismatchError, "{summary}\n{choices}{advice}"

    def __init__(self, error_class: type[CollectiveError], template: str) -> None:
        self.error_class, self.template = error_class, template


LOSSES = frozenset((
    Reason.DIED, Reason.NO_HEARTBEAT, Reason.SIGTERM, Reason.LEFT, Reason.LEFT_RAISING, Reason.DISCONNECTED,
    Reason.STORE_HOST_LOST, Reason.LAUNCHER_LOST, Reason.EXITED_BETWEEN_RUNS, Reason.LOST_AT_LAUNCH, Reason.LEADER_LOST,
    Reason.DIED_OF,
))  # fmt: skip
