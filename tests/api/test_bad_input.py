import pytest
import torch
from harness import on_ranks

from fabric_pg import AbortTorchDistributed, GlooCollective, GroupClosedError, TorchCollective

pytestmark = pytest.mark.usefixtures("either_transport")

ONE = torch.ones(2)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"groups": {"a": [0, 0]}}, ValueError, r"`groups\['a'\]` repeats rank 0"),
        ({"groups": {"a": [-1]}}, ValueError, "rank -1, which is out of range"),
        ({"groups": {"a": []}}, ValueError, "at least one rank"),
        ({"groups": {"a": 2}}, TypeError, "list of global ranks"),
        ({"groups": {"a": "01"}}, TypeError, "list of global ranks"),
        ({"groups": {"a": [0.0]}}, TypeError, r"`groups\['a'\]\[0\]` must be an integer"),
        ({"groups": {"a": torch.tensor([True, False])}}, TypeError, "must be an integer"),
        ({"groups": [[0, 1]]}, TypeError, "`groups` must map names to ranks"),
        ({"groups": {0: [0]}}, TypeError, "must be a string"),
        ({"groups": {"world": [0]}}, ValueError, "built-in"),
        ({"groups": {"a": [0]}, "mesh": {"a": 1}}, ValueError, "both `groups` and `mesh`"),
        ({"mesh": (2, 2)}, TypeError, "`mesh` must map axes to sizes"),
        ({"mesh": {"a": -1, "b": -1}}, ValueError, "only one size may be -1"),
        ({"mesh": {"a": 0}}, ValueError, r"`mesh\['a'\]` is 0"),
        ({"backend": "mpi"}, ValueError, "`backend` must be"),
        ({"timeout": 0}, ValueError, "`timeout` must be longer than 0"),
        ({"timeout": "10"}, TypeError, "`timeout` must be a number of seconds"),
        ({"teardown_timeout": float("nan")}, ValueError, "`teardown_timeout`"),
        ({"heartbeat_timeout": -1}, ValueError, "`heartbeat_timeout`"),
        ({"check": "yes"}, ValueError, "`check` must be"),
        ({"on_abort": [1]}, TypeError, "`on_abort` takes"),
        ({"on_abort": [AbortTorchDistributed]}, TypeError, r"Write AbortTorchDistributed\(\)"),
        ({"transport": "pigeon"}, ValueError, "`transport` must be one of"),
        ({"transport": "TCP_TLS", "lazy_init": True}, ValueError, "only 'tcp' can connect lazily"),
        ({"transport": "uv", "lazy_init": True}, ValueError, "only 'tcp' can connect lazily"),
        ({"transport": "ibverbs", "hostname": "a"}, ValueError, "ignores `hostname`"),
        ({"interface": "lo", "hostname": "a"}, ValueError, "Give one of them"),
        ({"interface": "^"}, ValueError, "names nothing"),
        ({"interface": 0}, TypeError, "`interface` must be a name"),
        ({"hostname": ""}, ValueError, "`hostname` must be a name"),
        ({"lazy_init": "yes"}, TypeError, "`lazy_init` must be"),
        ({"backend": "nccl"}, ValueError, "fixed to Gloo"),
    ],
)
def test_the_constructor_names_the_argument(arguments, error, message):
    with pytest.raises(error, match=message):
        GlooCollective(**arguments)


@pytest.mark.parametrize(
    ("arguments", "setup", "message"),
    [
        ({"mesh": {"a": 2, "b": 2}}, {}, "does not fit the world: it needs 4 ranks, and the world size is 3"),
        ({"mesh": {"a": -1, "b": 2}}, {}, "needs a multiple of 2"),
        ({"mesh": {"a": -1, "b": 4}}, {}, "needs a multiple of 4"),
        ({"groups": {"a": [0, 3]}}, {}, r"`groups\['a'\]` has rank 3.*Use ranks 0 to 2"),
        ({}, {"rank": 3}, "`rank` is 3, which is out of range"),
        ({}, {"rank": None}, "needs `rank`"),
        ({}, {}, "needs `main_address`"),
        ({}, {"main_address": "127.0.0.1", "main_port": "http"}, "`main_port` from 1 to 65535"),
        ({"backend": "gloo"}, {"backend": "nccl"}, "is on 'gloo'"),
    ],
)
def test_setup_refuses_before_it_connects(arguments, setup, message):
    with pytest.raises(ValueError, match=message):
        TorchCollective(**arguments).setup(**{"rank": 0, "world_size": 3, **setup})


BAD_CALLS = [
    (lambda it: it.all_reduce(ONE, "median"), ValueError, "`op` is 'median'.*Use 'sum'"),
    (lambda it: it.all_reduce(ONE, None), ValueError, "`op` is None"),
    (lambda it: it.all_reduce(torch.tensor([0, 1, 4]), "mean"), TypeError, r"cannot hold a mean.*\.float\(\)"),
    (lambda it: it.all_reduce(ONE, "band"), TypeError, "needs integers"),
    (lambda it: it.all_reduce(ONE.cfloat(), "max"), TypeError, "no order"),
    (lambda it: it.all_reduce(1.0), TypeError, "`tensor` must be a tensor, not float"),
    (lambda it: it.all_reduce(ONE.to_sparse()), TypeError, "dense"),
    (lambda it: it.all_reduce(ONE.to("meta")), ValueError, "meta device"),
    (lambda it: it.all_reduce(ONE.expand(3, 2)), ValueError, "share memory"),
    (lambda it: it.all_reduce(ONE, timeout=-1), ValueError, "`timeout`"),
    (lambda it: it.broadcast(ONE, 0), ValueError, r"`src` is 0, which is not in group 'pair' of ranks \[1, 2\]"),
    (lambda it: it.broadcast(ONE, 1, group_src=0), ValueError, "not both"),
    (lambda it: it.broadcast(ONE, "1"), TypeError, "`src` must be an integer"),
    (lambda it: it.reduce(ONE, group_dst=2), ValueError, "`group_dst` is 2.*Use 0 to 1"),
    (lambda it: it.all_gather([ONE], ONE), ValueError, "`tensor_list` has length 1, but group 'pair' has 2 members"),
    (lambda it: it.all_gather(ONE, ONE), TypeError, "`tensor_list` must be a list"),
    (lambda it: it.all_gather([ONE] * 2, ONE), ValueError, "tensors that share memory"),
    (lambda it: it.all_gather(list(torch.ones(3).unfold(0, 2, 1)), ONE), ValueError, "tensors that share memory"),
    (lambda it: it.all_gather([(b := torch.ones(4))[::2], b[2:]], ONE), ValueError, "tensors that share memory"),
    (lambda it: torch.vmap(it.all_reduce)(ONE), TypeError, "inside `vmap`"),
    (lambda it: it.all_gather([torch.ones(3), torch.ones(3)], ONE), ValueError, r"float32\[3\], but `tensor` is"),
    (lambda it: it.gather(ONE, None, group_dst=it.rank), TypeError, "`gather_list` must be a list"),
    (lambda it: it.gather(ONE, [ONE, ONE.long()], group_dst=it.rank), ValueError, r"`gather_list\[1\]` is int64"),
    (lambda it: it.scatter(ONE, [ONE] * 3, group_src=it.rank), ValueError, "`scatter_list` has length 3"),
    (lambda it: it.reduce_scatter(ONE, [ONE]), ValueError, "`input_list` has length 1"),
    (lambda it: it.all_to_all([ONE, ONE + 1], []), ValueError, "`input_tensor_list` has length 0"),
    (lambda it: it.send(ONE, group_dst=it.rank), ValueError, "another member"),
    (lambda it: it.send(ONE), TypeError, "needs `dst`"),
    (lambda it: it.recv(ONE, tag=-1), ValueError, "`tag` is -1"),
    (lambda it: it.all_gather_object([None], 1), ValueError, "`object_list` has length 1"),
    (lambda it: it.all_gather_object([None] * 2, lambda: 0), TypeError, "`obj` cannot be pickled"),
    (lambda it: it.broadcast_object_list((1,)), TypeError, "must be a list"),
    (lambda it: it.scatter_object_list([], [1, 2]), ValueError, r"Pass `\[None\]`"),
]


def test_a_bad_call_sends_nothing_and_the_group_goes_on():
    def work(collective):
        group = collective["pair"]
        for call, error, message in BAD_CALLS if group.is_member else []:
            with pytest.raises(error, match=message):
                call(group)
            assert group.all_reduce(torch.ones(1)).item() == 2
        return ONE.tolist()

    assert on_ranks(work, 3, groups={"pair": [1, 2]}) == [[1, 1]] * 3


def test_bad_arguments_of_the_registry():
    def work(collective):
        groups = collective.groups
        for call, error, message in [
            (lambda: groups.create("a", [0, 2]), ValueError, "`ranks` has rank 2, which is out of range"),
            (lambda: groups.create("a", [1, 1]), ValueError, "`ranks` repeats rank 1"),
            (lambda: groups.create("", [0]), ValueError, "`name` is empty"),
            (lambda: groups.create("a", [0], backend="ucc"), ValueError, "`backend`"),
            (lambda: groups.split("a", 0.5), TypeError, "`color` must be an integer"),
            (lambda: groups.adopt("a", collective["world"]), TypeError, "must be a torch `ProcessGroup`"),
            (lambda: groups.destroy("world"), ValueError, "built in"),
            (lambda: collective.device_mesh, ValueError, "without a mesh"),
        ]:
            with pytest.raises(error, match=message):
                call()
        return groups.create("a", [0, 1]).all_reduce(torch.ones(1)).item()

    assert on_ranks(work, 2) == [2, 2]


def test_a_call_before_launch():
    collective = TorchCollective(groups={"a": [0]})
    for call in (collective.barrier, collective["a"].barrier, collective.abort, lambda: collective.rank):
        with pytest.raises(RuntimeError, match=r"not open yet.*fabric\.launch\(\).*setup\(\)"):
            call()
    assert "a" not in collective.groups


def test_a_call_after_teardown():
    def work(collective):
        handle = collective["node"]
        collective.teardown()
        for call in (collective.barrier, handle.barrier, lambda: collective.groups.create("a", [0])):
            with pytest.raises(GroupClosedError, match="torn down"):
                call()
        return list(collective.groups)

    assert on_ranks(work, 2) == [[], []]
