"""A job's channels on one rank."""

from collections.abc import Callable, Mapping, Sequence

from fabric_pg._c10d.backends import Backend
from fabric_pg._transports.check import digest
from fabric_pg._transports.p2p.channel import FAREWELL, Channel
from fabric_pg._transports.p2p.mailbox import HEADER, Mailbox
from fabric_pg._transports.p2p.progress import Progress
from fabric_pg._transports.shm import native

_MOST_CLOSED = 1024


class Switchboard:
    """Hands each frame to its channel."""

    def __init__(
        self,
        rank: int,
        dial: Callable[[int], None],
        on_error: Callable[[Exception], None],
        link: "native.Link | None",
        neighbours: Mapping[int, int],
    ) -> None:
        """`on_error` gets what no caller is there to raise. `Mailbox` explains the others."""
        self.mailbox = Mailbox(dial, self._deliver, link, neighbours)
        self._progress = Progress(self.mailbox, on_error)
        self._rank = rank
        self._channels: dict[int, Channel] = {}
        # The latest that have closed, with their members.
        self._closed: dict[int, Sequence[int]] = {}

    def open_channel(self, key: str, ranks: Sequence[int]) -> Channel:
        """All members know the group by `key`."""
        channel = self.mailbox.under_lock(self._channel, digest(key))
        channel.open(ranks, self._rank)
        return channel

    def connect(self, rank: int, backend: Backend | str) -> None:
        """With a backend of the two ranks, or with why there is none."""
        self.mailbox.under_lock(self._connect, rank, backend)

    def close(self) -> None:
        self.mailbox.close()
        self._progress.join()
        self._channels.clear()

    def _channel(self, id_: int) -> Channel:
        if (channel := self._channels.get(id_)) is None:
            channel = self._channels[id_] = Channel(self.mailbox, self._progress, id_, self._on_close)
        return channel

    def _connect(self, rank: int, backend: Backend | str) -> None:
        self.mailbox.connect(rank, backend)
        for id_ in [id_ for id_, ranks in self._closed.items() if rank in ranks]:
            self._say_farewell(rank, id_)

    def _on_close(self, channel: Channel) -> None:
        if not self.mailbox.is_closed:
            self.mailbox.under_lock(self._forget, channel)
            # In a job that sends no messages, the farewells of others would pile up.
            self.mailbox.drain()

    def _forget(self, channel: Channel) -> None:
        """The wires stay, so a member that still waits for this rank must be told."""
        if self._channels.pop(channel.id, None) is None:
            return
        self._closed[channel.id] = channel.ranks
        if len(self._closed) > _MOST_CLOSED:
            del self._closed[next(iter(self._closed))]
        for rank in filter(self.mailbox.find, channel.ranks):
            self._say_farewell(rank, channel.id)

    def _deliver(self, sender: int, frame: bytearray) -> None:
        kind, tag, id_, number, label = HEADER.unpack_from(frame)
        if id_ not in self._closed:
            self._channel(id_).deliver(sender, kind, tag, number, label, frame)

    def _say_farewell(self, rank: int, id_: int) -> None:
        self.mailbox.wire_to(rank).send(HEADER.pack(FAREWELL, 0, id_, 0, 0))
