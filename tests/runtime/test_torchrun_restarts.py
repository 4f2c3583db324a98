"""Two agents, each of which counts its own restarts."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ROOT, free_port
from running import python


@pytest.mark.sample("shared-fabric-starting")
@pytest.mark.parametrize(
    ("store", "how", "when"),
    [
        ("shared", "fabric", "computing"),
        ("shared", "fabric", "starting"),
        ("shared", "alone", "computing"),
        ("per attempt", "fabric", "computing"),
        ("per attempt", "alone", "computing"),
    ],
)
def test_the_job_restarts_after_a_worker_of_one_node_has_died(store, how, when, tmp_path):
    options = ["--nnodes=2", "--nproc-per-node=1", "--max-restarts=1", "--local-addr=127.0.0.1", "--rdzv-id=job"]
    options += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]

    def agent(node):
        command = ["-m", "torch.distributed.run", *options, f"--rdzv-conf=is_host={node == 0}"]
        variables = {"NODE": str(node), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": str(int(store != "shared"))}
        return python(*command, ROOT / "tests/programs/under_torchrun.py", how, when, cwd=tmp_path, **variables)

    with ThreadPoolExecutor() as pool:
        for node, (code, output) in enumerate(pool.map(agent, range(2))):
            assert (code, f"node {node} has counted 2 and 2" in output) == (0, True), output
