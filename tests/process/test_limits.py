"""Many calls, groups and ranks, odd texts, and what is past the limits."""

import gc
import resource
import sys
import time

import psutil
import pytest
import torch
from harness import endings_of, message_of, on_ranks, stay_away

from fabric_pg import AbortedError, GroupError, TorchCollective
from fabric_pg._control import journal

ODD_TEXTS = ["../../tmp/x", "/", "a/failure", "%s {0} $HOME", "größe 🙂", '"]', "x" * 256]


@pytest.mark.slow
def test_many_calls_leave_memory_flat(monkeypatch):
    # The first calls must fill the journal's rings, however fast the machine is.
    monkeypatch.setattr(journal, "_MOST_SPANS", 20)
    monkeypatch.setattr(journal, "_MOST_MARKS", 20)

    def work(collective):
        def holdings(calls):
            for index in range(calls):
                collective.all_reduce(torch.ones(index % 2000 if index % 10 == 0 else 1))
                if index % 50 == 0:
                    collective.mean({"loss": 1.0})
                    collective.barrier(async_op=True).wait()
            gc.collect()
            # It keeps up to 4,096 of the names that torch looks up from C.
            sys._clear_type_cache()
            # Shared pages are torch's code, which is read in as it is first used.
            memory = psutil.Process().memory_info()
            return sys.getallocatedblocks(), memory.rss - memory.shared

        (blocks, resident), (later_blocks, later_resident) = holdings(10_000), holdings(100_000)
        assert later_blocks - blocks < 1000
        assert later_resident - resident < 2 << 20

    on_ranks(work, 2)


@pytest.mark.slow
def test_200_groups():
    def work(collective):
        groups = [collective.groups.create(f"group {index}", [index % 3, (index + 1) % 3]) for index in range(200)]
        return sum(group.sum(1) for group in groups if group.is_member)

    assert on_ranks(work, 3) == [266, 268, 266]


@pytest.mark.slow
def test_32_ranks():
    def work(collective):
        return collective.all_reduce(torch.ones(100_000))[-1].item(), collective["tp"].sum(1), collective["dp"].sum(1)

    assert on_ranks(work, 32, mesh={"dp": -1, "tp": 4}) == [(32, 4, 8)] * 32


def test_names_are_plain_text():
    def work(collective):
        groups = [collective.groups.create(name, [0, 1]) for name in ODD_TEXTS]
        return [(group.name, group.sum(1), group.group.size()) for group in groups]

    assert on_ranks(work, 2) == [[(name, 2, 2) for name in ODD_TEXTS]] * 2


@pytest.mark.parametrize("reason", ["\n".join([*ODD_TEXTS, "\0\udc80"]), "x" * (9 << 20)], ids=["odd", "long"])
def test_a_reason_is_plain_text(reason):
    def work(collective):
        collective.abort(reason) if collective.rank else stay_away(collective)
        collective.barrier()

    for ending in endings_of(work, 2):
        assert (type(ending.error), message_of(ending.error).partition("the job: ")[2]) == (
            AbortedError,
            reason[:16_000],
        )


@pytest.mark.parametrize("name", ["x" * 257, "two\nlines", "\0", "\udc80"], ids=["long", "newline", "nul", "surrogate"])
def test_a_name_past_the_limits_is_refused(name):
    with pytest.raises(ValueError, match="must be printable, and at most 256 characters long"):
        TorchCollective(groups={name: [0]})


def test_groups_past_the_limit_are_refused():
    def work(collective):
        for index in range(1022):
            collective.groups.create(str(index), [0])
        with pytest.raises(GroupError, match="1,024 groups"):
            collective.groups.create("one more", [0])
        collective.groups.destroy("0")
        return collective.groups.create("one more", [0]).sum(1)

    assert on_ranks(work, 1) == [1]


def test_a_moment_without_descriptors_is_no_fault():
    def work(collective):
        collective.barrier()
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3 if collective.rank else limits[0], limits[1]))
        time.sleep(2)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        return collective.sum(1)

    assert on_ranks(work, 2) == [2, 2]
