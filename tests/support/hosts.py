"""Hosts made of network namespaces, on a switch of their own. Nothing here touches the machine's real network.

Each has its own name and /dev/shm. As on Debian, its name leads to 127.0.1.1 on itself. Its `eth0` has 10.7.0.N and
fd07::N, its `aux0` has 10.6.N.1 with a gateway that drops everything, and its `docker0` has 172.17.0.1.
"""

import contextlib
import ctypes
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import DEADLINE, endings_of_processes
from running import fresh_python

NAMES = "abcdefgh"
PORT = 29500
_NEW_MOUNTS, _NEW_NAME, _NETWORK = 0x20000, 0x4000000, 0x40000000
_BIND, _RECURSIVELY_PRIVATE = 0x1000, 0x44000
_libc = ctypes.CDLL(None, use_errno=True)


def why_no_cluster():
    if sys.platform != "linux" or os.geteuid() != 0:
        return "network namespaces need Linux and root"
    if not (shutil.which("ip") and shutil.which("nft")):
        return "needs iproute2 and nftables"
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        return "this container may not make namespaces"
    return None


def address_of(host, family=4):
    number = NAMES.index(host) + 1
    return f"10.7.0.{number}" if family == 4 else f"fd07::{number}"


def _run(*command, script=None):
    done = subprocess.run(command, input=script, text=True, capture_output=True, timeout=30)
    assert done.returncode == 0, f"{command}: {done.stderr}"


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Cluster:
    def __init__(self, folder, count=3):
        self.folder = folder
        self._names = NAMES[:count]
        self._prefix = f"fabric-pg-{uuid.uuid4().hex[:8]}-"
        self._undo = contextlib.ExitStack()

    def __enter__(self):
        with self._undo:
            self._memory = Path(self._undo.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
            for name in ("switch", *self._names):
                _run("ip", "netns", "add", self._prefix + name)
                self._undo.callback(_run, "ip", "netns", "delete", self._prefix + name)
            self.ip("switch", "link add lan up type bridge mcast_snooping 0")
            for host in self._names:
                self._plug_in(host)
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    def ip(self, host, *lines):
        _run("ip", "-n", self._prefix + host, "-batch", "-", script="\n".join(lines))

    def on(self, host, *command, script=None):
        _run("ip", "netns", "exec", self._prefix + host, *command, script=script)

    def filter(self, host, *rules):
        """Apply nftables rules to what `host` receives and sends, except on loopback."""
        chains = (
            f'chain {hook} {{ type filter hook {hook} priority 0; {side} "lo" accept; {"; ".join(rules)}; }}'
            for hook, side in (("input", "iifname"), ("output", "oifname"))
        )
        self.on(host, "nft", "-f", "-", script="table inet faults {\n" + "\n".join(chains) + "\n}\n")

    def leave_only_the_store(self, host, verdict="drop", network="10.0.0.0/8"):
        self.filter(host, f"tcp dport {PORT} accept", f"tcp sport {PORT} accept", f"ip daddr {network} {verdict}")

    def enter(self, host):
        """Move this process, which must have one thread, to `host`."""
        with open(f"/run/netns/{self._prefix}{host}") as network:
            _check(_libc.setns(network.fileno(), _NETWORK))
        _check(_libc.unshare(_NEW_MOUNTS | _NEW_NAME))
        _check(_libc.mount(None, b"/", None, _RECURSIVELY_PRIVATE, None))
        for source, target in ((self.folder / f"hosts-{host}", b"/etc/hosts"), (self._memory / host, b"/dev/shm")):
            _check(_libc.mount(bytes(source), target, None, _BIND, None))
        socket.sethostname(host)

    def mute_dns(self):
        """After `enter`. Returns the socket of this host's only name server, which never answers."""
        (settings := self.folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        _check(_libc.mount(bytes(settings), b"/etc/resolv.conf", None, _BIND, None))
        server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        server.bind(("127.0.0.1", 53))
        return server

    def endings(self, fn, layout, main="a", deadline=DEADLINE):
        """Call `fn(rank)` in forked processes. `layout` has the host of each rank, such as "aabb"."""

        def on_host(rank):
            self.enter(layout[rank])
            os.environ.pop("GLOO_SOCKET_IFNAME", None)
            os.environ.update(MASTER_ADDR=main, MASTER_PORT=str(PORT), NODE_RANK=str(NAMES.index(layout[rank])))
            os.environ["LOCAL_RANK"] = str(layout[:rank].count(layout[rank]))
            return fn(rank)

        return endings_of_processes(on_host, len(layout), deadline)

    def programs(self, commands, **environment):
        """Run Python on each host of `{host: (arguments, variables)}`, all at once."""

        def run(host):
            arguments, own = commands[host]
            variables = {"GLOO_SOCKET_IFNAME": None, "MASTER_PORT": str(PORT), **environment, **own}
            return fresh_python(*arguments, cwd=self.folder, prepare=lambda: self.enter(host), **variables)

        with ThreadPoolExecutor(len(commands)) as pool:
            return list(pool.map(run, commands))

    def _plug_in(self, host):
        number = NAMES.index(host) + 1
        self.ip("switch", f"link add {host}0 up master lan type veth peer name eth0 netns {self._prefix}{host}")
        self.ip(
            host,
            "link set lo up",
            "link add docker0 up type veth peer name container",
            "link set container up",
            "address add 172.17.0.1/16 dev docker0",
            f"address add {address_of(host)}/24 dev eth0",
            f"address add {address_of(host, 6)}/64 dev eth0 nodad",
            "link set eth0 up",
            "link add aux0 up type veth peer name gateway",
            "link set gateway up",
            f"address add 10.6.{number}.1/24 dev aux0",
            f"neighbour add 10.6.{number}.254 lladdr 02:00:00:00:00:01 dev aux0",
            f"route add default via 10.6.{number}.254",
        )
        lines = [f"{'127.0.1.1' if other == host else address_of(other)} {other}" for other in self._names]
        (self.folder / f"hosts-{host}").write_text("\n".join(["127.0.0.1 localhost", *lines, ""]))
        (self._memory / host).mkdir()
