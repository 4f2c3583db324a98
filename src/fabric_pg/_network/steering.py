"""Giving our devices to the Gloo groups that torch makes, whose `pg_options` it ignores."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from fabric_pg import _compat
from fabric_pg._compat import GlooRequest

# Returns whether it has built the backend.
Steer = Callable[[GlooRequest], bool]

# Process-wide, like the constructor. The latest comes first.
_lock = threading.Lock()
_steers: list[Steer] = []
_wrap = contextlib.ExitStack()


@contextlib.contextmanager
def steering_gloo(steer: Steer) -> Iterator[None]:
    with _lock:
        if not _steers:
            _wrap.enter_context(_compat.intercepting_gloo(lambda request: any(it(request) for it in list(_steers))))
        _steers.insert(0, steer)
    try:
        yield
    finally:
        with _lock:
            _steers.remove(steer)
            if not _steers:
                _wrap.close()
