"""The sessions of one collective, one after the other: how each is opened, at a launch or by a recovery."""

import contextlib
import sys
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import torch
import torch.distributed as dist
from torch.distributed import Store

from fabric_pg import _lightning, _site
from fabric_pg._compat import GlooRequest
from fabric_pg._recovery.succession import Recovery, Succession, lineage_of
from fabric_pg._scope import Scope, State
from fabric_pg._session import Session
from fabric_pg._settings import WORLD, Settings
from fabric_pg._site import Site


class Lifetime(_lightning.Attachable):
    """The private half of `TorchCollective`."""

    def _begin(self, settings: Settings, scope: Scope) -> None:
        self._settings = settings
        self._scope = scope
        self._session = None
        self._lineage = None
        self._recovery_timeouts = []
        self._is_terminating = False
        self._has_unwound, self._seen_error = False, None
        self._lease = scope.lease()
        self._strategies = weakref.WeakSet()
        self._own_group = WORLD
        self._is_attached = False
        self._sole_device: torch.device | None = None
        self._opening = threading.RLock()

    @abstractmethod
    def _use_group(self, name: str) -> None:
        """Run the collective's own operations on this group."""

    @contextlib.contextmanager
    def _expecting_recovery(self, timeout: float) -> Iterator[None]:
        self._recovery_timeouts.append(timeout)
        try:
            yield
        finally:
            self._recovery_timeouts.remove(timeout)

    def _can_recover(self) -> bool:
        """Not before the ranks have met, nor after an orderly end."""
        if (session := self._session) is None or not (session.is_open or session.job.failure):
            return False
        return self._lineage is not None or bool(session.launch.standby_addresses)

    def _recover(
        self, min_ranks: int, timeout: float, names: Collection[str] | None = None, may_stop: bool = False
    ) -> Recovery | None:
        """`names` limits the groups that are opened again. With `may_stop`, a requested stop gives None."""
        self._scope.acting()
        if (session := self._session) is not None:
            session.job.require_own_process()
        if session is None or not self._can_recover():
            raise self._scope.not_open()
        with self._opening, self._expecting_recovery(timeout), contextlib.ExitStack() as undo:
            self._lineage, own_group = self._lineage or lineage_of(session), self._own_group
            # Even if this fails: calls that were meant for a part of the ranks must never go to all.
            undo.callback(self._use_group, own_group if names is None or own_group in names else WORLD)
            succession = Succession(session, self._settings, self._scope, self._lineage, self._take_session)
            recovery = succession.run(
                sys.exc_info()[1],
                min_ranks,
                timeout,
                names,
                lambda: may_stop and (self._scope.is_stop_requested or self._is_terminating),
            )
        if recovery is not None:
            _lightning.forget_runs()
            for strategy in self._strategies:
                _lightning.renumber(self, strategy)
        return recovery

    def _take_session(self, session: Session) -> None:
        self._use_group(WORLD)
        self._session = session

    def _open(self, site: Site, begin: Callable[[Session], None] = Session.open) -> None:
        self._scope.is_stop_requested &= self._session is None
        lineage, last, settings = self._lineage, self._session, self._settings
        binding = last and last.launch.binding
        if lineage and binding and site.default_group == "borrowed" and lineage.default_group() is dist.group.WORLD:
            # It runs on what a recovery has left of the job.
            site, settings = replace(site, heritage=lineage.heritage(binding, False)), lineage.adapt(settings)
        else:
            self._lineage = None
        self._take_session(session := Session(settings, self._scope, site.for_this_attempt(settings.warn_after)))
        try:
            begin(session)
        except BaseException:
            if self._scope.state is State.NEW:
                self._session = None
            raise

    def _attach(self, sole_device: torch.device | None) -> None:
        self._is_attached, self._sole_device, self._scope.origin = True, sole_device, None

    def _meet_early(self, device: torch.device, store: Store, rank: int, size: int, seconds: float) -> Store:
        if self._is_open():
            return store
        self._open(_site.after_rendezvous(store, rank, size, self._settings.timeout or seconds, device), Session.meet)
        assert self._session is not None
        return self._session.site.store or store

    def _open_early(self, device: torch.device, request: GlooRequest) -> bool:
        if dist.is_initialized():
            return False
        if not self._is_open():
            # The strategy has brought a store of its own.
            timeout = self._settings.timeout or request.seconds
            self._open(
                _site.ahead_of_default_group(request.store, request.rank, request.size, timeout, device), Session.meet
            )
        assert self._session is not None
        return self._session.build_default_gloo(request)

    def _open_attached(self, device: torch.device, alone: bool) -> None:
        backend, timeout = self._settings.backend, self._settings.timeout
        site = (_site.on_one_device if alone else _site.on_default_group)(backend, timeout, device)
        with self._opening:
            if self._session is None or not self._session.is_open:
                self._open(site)
            else:
                self._session.continue_on(site)
