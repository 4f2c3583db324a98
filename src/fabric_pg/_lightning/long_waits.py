"""`rank_zero_first` and `prepare_data`, with our barrier in place of Lightning's.

Lightning's makes a new Gloo group, with a timeout of 10,000 days. No abort reaches a rank that waits for the others
to join that group. And an exception in the block first meets a barrier, so it cannot leave.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from typing_extensions import Self

from fabric_pg._lightning.attachable import Attachable
from fabric_pg._lightning.hook import Hook, name_swapped
from fabric_pg._lightning.reporting import report
from fabric_pg._session import Session


class _EndlessBarrier:
    def __init__(self, collective: Attachable, op: str) -> None:
        self._collective = collective
        self._op = op

    def __call__(self) -> None:
        assert self._collective._session is not None
        self._collective._session.wait_for_all(self._op)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self()
        else:
            report(self._collective, error, close=False)


class _OnOurBarrier(Hook):
    def _our_barrier(self) -> contextlib.AbstractContextManager[None]:
        session = self._collective._session
        module = next(it for it in reversed(type(self._target).__mro__) if self._name in vars(it)).__module__
        if not hasattr(sys.modules[module], "_InfiniteBarrier") or session is None or not self._can_replace(session):
            return contextlib.nullcontext()
        return name_swapped(module, "_InfiniteBarrier", lambda: _EndlessBarrier(self._collective, self._name))

    @staticmethod
    def _can_replace(session: Session) -> bool:
        return session.job.size > 1 and session.has_gloo and (session.is_open or session.job.failure is not None)


class RankZeroFirst(_OnOurBarrier):
    @contextlib.contextmanager
    def __call__(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        with contextlib.ExitStack() as block:
            with self._our_barrier():
                block.enter_context(self._original(*args, **kwargs))
            yield


class PrepareData(_OnOurBarrier):
    def __call__(self) -> None:
        with self._our_barrier():
            self._original()
