"""Starting ranks, and collecting how each has ended."""

import contextlib
import functools
import io
import math
import multiprocessing
import multiprocessing.connection
import pickle
import socket
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

from fabric_pg._api.collective import TorchCollective
from fabric_pg._api.gloo_collective import GlooCollective
from fabric_pg._c10d.stores import serve_store
from fabric_pg._errors import CollectiveError
from fabric_pg._network.options import NetworkOptions
from fabric_pg._process.clock import Deadline
from fabric_pg._process.threads import Task
from fabric_pg._runtime.world import on_store

_LOOPBACK = "127.0.0.1"
# Time for a rank that has given its result to close, on top of `teardown_timeout`.
_EXIT_SECONDS = 5.0

Function = Callable[[TorchCollective], Any]


class RankError(Exception):
    """The traceback of an exception on a rank."""


@dataclass
class Ending:
    """How one rank has ended: with a value, an error, or not in time."""

    value: Any = None
    error: BaseException | None = None
    trace: str = ""
    is_late: bool = False
    # All processes of a host share this clock.
    at: float = field(default_factory=time.monotonic, compare=False)


def run_ranks(fn: Function, size: int, threads: bool, seconds: float, arguments: dict[str, Any]) -> list[Ending]:
    # Bad arguments are the caller's error, and no rank's.
    settings = _new_collective(arguments)._runtime.settings
    settings.require_fit(0, size, settings.backend or "gloo")
    if threads:
        return _run_threads(fn, size, seconds, arguments)
    can_fork = sys.platform == "linux" and settings.backend != "nccl" and not torch.cuda.is_initialized()
    return _run_processes(fn, size, seconds, arguments, "fork" if can_fork else "spawn")


def unwrap(endings: list[Ending]) -> list[Any]:
    failed = [(rank, ending) for rank, ending in enumerate(endings) if ending.error is not None]
    if not failed:
        return [ending.value for ending in endings]
    rank, first = min(failed, key=lambda pair: _precedence(pair[1]))
    assert first.error is not None
    if not first.trace:
        raise first.error
    raise first.error from RankError(f"on rank {rank}\n{first.trace}")


def _precedence(ending: Ending) -> tuple[bool, bool, bool, float]:
    """Late ranks mostly wait for a failed one, and collective errors are mostly echoes of another rank's own."""
    return ending.is_late, isinstance(ending.error, CollectiveError), not ending.trace, ending.at


def _new_collective(arguments: dict[str, Any]) -> TorchCollective:
    is_gloo = not arguments.keys().isdisjoint(vars(NetworkOptions()))
    return (GlooCollective if is_gloo else TorchCollective)(**arguments)


def _live(fn: Function, collective: TorchCollective, open_collective: Callable[[], object]) -> Ending:
    raised_at = math.inf
    try:
        open_collective()
        with collective:
            try:
                _wait_until_all_are_open(collective)
                return Ending(fn(collective))
            finally:
                # Ahead of the teardown, which tells the peers and may outlast theirs.
                raised_at = time.monotonic()
    except BaseException as error:
        return Ending(error=error, trace=traceback.format_exc(), at=min(raised_at, time.monotonic()))


def _wait_until_all_are_open(collective: TorchCollective) -> None:
    """Otherwise a rank that fails at once would make a slower rank fail in its setup, and never call the function."""
    generation = collective._runtime.current
    # The function's first call raises the failure.
    with contextlib.suppress(CollectiveError):
        generation.exchange("setup", None, generation.spec.launch_timeout)


def _late(rank: int, seconds: float) -> Ending:
    message = f"Rank {rank} was still running after the `deadline` of {seconds:g} s."
    return Ending(error=TimeoutError(message), is_late=True)


def _run_threads(fn: Function, size: int, seconds: float, arguments: dict[str, Any]) -> list[Ending]:
    store, deadline = dist.HashStore(), Deadline(seconds)
    collectives = [_new_collective(arguments) for _ in range(size)]
    tasks = []
    for rank, collective in enumerate(collectives):
        backend = collective._runtime.settings.backend or "gloo"
        setup = functools.partial(collective.setup, store=store, rank=rank, world_size=size, backend=backend)
        tasks.append(Task("rank", functools.partial(_live, fn, collective, setup)))
    try:
        return [
            task.result() if task.poll(deadline.remaining) else _late(rank, seconds) for rank, task in enumerate(tasks)
        ]
    finally:
        # A thread cannot be killed, but it can be freed from its call.
        for collective, task in zip(collectives, tasks, strict=True):
            if not task.poll(0) and collective._runtime.is_open:
                collective.abort("the run has ended")
        last_chance = Deadline(_EXIT_SECONDS)
        for task in tasks:
            task.poll(last_chance.remaining)


def _run_processes(
    fn: Function, size: int, seconds: float, arguments: dict[str, Any], start_method: str
) -> list[Ending]:
    context: Any = multiprocessing.get_context(start_method)
    deadline = Deadline(seconds)
    processes, pipes = [], []
    try:
        # Bound here, so that no other program can take the port, and on loopback alone.
        with socket.create_server((_LOOPBACK, 0), backlog=4 * size) as listener:
            port = listener.getsockname()[1]
            for rank in range(size):
                pipe, rank_end = context.Pipe(duplex=False)
                place = (rank, size, port, listener if rank == 0 else None)
                process = context.Process(target=_rank_main, args=(fn, arguments, seconds, rank_end, *place))
                process.start()
                processes.append(process)
                pipes.append(pipe)
                rank_end.close()
                listener.close()
        return _collect(processes, pipes, deadline, seconds)
    finally:
        for process, pipe in zip(processes, pipes, strict=True):
            process.kill()
            process.join()
            process.close()
            pipe.close()


def _collect(processes: list[Any], pipes: list[Connection], deadline: Deadline, seconds: float) -> list[Ending]:
    endings: dict[int, Ending] = {}
    running = dict(enumerate(processes))
    while running and deadline.remaining:
        # Not the pipes' ends alone: a rank's own children may keep them open.
        multiprocessing.connection.wait([pipes[rank] for rank in running if rank not in endings], 0.01)
        for rank, process in list(running.items()):
            code = process.exitcode
            if rank not in endings and pipes[rank].poll():
                endings.update(_receive(rank, pipes[rank]))
            if code is not None:
                del running[rank]
                if rank not in endings or (code != 0 and endings[rank].error is None):
                    endings[rank] = Ending(error=RuntimeError(f"Rank {rank} ended with exit code {code}."))
        if any(ending.trace for ending in endings.values()) and deadline.remaining > 4 * _EXIT_SECONDS:
            # One has raised, and told the others. Those that do not end soon are busy with something else.
            deadline = Deadline(4 * _EXIT_SECONDS)
    return [endings.get(rank) or _late(rank, seconds) for rank in range(len(processes))]


def _receive(rank: int, pipe: Connection) -> dict[int, Ending]:
    try:
        return {rank: _load(pipe.recv_bytes())}
    except (EOFError, OSError):
        return {}


def _rank_main(
    fn: Function,
    arguments: dict[str, Any],
    seconds: float,
    pipe: Connection,
    rank: int,
    size: int,
    port: int,
    listener: socket.socket | None,
) -> None:
    # More threads would fight over the cores, and OpenMP's do not survive a fork.
    torch.set_num_threads(1)
    collective = _new_collective(arguments)

    def open_collective() -> None:
        if listener is None:
            store = dist.TCPStore(_LOOPBACK, port, timeout=timedelta(seconds=seconds))
        else:
            store = serve_store(listener, seconds)
        settings = collective._runtime.settings
        spec = on_store(store, rank, size, settings.backend or "gloo", settings.timeout or seconds)
        collective._runtime.open(spec.owning_default_group(store))

    pipe.send_bytes(_dump(_live(fn, collective, open_collective), rank))


def _dump(ending: Ending, rank: int) -> bytes:
    """By value. The pipe's own pickler would put tensors in shared memory, which ends with the rank."""
    buffer = io.BytesIO()
    try:
        torch.save(ending, buffer, pickle_protocol=pickle.HIGHEST_PROTOCOL)
        if ending.error is not None:
            _load(buffer.getvalue())
    except Exception as problem:
        stand_in: Exception = TypeError(f"The result of rank {rank} cannot be pickled: {problem}")
        if ending.error is not None:
            stand_in = RuntimeError(f"{type(ending.error).__name__}: {ending.error}")
        return _dump(Ending(error=stand_in, trace=ending.trace or traceback.format_exc()), rank)
    return buffer.getvalue()


def _load(data: bytes) -> Ending:
    ending: Ending = torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
    return ending
