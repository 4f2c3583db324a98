import pytest
from conformance import check_cases, every_dtype_and_op, random_cases
from harness import needs_lazy, on_ranks

TRANSPORTS = {
    "shm": {"transport": "shm"},
    "shm-unchecked": {"transport": "shm", "check": False},
    "tcp": {"transport": "tcp"},
    "tcp-lazy": {"transport": "tcp", "lazy_init": True},
    "tcp-unchecked": {"transport": "tcp", "check": False},
    "shm-threads": {"transport": "shm", "threads": True},
    "tcp-threads": {"transport": "tcp", "threads": True},
}
NAMES = [pytest.param(name, marks=[needs_lazy] if "lazy" in name else []) for name in TRANSPORTS]


@pytest.mark.sample("shm-2", "tcp-2", "shm-1")
@pytest.mark.parametrize("world_size", [1, 2, 3, 4])
@pytest.mark.parametrize("transport", NAMES)
def test_the_world_equals_one_process(transport, world_size):
    cases = random_cases()
    counts = on_ranks(lambda collective: check_cases(collective["world"], cases), world_size, **TRANSPORTS[transport])
    assert min(counts) >= 150


@pytest.mark.sample("shm-[1, 2]")
@pytest.mark.parametrize("ranks", [[2], [1, 2], [3, 0, 2]], ids=str)
@pytest.mark.parametrize("transport", NAMES)
def test_a_subgroup_equals_one_process(transport, ranks):
    cases = random_cases()

    def check(collective):
        return collective["some"].is_member and check_cases(collective["some"], cases)

    counts = on_ranks(check, 4, groups={"some": ranks}, **TRANSPORTS[transport])
    assert [rank for rank, count in enumerate(counts) if count] == sorted(ranks)


@pytest.mark.slow
def test_the_axes_of_a_mesh_equal_one_process():
    cases = random_cases()
    counts = on_ranks(lambda it: [check_cases(it[axis], cases) for axis in ("a", "b")], 4, mesh={"a": 2, "b": 2})
    assert counts == [[len(cases)] * 2] * 4


@pytest.mark.sample("shm-small")
@pytest.mark.parametrize("shape", [(2, 3), (9000,)], ids=["small", "large"])
@pytest.mark.parametrize("transport", ["shm", "tcp", "tcp-unchecked"])
def test_every_dtype_and_reduction(shape, transport):
    cases = every_dtype_and_op(shape)
    assert on_ranks(lambda it: check_cases(it["world"], cases), 3, **TRANSPORTS[transport]) == [len(cases)] * 3
