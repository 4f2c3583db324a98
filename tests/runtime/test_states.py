"""The runtime's states, on real ranks."""

import pytest
import torch.distributed as dist
from harness import in_processes, stay_away
from models import new_fabric

from fabric_pg import TorchCollective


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
