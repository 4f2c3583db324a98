"""Telling the job how a stretch of the user's code has ended."""

from fabric_pg._control.process_exit import is_failure
from fabric_pg._control.symptoms import fail_because_of
from fabric_pg._lightning.attachable import Attachable


def report(collective: Attachable, error: BaseException | None, close: bool, is_done: bool = False) -> None:
    """If `error` is only torch's word for a peer's fault, this raises the job's cause in its place.

    `is_done` says that the program has ended with that stretch.
    """
    session = collective._session
    if session is None or not session.is_open:
        return
    try:
        if error is not None and is_failure(error):
            cause = fail_because_of(session.job, error)
            session.job.is_reported = True
            if cause is not None:
                raise cause from error
    finally:
        if close:
            session.close(is_done=is_done)
