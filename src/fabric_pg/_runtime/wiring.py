"""The connections of one generation that all its groups share, and the transports that are made of them."""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch.distributed import Store

from fabric_pg._comm.members import Members
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.store import LEFT
from fabric_pg._control.summons import GRACE_SECONDS, Summons
from fabric_pg._control.waiting import FailOnError
from fabric_pg._errors import CollectiveError, GroupClosedError
from fabric_pg._network.shared_memory import Exchange, SharedMemory
from fabric_pg._process.clock import Deadline
from fabric_pg._process.limits import resource_limit_hit
from fabric_pg._process.logs import log
from fabric_pg._process.threads import Task
from fabric_pg._runtime.backend_factory import BackendFactory
from fabric_pg._transports.local import LocalTransport
from fabric_pg._transports.p2p.channel import Channel
from fabric_pg._transports.p2p.switchboard import Switchboard
from fabric_pg._transports.protocol import Transport
from fabric_pg._transports.shm.transport import ShmTransport
from fabric_pg._transports.tree.transport import TreeTransport
from fabric_pg._transports.tree.two_levels import TwoLevels

_TOPIC = "wire"
_LOOK_SECONDS = 0.25
_JOIN_SECONDS = 0.5


class Wiring:
    """Pipes to the ranks of this host, and a Gloo connection to each other rank that this one has had to talk to."""

    def __init__(
        self,
        control: ControlPlane,
        summons: Summons,
        backends: BackendFactory,
        memory: SharedMemory,
        exchange: Exchange,
        is_checked: bool,
    ) -> None:
        """Every rank of the job calls this, and `exchange` is among all."""
        self._control = control
        self._summons = summons
        self._backends = backends
        self._memory = memory
        self._is_checked = is_checked
        self._dialling: set[Task[None]] = set()
        self._switchboard = Switchboard(control.rank, self._dial, control.fail_with, *memory.connect_hosts(exchange))
        summons.answer(_TOPIC, self._answer)

    def open_channel(self, members: Members, key: str) -> Channel:
        return self._switchboard.open_channel(key, members.ranks)

    def share_memory(self, members: Members, key: str, exchange: Exchange) -> ShmTransport | TwoLevels | None:
        """Every member calls this: the group's transport if it is on one host, and else the first of its two levels."""
        memory, hosts = self._memory, self._memory.hosts_of(members.ranks)
        local = [members.ranks[member] for member in next(host for host in hosts if members.index in host)]
        link, problem = memory.attach(key, local, exchange) if len(hosts) < members.size else (None, "")
        if obstacle := memory.why_not(members.ranks) or problem:
            if memory.is_required_by(members.ranks):
                if link is not None:
                    link.close()
                raise ValueError(
                    f"`transport` is 'shm', but group {members.name!r} cannot share memory: {obstacle}. Use 'auto'."
                )
            log.debug("Group %r does not share memory: %s.", members.name, obstacle)
        if problem or len(hosts) == members.size:
            return None
        index = local.index(self._control.rank)
        if link is not None and len(hosts) == 1:
            return ShmTransport(link, local, index, self._is_checked)
        on_host: Transport = LocalTransport() if link is None else ShmTransport(link, local, index, is_checked=False)
        leaders = Members.seen_by(self._control.rank, members.name, tuple(members.ranks[host[0]] for host in hosts))
        return TwoLevels(members.index, hosts, on_host, self._backends.new_mesh(leaders, f"{key}/leaders"))

    def new_tree(self, members: Members, key: str, channel: Channel, two_levels: TwoLevels | None) -> TreeTransport:
        mesh, hosts = self._backends.new_mesh(members, f"{key}/calls"), self._memory.hosts_of(members.ranks)
        return TreeTransport(self._backends.transport_name, channel, hosts, self._is_checked, mesh, two_levels)

    def connected_ranks(self) -> list[int]:
        return self._switchboard.mailbox.ranks()

    def abort(self) -> None:
        self._switchboard.mailbox.abort()

    def stop(self) -> None:
        """The groups that close from here on need not tell their members."""
        self._summons.forget(_TOPIC)
        self._switchboard.mailbox.stop()

    def close(self) -> None:
        """May block, so call it on a spare thread."""
        for task in list(self._dialling):
            task.poll(_JOIN_SECONDS)
        self._switchboard.close()

    def _answer(self, caller: int) -> None:
        """The store worker must not wait for the mailbox's lock."""

        def connect() -> None:
            with FailOnError(self._control):
                self._switchboard.mailbox.connect_to([caller])

        Task("connect", connect)

    def _dial(self, rank: int) -> None:
        self._dialling = {task for task in self._dialling if not task.poll(0)}
        self._dialling.add(Task("connect", functools.partial(self._connect, rank)))

    def _connect(self, rank: int) -> None:
        control = self._control
        try:
            store = _PairStore(control, rank, functools.partial(self._summons.send, _TOPIC, [rank]))
            self._switchboard.connect(rank, self._backends.new_pair(store, rank))
        except Exception as error:
            is_of_network = isinstance(error, RuntimeError | ConnectionError) and resource_limit_hit(error) is None
            if not (is_of_network or isinstance(error, CollectiveError | GroupClosedError)):
                control.fail_with(error)
            self._switchboard.connect(rank, str(error))


class _PairStore(Store):
    """Where Gloo swaps the addresses of two ranks. It needs no connection of its own, and a failure ends its wait."""

    def __init__(self, control: ControlPlane, peer: int, summon: Callable[[], None]) -> None:
        super().__init__()
        self._control = control
        self._peer = peer
        self._summon = summon
        self._prefix = "wire/{}-{}/".format(*sorted((control.rank, peer)))
        self._values: dict[str, str] = {}

    def set(self, key: str, value: Any) -> None:
        self._values[key] = text = bytes(value).hex()
        self._control.request(lambda store: store.put(self._prefix + key, text))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return bytes.fromhex(self._values[key])

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        control = self._control
        for key in keys:
            if key in self._values or Deadline(GRACE_SECONDS).poll_until(functools.partial(self._fetch, key)):
                continue
            self._summon()
            while not Deadline(_LOOK_SECONDS).poll_until(functools.partial(self._fetch, key)):
                if control.request(lambda store: store.beats([self._peer])).get(self._peer) == LEFT:
                    raise ConnectionError(f"rank {self._peer} has left")

    def _fetch(self, key: str) -> bool:
        if (text := self._control.request(lambda store: store.get(self._prefix + key))) is not None:
            self._values[key] = text
        return text is not None
