import pytest
import soak
from conformance import random_cases


@pytest.mark.slow
@pytest.mark.parametrize("job", [*soak.draw_jobs(seed=0, faults=20, exits=4)], ids=lambda job: job.seed)
def test_a_slice_of_the_soak(job):
    # Drawn once, ahead of the fork.
    random_cases()
    problems = soak.run(job)
    assert not problems, "\n".join(problems)
