import pytest
import soak
import state_soak
from conformance import random_cases
from harness import needs_fsdp


@pytest.mark.slow
@pytest.mark.parametrize("job", [*soak.draw_jobs(seed=0, faults=20, exits=4)], ids=lambda job: job.seed)
def test_a_slice_of_the_soak(job):
    # Drawn once, ahead of the fork.
    random_cases()
    problems = soak.run(job)
    assert not problems, "\n".join(problems)


@pytest.mark.slow
@needs_fsdp
@pytest.mark.parametrize("seed", range(6))
def test_a_slice_of_the_soak_of_training(seed):
    problems = state_soak.run(state_soak.Job.draw(seed))
    assert not problems, "\n".join(problems)


@pytest.mark.nccl
@pytest.mark.parametrize("seed", range(3))
def test_a_slice_of_the_soak_of_training_on_gpus(seed):
    problems = state_soak.run(state_soak.Job.draw(seed, most_faults=3), on_gpus=True)
    assert not problems, "\n".join(problems)
