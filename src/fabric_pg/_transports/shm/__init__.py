"""The C module behind the shared-memory transport. The package works without it."""

import sys
from typing import TYPE_CHECKING

WHY_MISSING = ""

if TYPE_CHECKING:
    from fabric_pg._transports.shm import _native as native
else:
    try:
        import fabric_pg._transports.shm._native as native
    except ModuleNotFoundError:
        native = None
        WHY_MISSING = (
            "fabric-pg was installed without its C module. Install it again with a C compiler and Python's headers"
            if sys.platform == "linux"
            else "it needs Linux"
        )
    except ImportError as error:
        native, WHY_MISSING = None, f"fabric-pg's C module does not load: {error}"

__all__ = ["WHY_MISSING", "native"]
