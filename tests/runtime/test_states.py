"""The runtime's states, on real ranks."""

import lightning as L
import pytest
import torch
import torch.distributed as dist
from harness import ROOT, in_processes, isolated, on_ranks, stay_away
from models import new_fabric
from running import python

from fabric_pg import TorchCollective
from fabric_pg._runtime.states import State


def record_states(runtime):
    states, enter = [runtime.state.name], runtime._enter

    def enter_and_record(state):
        for step in (lambda: None, lambda: enter(state)):
            step()
            if runtime.state.name != states[-1]:
                states.append(runtime.state.name)

    runtime._enter = enter_and_record
    return states


def test_a_launch_that_fails_once_and_recovers():
    def train(fabric):
        fabric.collective.sum(1)
        if fabric.collective.status().generation == 0:
            fabric.collective.abort() if fabric.global_rank else stay_away(fabric.collective)
            fabric.collective.recover()

    def work(rank):
        states = record_states((fabric := new_fabric()).collective._runtime)
        fabric.launch(train)
        return " ".join(states)

    assert in_processes(work, 2) == ["NEW OPENING RUNNING FAILED RECOVERING OPENING RUNNING CLOSED"] * 2


def test_a_first_opening_that_fails_leaves_the_collective_as_new():
    def work(rank):
        dist.init_process_group("gloo")
        states = record_states((collective := TorchCollective(mesh={"dp": 3}))._runtime)
        with pytest.raises(ValueError, match="does not fit"):
            collective.setup()
        return " ".join(states)

    assert in_processes(work, 2) == ["NEW OPENING CLOSED NEW"] * 2


def test_a_closed_collective_opens_again_and_forgets_its_failure():
    collective = TorchCollective()
    states = record_states(collective._runtime)
    for end in (collective.abort, collective.barrier):
        collective.setup(store=dist.HashStore(), rank=0, world_size=1, backend="gloo")
        end()
        collective.teardown()
    assert " ".join(states) == "NEW OPENING RUNNING FAILED CLOSED OPENING RUNNING CLOSED"
    assert collective.status().failure is None


def test_a_collective_that_is_open_on_one_device_opens_again_in_forked_workers(tmp_path):
    (tmp_path / "job.py").write_text(
        "from models import Model, TorchCollective, new_trainer\n"
        "collective = TorchCollective()\n"
        "new_trainer(1, plugin=collective).fit(Model())\n"
        "new_trainer(2, plugin=collective, strategy='ddp_fork').fit(Model())\n"
    )
    code, output = python("job.py", cwd=tmp_path, PYTHONPATH=str(ROOT / "tests/support"))
    assert code == 0, output
    assert all(f"rank {rank} counted {size}" in output for rank, size in ((0, 1), (0, 2), (1, 2))), output


def test_a_forked_child_of_a_rank_may_set_up_a_job_of_its_own():
    def work(collective):
        def alone(_):
            collective.setup(store=dist.HashStore(), rank=0, world_size=1, backend="gloo")
            return collective.all_reduce(torch.ones(1)).item()

        before = [collective.all_reduce(torch.ones(1)).item() for _ in range(2)]
        return [*before, *in_processes(alone, 1), collective.all_reduce(torch.ones(1)).item()]

    assert on_ranks(work, 2) == [[2, 2, 1, 2]] * 2


@isolated
def test_opening_on_demand_goes_through_the_setup_of_a_subclass():
    class Counting(TorchCollective):
        setups = 0

        def setup(self, **arguments):
            self.setups += 1
            return super().setup(**arguments)

    fabric = L.Fabric(accelerator="cpu", plugins=[Counting()])
    assert (fabric.collective.sum(1), fabric.collective.sum(2), fabric.collective.setups) == (1, 2, 1)


def test_a_transition_that_is_not_in_the_table_is_refused():
    with pytest.raises(AssertionError, match=r"NEW to State\.RUNNING"):
        TorchCollective()._runtime._enter(State.RUNNING)
