"""Process-wide patches that serve several users at once."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

User = TypeVar("User")


class SharedPatches(Generic[User]):
    """Installed for the first user, and undone after the last."""

    def __init__(self) -> None:
        # The latest comes first.
        self.users: list[User] = []
        self._lock = threading.Lock()
        self._installed = contextlib.ExitStack()

    @contextlib.contextmanager
    def used_by(self, user: User, install: Callable[[contextlib.ExitStack], None]) -> Iterator[None]:
        """Blocks may end in any order."""
        with self._lock:
            if not self.users:
                install(self._installed)
            self.users.insert(0, user)
        try:
            yield
        finally:
            with self._lock:
                self.users.remove(user)
                if not self.users:
                    self._installed.close()
