"""Keeps a rank's forked children, such as DataLoader workers, from freeing what they have inherited."""

import functools
import gc
import os


@functools.cache
def freeze_heap_in_children() -> None:
    """A closed job leaves cycles with process groups, stores and pinned memory. Their destructors crash in a child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=gc.freeze)
