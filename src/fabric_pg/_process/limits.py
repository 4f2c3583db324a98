"""The process's limits on file descriptors and threads. Gloo aborts the process when it meets either."""

import contextlib
import errno
import math
import sys
import threading
from pathlib import Path

import psutil

from fabric_pg._process.threads import Task
from fabric_pg._text import text_of

if sys.platform != "win32":
    import resource

# For the program's own files.
_SPARE = 128
# The world and a few groups may each come to have a mesh and a process group.
_MESHES = 8
# Beside its sockets, a backend may open a device and a connection to the store.
_OVERHEAD = 12
_NO_DESCRIPTOR = "Too many open files"
_NO_THREAD = "can't start new thread"


def require_descriptors(peers: int) -> None:
    """For a whole job. Raises the process's soft limit if the job may come near it."""
    if (limit := _raise_descriptor_limit(_MESHES * peers + _SPARE)) < 2 * peers + _SPARE:
        raise ValueError(
            f"Gloo needs about {2 * peers} sockets beside {_SPARE} descriptors for the program, and `ulimit -n` is "
            f"{limit}. Raise it, or connect with `lazy_init`."
        )


def require_resources(rank: int, sockets: int, threads: int) -> None:
    """Call it before native code opens so many. Raises the soft limit of descriptors if they would not fit."""
    try:
        needed = _count_descriptors() + sockets + _OVERHEAD
        if _descriptor_limit() < needed and _raise_descriptor_limit(needed + _SPARE) < needed:
            raise OSError(errno.EMFILE, _NO_DESCRIPTOR)
        _try_threads(threads)
    except (OSError, RuntimeError) as error:
        if (shortage := resource_limit_hit(error)) is None:
            raise
        raise OSError(f"Rank {rank} {shortage} ({error})") from None


def resource_limit_hit(error: BaseException) -> str | None:
    """What to say of a rank whose `error` comes from one of the limits."""
    text = text_of(error) if isinstance(error, OSError | RuntimeError) else ""
    if _NO_DESCRIPTOR in text:
        return (
            f"has run out of file descriptors: `ulimit -n` is {_descriptor_limit()}. "
            "Raise it, destroy the groups that are no longer used, or connect with `lazy_init`."
        )
    return no_thread() if _NO_THREAD in text else None


def no_thread() -> str:
    return f"cannot start another thread. Raise the limit that it has met: {_list_thread_limits()}."


def _count_descriptors() -> float:
    if sys.platform == "win32":
        return 0
    try:
        return psutil.Process().num_fds()
    except (OSError, psutil.Error):
        # Counting takes one.
        return _descriptor_limit() if _descriptor_limit() < math.inf else 0


def _descriptor_limit() -> float:
    soft = -1 if sys.platform == "win32" else resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return math.inf if soft < 0 else soft


def _raise_descriptor_limit(wanted: float) -> float:
    if _descriptor_limit() < wanted:
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (int(wanted if hard < 0 else min(wanted, hard)), hard))
    return _descriptor_limit()


def _try_threads(count: int) -> None:
    """Several limits apply, and some are shared with other processes, so only trying tells."""
    done, tasks = threading.Event(), []
    try:
        for _ in range(count):
            tasks.append(Task("probe", done.wait))
    finally:
        done.set()
        for task in tasks:
            task.poll(threading.TIMEOUT_MAX)


def _list_thread_limits() -> str:
    limits = []
    if sys.platform != "win32":
        for flag, kind, unit in (("-u", resource.RLIMIT_NPROC, 1), ("-v", resource.RLIMIT_AS, 1024)):
            soft = resource.getrlimit(kind)[0]
            limits.append(f"`ulimit {flag}` is {'unlimited' if soft < 0 else soft // unit}")
    try:
        limits.append(f"the container's `pids.max` is {Path('/sys/fs/cgroup/pids.max').read_text().strip()}")
    except OSError:
        limits.append("its cgroup may have a `pids.max`")
    return ", ".join(limits)
