"""Which network transport and interfaces Gloo uses."""

import os
import sys
from typing import Any

from fabric_pg import _compat
from fabric_pg._compat import GlooDevice

_TRANSPORTS = ("auto", "tcp")


def as_transport(value: Any) -> str:
    if not isinstance(value, str) or value.lower() not in _TRANSPORTS:
        raise ValueError(f"`transport` must be one of {_TRANSPORTS}, not {value!r}.")
    return value.lower()


def resolve_transport(asked: str) -> str:
    """The transport that torch will give. It takes no argument for it, only the variable."""
    given = os.environ.get("GLOO_DEVICE_TRANSPORT", "").lower() or ("tcp" if sys.platform == "linux" else "uv")
    if asked not in ("auto", given):
        raise ValueError(
            f"`transport` is {asked!r}, but Gloo uses {given!r} in this process. "
            f"Set GLOO_DEVICE_TRANSPORT={asked.upper()}, or leave `transport` out."
        )
    return given


def open_devices() -> list[GlooDevice]:
    """One device for each interface in `GLOO_SOCKET_IFNAME`, as torch does for its own groups."""
    interfaces = [name for name in os.environ.get("GLOO_SOCKET_IFNAME", "").split(",") if name]
    return [_compat.new_gloo_device(name) for name in interfaces] or [_compat.new_gloo_device(None)]
