"""The position of a Trainer in its training data, and the hook that keeps its global batches with fewer ranks."""

from collections.abc import Callable, Iterable
from typing import Any

from fabric_pg._lightning import loaders
from fabric_pg._lightning.hook import Hook
from fabric_pg._runtime.runtime import Runtime
from fabric_pg._state.batches import WEIGHT, Batches, Deal, shape_of, with_batches
from fabric_pg._state.parts import Part
from fabric_pg._state.saved import Saved
from fabric_pg._state.snapshot import Capture


class TrainingData(Part):
    """The loaders of one fit."""

    def __init__(self, runtime: Runtime, trainer: Any) -> None:
        self._runtime = runtime
        self._trainer = trainer
        # After `ckpt_path`, Lightning counts on in the epoch, but reads the loaders from their start.
        self._unread = 0
        self.has_restarted = False
        # The global ones of its loaders so far.
        self.batch_sizes: set[int] = set()

    @property
    def is_essential(self) -> bool:  # type: ignore[override]
        return any(map(loaders.is_stateful, self._loaders()))

    @property
    def survives_resizing(self) -> bool:
        return all(map(loaders.can_deal, self._loaders()))

    def process_loader(self, hook: Hook, loader: Any) -> Any:
        """Before the Trainer takes its length."""
        runtime, loader = self._runtime, hook.original(loader)
        if not (self._trainer.training and loaders.can_skip(loader)):
            return loader
        deal = None
        if loaders.can_deal(loader) and (place := self._trainer.distributed_sampler_kwargs):
            batches, replicas = loader.batch_sampler, place["num_replicas"]
            full = replicas * runtime.full_size // runtime.size
            shape = shape_of(batches, full)
            # The program may divide a global batch size by the number of ranks itself.
            alike = (size for size in self.batch_sizes if abs(batches.batch_size * replicas - size) < replicas)
            if replicas < full and shape.batch_size not in self.batch_sizes:
                shape = shape._replace(batch_size=next(alike, shape.batch_size))
            self.batch_sizes.add(shape.batch_size)
            # A sampler of the program's own may still have the ranks of the launch.
            deal = Deal(shape, replicas, place["rank"]) if batches.sampler.num_replicas in (full, replicas) else None
        return with_batches(loader, deal) if self.has_restarted else loader

    def restart(self, batch_sizes: Iterable[int] = ()) -> None:
        """A spare is told the `batch_sizes`."""
        self.has_restarted = True
        self.batch_sizes.update(batch_sizes)

    def begin_epoch(self) -> None:
        self._unread = self._batches_done()

    def skip_to_checkpoint(self) -> None:
        """For a restart from a file, which has the number of batches."""
        if (batches := self._batches_done()) and all(map(loaders.can_skip, self._loaders())):
            self._unread = 0
            self._go_to([loaders.position_of(one, self._within(one, batches), False) for one in self._loaders()], [])

    def end_batch(self) -> None:
        WEIGHT.set(1.0)
        for loader in self._loaders():
            loaders.note_resumed(loader)

    def weigh_next_batch(self) -> None:
        batch, samplers = (
            self._batches_done() - self._unread,
            (getattr(one, "batch_sampler", 0) for one in self._loaders()),
        )
        weights = [one.weight_of(batch % len(one)) for one in samplers if isinstance(one, Batches) and len(one)]
        if len(set(weights)) > 1:
            self._runtime.warn_once(
                "The loaders' batches do not divide alike among the ranks that are left. The loss is weighted by that "
                "of the first, so the samples of the others count a little unevenly."
            )
        WEIGHT.set(weights[0] if weights else 1.0)

    def save(self, capture: Capture) -> tuple[Any, Any]:
        batches = self._batches_done() - self._unread
        for loader in self._loaders():
            self._runtime.warn_once(loaders.why_not_kept(loader, is_resized=False))
        positions = [loaders.position_of(one, self._within(one, batches), True) for one in self._loaders()]
        # Of a stream without a length, the Trainer has read one batch ahead.
        ahead = getattr(self._trainer.fit_loop._data_fetcher, "batches", []) if self.is_essential else []
        validation = self._trainer.fit_loop.epoch_loop.val_loop._combined_loader
        flattened = None if validation is None else validation.flattened
        has_workers = flattened and [getattr(one, "_iterator", None) is not None for one in flattened]
        return has_workers, (positions, ahead, self._unread, self._runtime.size)

    def plan(self, saved: Saved) -> Callable[[], None]:
        has_workers, tree = saved.outline(), saved.rest()

        def load() -> None:
            positions, ahead, self._unread, size = tree()
            for loader in self._loaders():
                self._runtime.warn_once(loaders.why_not_kept(loader, size != self._runtime.size))
            self._go_to(positions, ahead)
            if has_workers:
                self._set_up_validation(has_workers)

        return load

    def _go_to(self, positions: list[loaders.Position], ahead: list[Any]) -> None:
        for loader, position in zip(self._loaders(), positions, strict=True):
            loaders.go_to(loader, position)
        fetcher = iter(self._trainer.fit_loop._data_fetcher)
        fetcher.fetched += self._batches_done()
        if ahead:
            fetcher.batches, fetcher.done = [*ahead, *fetcher.batches], False

    def _set_up_validation(self, has_workers: list[bool]) -> None:
        """Now, before the generators are restored. Persistent workers draw their seed only when they first start."""
        trainer, loop = self._trainer, self._trainer.fit_loop.epoch_loop.val_loop
        trainer.validating = True
        loop.setup_data()
        trainer.training = True
        for loader, had_workers in zip(loop._combined_loader.flattened, has_workers, strict=False):
            if had_workers and getattr(loader, "persistent_workers", False):
                iter(loader)

    def _within(self, loader: Any, batches: int) -> int:
        """A shorter loader of several may be in a later round."""
        is_cycled = self._trainer.fit_loop._combined_loader._mode == "max_size_cycle"
        return (batches - 1) % len(loader) + 1 if batches and is_cycled and loaders.can_skip(loader) else batches

    def _batches_done(self) -> int:
        return int(self._trainer.fit_loop.epoch_loop.batch_progress.current.ready)

    def _loaders(self) -> list[Any]:
        return list(self._trainer.fit_loop._combined_loader.flattened)
