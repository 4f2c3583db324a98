"""What a running job keeps open for its spares, and for processes that are started again."""

import contextlib
import math
import threading
from collections.abc import Callable
from datetime import timedelta

from torch.distributed import Store, TCPStore

from fabric_pg._control.store import INVITATION_KEY, ControlStore
from fabric_pg._elastic.invitation import Invitation
from fabric_pg._elastic.membership import Membership
from fabric_pg._elastic.standby_store import Leader, Notice, Refusal, connect_to_store
from fabric_pg._network.ports import Address
from fabric_pg._process import clock
from fabric_pg._process.clock import Deadline
from fabric_pg._process.threads import Task

_PAUSE = 0.1
# A spare that has been silent for longer is not worth a restart.
_SILENCE_SECONDS = 1.0
_FAREWELL_SECONDS = 3.0
_STOP_SECONDS = 0.2


class Reception:
    """One rank's part, which lasts through recoveries. Most ranks have none, and a job at full strength runs no thread.

    Spares report to the standby store of rank 0. Rank 0 and the first rank on the main host keep an invitation at the
    main address, where the second also serves a store if nobody else does.
    """

    def __init__(self) -> None:
        # On rank 0: the spares that answer now.
        self.waiting: list[int] = []
        self.takes_newcomers = True
        self._membership: Membership | None = None
        self._leader: Leader | None = None
        self._main_store: Store | None = None
        self._post: Callable[[], None] | None = None
        self._stopped = threading.Event()
        self._tasks: list[Task[None]] = []

    def invite_through(
        self, main_store: Store, membership: Membership, submit: Callable[[Callable[[ControlStore], None]], None]
    ) -> None:
        """On rank 0 of the first generation, whose store worker can do it. The store then outlives that generation."""

        def post() -> None:
            text = Invitation.to(membership, self.takes_newcomers).encode()
            submit(lambda store: store.post_invitation(text))

        self._main_store, self._post = main_store, post
        post()

    def open(self, membership: Membership, leader: Leader | None) -> None:
        """Once a generation is open. `leader` is this rank's standby store, if it has led the election."""
        self._stop()
        self._membership, self._leader, self._stopped = membership, leader, threading.Event()
        is_first, lost = membership.members[0] == membership.own_id, membership.former_members
        expects_spares = membership.has_use_for_spares and (self.takes_newcomers or bool(membership.spares))
        # A lost rank that is still alive may wake up and ask.
        if not (expects_spares or lost.difference(membership.processes.exited(lost))):
            self._stop()
        elif is_first and expects_spares:
            self._leader = leader or Leader(membership.own.address, membership.charter.token)
            self._leader.announce(Notice.of(membership, port=0))
            self._tasks.append(Task("reception", lambda: self._count_spares(self._stopped)))
        if membership.charter.main_address is not None and self.takes_newcomers:
            self._invite(membership, membership.charter.main_address, is_first)

    def pause(self) -> Leader | None:
        """For a recovery, whose election takes over the standby store. Closing that would alarm the spares' clients."""
        self._stopped.set()
        for task in self._tasks:
            task.poll(_STOP_SECONDS)
        if self._membership is not None:
            self._membership.note_spares(self.waiting)
        leader, self._leader, self._post, self._tasks, self.waiting = self._leader, None, None, [], []
        if leader is not None:
            leader.announce(leader.notice._replace(port=None, refusal=None))
        return leader

    def dismiss(self, failure: str | None = None) -> None:
        """End the spares: with 0, or with an error that quotes `failure`. No process joins after this."""
        membership, leader = self._membership, self._leader
        self.takes_newcomers = False
        if self._post is not None:
            self._post()
        if membership is None:
            return
        spares = membership.spares.union(self.waiting)
        if leader is not None and membership.has_use_for_spares and membership.members[0] == membership.own_id:
            refusal = Refusal("finished", []) if failure is None else Refusal("failed", [], failure)
            leader.announce(leader.notice._replace(refusal=refusal))
            expected = len(spares) - len(membership.processes.exited(spares))
            Deadline(_FAREWELL_SECONDS).poll_until(lambda: leader.count_readers_of_refusal() >= expected)
        self.waiting = []
        membership.forget_spares()

    def close(self, failure: str | None) -> None:
        self._post = None
        self.dismiss(failure)
        self._stop()
        self._membership = self._main_store = None

    def _stop(self) -> None:
        if (leader := self.pause()) is not None:
            leader.close()

    def _count_spares(self, stopped: threading.Event) -> None:
        leader = self._leader
        heard: dict[int, tuple[int, float]] = {}
        assert leader is not None
        while not clock.wait_for(stopped, _PAUSE) and self.takes_newcomers:
            for id_, beats in leader.beats_of_spares().items():
                # It may have left the count in an earlier generation.
                if heard.setdefault(id_, (beats, -math.inf))[0] != beats:
                    heard[id_] = (beats, clock.now())
            self.waiting = [id_ for id_, (_, at) in heard.items() if clock.now() - at < _SILENCE_SECONDS]

    def _invite(self, membership: Membership, address: Address, is_first: bool) -> None:
        main_host = membership.known[0].address.host
        on_main_host = [id_ for id_ in membership.members if membership.known[id_].address.host == main_host]
        may_serve, stopped = on_main_host[:1] == [membership.own_id], self._stopped
        texts = {is_open: Invitation.to(membership, is_open).encode() for is_open in (True, False)}

        def keep_posted() -> None:
            store, posted = None, None
            while not stopped.is_set():
                try:
                    store = store or self._reach(address, may_serve)
                    if posted != (text := texts[self.takes_newcomers]) or not store.check([INVITATION_KEY]):
                        store.set(INVITATION_KEY, posted := text)
                except (OSError, RuntimeError):
                    store = None
                clock.wait_for(stopped, 2 * _PAUSE)

        if is_first or may_serve:
            self._tasks.append(Task("reception", keep_posted))

    def _reach(self, address: Address, may_serve: bool) -> Store:
        if may_serve:
            # As torch does at launch. It shares the server if this process still has one there.
            with contextlib.suppress(RuntimeError):
                options = {"is_master": True, "wait_for_workers": False, "multi_tenant": True}
                self._main_store = store = TCPStore(*address, timeout=timedelta(seconds=5), **options)  # type: ignore[arg-type]
                return store
        return connect_to_store(address)
