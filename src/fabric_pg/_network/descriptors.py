"""Room for a socket to every rank. Gloo aborts the process when it runs out."""

import contextlib
import sys

# For the program's own files.
_SPARE = 128
# Two backends for the world and for each of a few groups.
_MESHES = 8


def require_descriptors(peers: int) -> None:
    """Raises the process's soft limit if the job may come near it."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= (wanted := _MESHES * peers + _SPARE):
        return
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard)
        )
    if (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < 2 * peers + _SPARE:
        raise ValueError(
            f"Gloo needs about {2 * peers} sockets, and `ulimit -n` is {limit}. Raise it, or connect with `lazy_init`."
        )
