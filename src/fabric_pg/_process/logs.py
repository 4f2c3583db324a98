"""The package's logger, and a guard that keeps an error in diagnostics from harming the job."""

import contextlib
import logging
from collections.abc import Iterator

from torch.distributed import DistNetworkError

log = logging.getLogger("fabric_pg")

_logged: set[str] = set()


@contextlib.contextmanager
def logging_errors(activity: str) -> Iterator[None]:
    """An exception ends the block alone. That of each `activity` is logged once in a process."""
    try:
        yield
    except DistNetworkError:
        # That is the loss of the store, and no error of ours.
        raise
    except Exception as error:
        log_once(activity, error)


def log_once(activity: str, error: Exception) -> None:
    if activity not in _logged:
        _logged.add(activity)
        # A filter or handler of the log may be what has raised.
        with contextlib.suppress(Exception):
            log.warning("fabric_pg has failed to %s. This is logged only once.", activity, exc_info=error)
