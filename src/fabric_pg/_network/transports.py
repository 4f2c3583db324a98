"""Gloo's transports: which exist, which this torch has, and which this process uses."""

import functools
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass

from fabric_pg._c10d.backends import HAS_LAZY_GLOO, library_exports, probe_gloo_transport
from fabric_pg._compat import TORCH_VERSION
from fabric_pg._network import tls
from fabric_pg._process.environment import environment_set
from fabric_pg._transports.shm import WHY_MISSING

VARIABLE = "GLOO_DEVICE_TRANSPORT"
# Ours. It takes the place of Gloo's for the collectives of a group on one host.
SHM = "shm"
# torch's names for the default of each platform.
_PLATFORMS = {"linux": "tcp", "apple": "uv", "win32": "uv"}
DEFAULT = "tcp" if sys.platform == "linux" else "uv"


@dataclass(frozen=True)
class Kind:
    """One of Gloo's transports."""

    name: str
    # The vtable of its device class, which torch's library exports only if it was built with the transport.
    symbol: str
    # From the error with which its factory answers a request for a lazy device on no interface.
    answer: str
    can_be_lazy: bool = False
    # Otherwise an interface is an InfiniBand device, and ranks have no addresses to compare.
    uses_ip: bool = True
    # Raises for settings that cannot work. The second runs once the process is committed to the transport.
    require_settings: Callable[[], None] = lambda: None
    require_proof: Callable[[], None] = lambda: None


KINDS = {
    kind.name: kind
    for kind in (
        Kind("tcp", "_ZTVN4gloo9transport3tcp6DeviceE", "Unable to find address", can_be_lazy=True),
        Kind(
            "tcp_tls",
            "_ZTVN4gloo9transport3tcp3tls6DeviceE",
            "TCP_TLS transport does not",
            require_settings=tls.require_files,
            require_proof=tls.require_handshakes,
        ),
        Kind("uv", "_ZTVN4gloo9transport2uv6DeviceE", "UV transport does not"),
        Kind("ibverbs", "_ZTVN4gloo9transport7ibverbs6DeviceE", "transport does not support lazy", uses_ip=False),
    )
}
NAMES = (SHM, *KINDS)

# Process-wide, because torch reads its variable once, when it makes its first Gloo device.
_lock = threading.Lock()
_claimed: list[str] = []


@functools.cache
def is_built(name: str) -> bool:
    """Asking torch itself would commit the process, even to a transport that it lacks."""
    if name == SHM:
        return not WHY_MISSING
    # A library that hides even the default's symbol tells nothing, and torch will have the last word.
    return library_exports(KINDS[name].symbol) or not library_exports(KINDS[DEFAULT].symbol) or name == DEFAULT


def require_built(name: str, source: str) -> None:
    if name == SHM and WHY_MISSING:
        raise ValueError(f"{source} asks for 'shm', but {WHY_MISSING}. This torch has {_list_built()}.")
    if not is_built(name):
        raise ValueError(
            f"{source} asks for {name!r}, but torch {TORCH_VERSION} was built without that transport. "
            f"It has {_list_built()}."
        )


def named_by_variable() -> str | None:
    if not (value := os.environ.get(VARIABLE, "").strip()):
        return None
    if (name := _PLATFORMS.get(value.lower(), value.lower())) not in KINDS:
        raise ValueError(f"{VARIABLE}={value} names no transport. This torch has {_list_built()}.")
    return name


def variable_asks_for_tls() -> bool:
    return "tls" in os.environ.get(VARIABLE, "").lower()


def claim(name: str | None, source: str) -> Kind:
    """Commit this process to a transport. None takes the one that it has, or else the platform's own."""
    if name is not None:
        require_built(name, source)
        KINDS[name].require_settings()
    with _lock:
        with environment_set({VARIABLE: name and name.upper()}):
            answer = probe_gloo_transport()
        if "unsupported gloo device" in answer:
            raise ValueError(
                f"Gloo was first used in this process with a {VARIABLE} that torch lacks, and torch reads it only "
                f"once. Start a new process. This torch has {_list_built()}."
            )
        if not _claimed:
            told = (kind.name for kind in KINDS.values() if HAS_LAZY_GLOO and kind.answer in answer)
            _claimed.append(next(told, name or DEFAULT))
        kind = KINDS[_claimed[0]]
        if name not in (None, kind.name):
            raise ValueError(
                f"{source} asks for {name!r}, but this process already uses Gloo over {kind.name!r}, and torch allows "
                f"one transport in a process. Open the collective before any other Gloo group, or set "
                f"{VARIABLE}={str(name).upper()} for the whole program. This torch has {_list_built()}."
            )
        kind.require_proof()
    return kind


def _list_built() -> str:
    return ", ".join(repr(name) for name in KINDS if is_built(name))
