"""The exceptions of the package."""

from collections.abc import Iterable


class CollectiveError(RuntimeError):
    """The job has failed. Every rank's waiting and later calls raise the first cause.

    Attributes:
        ranks: The global ranks at fault, sorted. Empty if no rank can be blamed.
        group: The name of the group in which the fault showed, if any.
        op: The operation in which the fault showed, if any.
    """

    def __init__(
        self, message: str = "", *, ranks: Iterable[int] = (), group: str | None = None, op: str | None = None
    ) -> None:
        super().__init__(message)
        self.ranks = tuple(sorted(ranks))
        self.group = group
        self.op = op


class PeerFailedError(CollectiveError):
    """A rank raised, died, froze, was cut off, or left while others waited for it."""


class CollectiveTimeoutError(CollectiveError, TimeoutError):
    """The deadline of an operation passed. ``ranks`` never arrived."""


class MismatchError(CollectiveError):
    """Members made different calls. ``ranks`` is the minority, or all members on a tie."""


class AbortedError(CollectiveError):
    """A rank called ``abort()``, or closed a group with a call unfinished. ``ranks`` is that rank."""


class GroupError(ValueError):
    """A group cannot be used as asked. The job itself is unharmed."""


class UnknownGroupError(GroupError, KeyError):
    """No group ever had this name."""

    def __str__(self) -> str:
        # KeyError would print the message in quotes.
        return Exception.__str__(self)


class GroupExistsError(GroupError):
    """An open group already has this name."""


class GroupClosedError(GroupError):
    """The group was destroyed, or its collective was torn down."""


class NotAMemberError(GroupError):
    """This rank is not in the group."""


def nested_call_error() -> RuntimeError:
    return RuntimeError(
        "This collective call was made while the same thread is inside another, as happens in a signal handler. "
        "The two could wait for each other. Let the handler set a flag or call `request_stop()`, and make the call "
        "in the training loop."
    )
