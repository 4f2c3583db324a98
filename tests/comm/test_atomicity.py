"""An exception at any point of an operation uses up the call on that rank, or fails the job.

A point that fails the job costs a new one, so the suite tries each such point in only one of the operations that share
it. To try it in all of them: PYTHONPATH=tests/support python tests/comm/test_atomicity.py
"""

import contextlib
import itertools
import os
import random
import signal
import sys
import threading
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from harness import DEADLINE, await_file, endings_of, error_of, in_processes, on_ranks, soon, stay_away

from fabric_pg import CollectiveError, MismatchError, PeerFailedError, TorchCollective

LARGE = 20_000


def number(collective, step):
    """Differs between ranks and between steps, so that any mix of two steps shows."""
    return 10.0 * step + collective.rank


def total(step):
    return 20.0 * step + 1


def each(step):
    return [10.0 * step, 10.0 * step + 1]


class Counts(torchmetrics.Metric):
    """Large enough for a second exchange."""

    def __init__(self):
        super().__init__()
        self.add_state("counts", torch.zeros(LARGE), "sum")

    def update(self, value):
        self.counts += value

    def compute(self):
        return self.counts[-1]


def summing(collective, step):
    x = {"loss": torch.tensor(number(collective, step)), "count": torch.tensor(int(number(collective, step)))}
    return lambda: collective.sum(x), lambda got: got == dict.fromkeys(x, total(step))


def averaging(collective, step):
    # The tiny weight takes a second round.
    x = [number(collective, step), torch.full([LARGE], number(collective, step))]
    return lambda: collective.mean(x, 2.0**-100), lambda got: got[0] == got[1][-1] == total(step) / 2


def extreme(collective, step):
    x = (number(collective, step), torch.tensor(number(collective, step)))
    return lambda: collective.min(x), lambda got: got == (10 * step, 10 * step)


def voting(collective, step):
    flag = collective.rank == step == 1
    return lambda: collective.any(flag), lambda got: got == (step == 1)


def joining(collective, step):
    x = torch.full([1 + collective.rank], number(collective, step))
    return lambda: collective.cat(x), lambda got: got.tolist() == [*each(step), 10 * step + 1]


def stacking(collective, step):
    x = torch.tensor(number(collective, step), requires_grad=True)
    return lambda: collective.stack(x), lambda got: got.tolist() == each(step)


def collecting(collective, step):
    x = [number(collective, step)] * 500
    return lambda: collective.collect(x), lambda got: [it[-1] for it in got] == each(step)


def sharing(collective, step):
    x = torch.full([LARGE], number(collective, step))
    return lambda: collective.share(x), lambda got: got[-1] == 10 * step


def gathering_objects(collective, step):
    x = [number(collective, step)] * 500
    return lambda: collective.all_gather_object([None, None], x), lambda got: [it[-1] for it in got] == each(step)


def reducing_in_place(collective, step):
    x = torch.full([2], number(collective, step))
    return lambda: collective.all_reduce(x), lambda got: got[-1] == total(step)


def computing(collective, step):
    (metric := collective.bind_metric(Counts())).update(number(collective, step))
    return metric.compute, lambda got: got == total(step)


def differentiating(collective, step):
    x = torch.ones((), requires_grad=True)
    loss = collective.sum(x) * number(collective, step)
    return lambda: torch.autograd.grad(loss, x), lambda got: got[0] == total(step)


OPERATIONS = [summing, averaging, extreme, voting, joining, stacking, collecting, sharing, gathering_objects]
OPERATIONS += [reducing_in_place, computing, differentiating]


class Saboteur:
    """A profile function that raises at the first Python call at which it has not yet done so."""

    def __init__(self, store):
        self._store = store
        self._random = random.Random(14)
        self.struck = set()
        self.fatal = set()

    @contextlib.contextmanager
    def watching(self, collective, trial):
        """It tells the peer when the first exchange begins, or that none has."""
        self.error, self.place, self._has_entered, self._seen = None, None, False, Counter()
        self._collective, self._calls, self._gate = collective, collective.status().calls, f"has begun/{trial}"
        self._is_over = threading.Event()
        sys.setprofile(self._watch)
        try:
            yield
        finally:
            sys.setprofile(None)
            self._is_over.set()
            self._store.compare_set(self._gate, "", str(collective.status().calls > self._calls))

    def _tell_if_begun(self):
        if self._collective.status().calls > self._calls:
            self._store.compare_set(self._gate, "", "True")

    def _keep_watching(self, is_over):
        """Raising ends the profile function. But torch swallows some exceptions, and then the operation goes on."""
        while not is_over.wait(0.1):
            self._tell_if_begun()

    def _watch(self, frame, event, _):
        if event != "call":
            return
        self._tell_if_begun()
        if frame.f_back.f_code is take_steps.__code__:
            return
        if not self._has_entered:
            # All operations begin with the same code. Until then, an exception is like one on the caller's own line.
            self._has_entered = frame.f_code is TorchCollective.sum.__code__
            return
        call = (frame.f_code, frame.f_back.f_code, frame.f_back.f_lineno)
        self._seen[call] += 1
        # Twice each, for loops over exchanges. How often a wait polls is a matter of chance.
        place = (*call, min(self._seen[call], 2))
        if place not in self.struck and place not in self.fatal:
            self.struck.add(place)
            self.place = place
            self.error = self._random.choice([KeyboardInterrupt, MemoryError, RuntimeError])("injected")
            threading.Thread(target=self._keep_watching, args=(self._is_over,)).start()
            raise self.error


def take_steps(collective, operation, saboteur, store, trial):
    """The middle one is struck on the rank that has the saboteur."""
    for step in (1, 2, 3):
        call, is_right = operation(collective, step)
        if step == 2 and saboteur is None and store.get(f"has begun/{trial}") == b"False":
            # A bad argument uses up one call. Unless the exception has done the same, the next is a mismatch.
            with pytest.raises(TypeError):
                collective.sum(None)
            continue
        is_struck = step == 2 and saboteur is not None
        try:
            with saboteur.watching(collective, trial) if is_struck else contextlib.nullcontext():
                got = call()
        except (KeyboardInterrupt, Exception) as error:
            if isinstance(error, CollectiveError) or not (is_struck and saboteur.error):
                raise
        else:
            assert is_right(got), f"step {step} of {operation.__name__} gave {got}"
        assert torch.is_grad_enabled()
    collective.barrier()


def strike_everywhere(rank, victim, is_exhaustive=False):
    store = next(dist.rendezvous("env://"))[0]
    saboteur = Saboteur(store) if rank == victim else None
    collective, outcomes, trials = None, Counter(), itertools.count()
    for operation in OPERATIONS:
        for trial in trials:
            if collective is None:
                # A timeout would be a hang.
                collective = TorchCollective(timeout=DEADLINE / 3)
                collective.setup(store=dist.PrefixStore(str(trial), store), rank=rank, world_size=2, backend="gloo")
            with contextlib.suppress(MismatchError, PeerFailedError):
                take_steps(collective, operation, saboteur, store, trial)
            has_failed = collective.status().failure is not None
            if has_failed:
                collective.teardown()
                collective = None
            if saboteur is not None:
                store.set(f"is over/{trial}", str(saboteur.error is None))
                saboteur.fatal.update([saboteur.place] if has_failed and not is_exhaustive else [])
            if store.get(f"is over/{trial}") == b"True":
                assert not has_failed
                break
            outcomes[operation.__name__, "failed" if has_failed else "used up"] += 1
        if saboteur is not None:
            saboteur.struck.clear()
    collective.teardown()
    # Rank 0 has the store.
    store.set(f"has left/{rank}", "")
    if rank == 0:
        store.wait(["has left/1"])
    return outcomes


@pytest.mark.slow
@pytest.mark.timeout(10 * DEADLINE)
def test_an_exception_at_every_python_call(either_transport):
    victim = int(either_transport == "tcp")
    outcomes, _ = in_processes(lambda rank: strike_everywhere(rank, victim), 2, 9 * DEADLINE)
    assert all(
        outcomes[operation.__name__, "used up"] > 0 for operation in OPERATIONS if operation is not reducing_in_place
    )
    assert outcomes["summing", "failed"] > 50


class Exhausting:
    def __reduce__(self):
        raise KeyboardInterrupt


@pytest.mark.parametrize("check", ["auto", False])
def test_a_rank_that_skips_a_call_is_never_paired_with_the_last(check, either_transport):
    def work(collective):
        with contextlib.suppress(KeyboardInterrupt):
            collective.collect(Exhausting() if collective.rank else "first")
        return collective.collect("second")

    assert [type(ending.error) for ending in endings_of(work, 2, check=check)] == [MismatchError] * 2


@pytest.mark.parametrize("check", ["auto", False])
def test_all_ranks_may_skip_the_same_call(check):
    def work(collective):
        with pytest.raises(KeyboardInterrupt):
            collective.collect(Exhausting())
        return collective.sum(1)

    assert on_ranks(work, 2, check=check) == [2, 2]


def test_a_rank_that_goes_on_after_an_invalid_argument_does_not_wait_for_one_that_has_left():
    def work(collective):
        if collective.rank == 0:
            with pytest.raises(TypeError):
                collective.sum("no number")
            collective.sum(1)

    error = endings_of(work, 2, check=False)[0].error
    assert (type(error), error.ranks) == (PeerFailedError, (1,))


def test_an_object_that_cannot_be_unpickled_concerns_its_receiver_alone():
    class Picky:
        def __reduce__(self):
            return int, ("no number",)

    def work(collective):
        for call in (collective.collect, collective.share, lambda it: collective.all_gather_object([None] * 2, it)):
            with pytest.raises(ValueError, match="no number"):
                call(Picky())
        return collective.sum(1)

    assert on_ranks(work, 2) == [2, 2]


def test_a_message_that_is_dropped_for_lack_of_memory_fails_the_job():
    def work(collective):
        if collective.rank:
            return collective.recv(torch.zeros(2), 0)
        with pytest.raises(RuntimeError, match="allocate"):
            collective.send(torch.ones(1).expand(1 << 50), 1)
        return collective.send(torch.ones(2), 1)

    assert [(type(it.error), it.error.ranks) for it in endings_of(work, 2)] == [(PeerFailedError, (0,))] * 2


NESTED = {
    "same group": lambda it: it.sum(100),
    "other group": lambda it: it["pair"].sum(100),
    "repeated": lambda it: it["pair"].all_reduce(torch.ones(1)),
    "create": lambda it: it.groups.create("new", [0, 1]),
}


@pytest.mark.parametrize("outer", ["sum", "all_reduce"])
@pytest.mark.parametrize("nested", NESTED)
def test_a_call_in_a_signal_handler_during_a_call_raises_at_once(nested, outer, either_transport):
    def work(collective):
        for group in (collective, collective["pair"]):
            group.all_reduce(torch.ones(1))
        if collective.rank:
            stay_away(collective)
            return error_of(collective.barrier)[0]
        signal.signal(signal.SIGUSR1, lambda *_: NESTED[nested](collective))
        soon(lambda: os.kill(os.getpid(), signal.SIGUSR1))
        return error_of(lambda: getattr(collective, outer)(torch.ones(1)))[0]

    own, peers = (ending.value for ending in endings_of(work, 2, groups={"pair": [0, 1]}))
    assert (type(own), "signal handler" in str(own)) == (RuntimeError, True)
    assert (type(peers), peers.ranks) == (PeerFailedError, (0,))


@pytest.mark.parametrize("nested", ["other group", "repeated"])
def test_a_handler_may_catch_that_error(nested, tmp_path):
    def work(collective):
        def handle(*_):
            errors.append(type(error_of(lambda: NESTED[nested](collective))[0]))
            handled.touch()

        errors, handled = [], tmp_path / "handled"
        collective["pair"].all_reduce(torch.ones(1))
        signal.signal(signal.SIGUSR1, handle)
        if collective.rank == 0:
            soon(lambda: os.kill(os.getpid(), signal.SIGUSR1))
        else:
            await_file(handled)
        return collective.sum(1), errors

    assert on_ranks(work, 2, groups={"pair": [0, 1]}) == [(2, [RuntimeError]), (2, [])]


def test_a_call_in_a_signal_handler_between_calls_works():
    def work(collective):
        totals = []
        signal.signal(signal.SIGUSR1, lambda *_: totals.append(collective.sum(100)))
        pending = collective.all_reduce(torch.ones(1), async_op=True)
        signal.raise_signal(signal.SIGUSR1)
        return totals, pending.wait().item()

    assert on_ranks(work, 2) == [([200], 2)] * 2


if __name__ == "__main__":
    torch.set_num_threads(1)
    for transport in ("", "TCP"):
        os.environ.update({"GLOO_DEVICE_TRANSPORT": transport} if transport else {})
        found = in_processes(lambda rank: strike_everywhere(rank, 1, is_exhaustive=True), 2, 3600)[0]
        print(transport or "shared memory", sum(found.values()), dict(found), flush=True)
