"""Whole programs, started as users start them."""

import os
import sys

import pytest
from harness import ROOT, free_port
from running import fresh_python, python

FABRIC = ROOT / "tests/programs/with_fabric.py"
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
CONFIG = """
trainer:
  plugins:
    - class_path: fabric_pg.GlooCollective
      init_args: {transport: tcp, mesh: {dp: -1}, groups: {eval: [0]}, timeout: 60, check: true}
"""


def assert_success(result):
    code, output = result
    assert code == 0, output
    assert "rank 0 counted 2" in output
    assert "rank 1 counted 2" in output
    assert not any(word in output for word in ("aborted", "Traceback", "terminate called", "TCPStore")), output


@pytest.mark.slow
def test_ddp_waits_at_exit_for_a_slower_rank(tmp_path):
    result = fresh_python(FABRIC, "ddp", "late", cwd=tmp_path)
    assert_success(result)
    assert "rank 1 made Group('own')" in result[1]


@pytest.mark.parametrize("run", [python, pytest.param(fresh_python, marks=pytest.mark.slow)])
def test_torchrun(run, tmp_path):
    assert_success(run(*TORCHRUN, FABRIC, "ddp", "return", cwd=tmp_path))


@pytest.mark.slow
def test_ddp_spawn_in_new_interpreters(tmp_path):
    assert_success(fresh_python(FABRIC, "ddp_spawn", "return", cwd=tmp_path))


def test_ddp_fork(tmp_path):
    assert_success(python(FABRIC, "ddp_fork", "return", cwd=tmp_path))


def test_fabric_run(tmp_path):
    command = ["-c", "from lightning.fabric.cli import _main; _main()", "run", "--accelerator=cpu", "--devices=2"]
    assert_success(python(*command, f"--main-port={free_port()}", FABRIC, "cli", "return", cwd=tmp_path))


@pytest.mark.sample("ddp_spawn")
@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_lightning_cli(strategy, tmp_path):
    (tmp_path / "job.yaml").write_text(CONFIG)
    program = ROOT / "tests/programs/with_cli.py"
    assert_success(
        python(
            program,
            "fit",
            "--config=job.yaml",
            f"--trainer.strategy={strategy}",
            cwd=tmp_path,
            PYTHONPATH=os.pathsep.join(sys.path),
        )
    )


@pytest.mark.sample("ddp_spawn")
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_an_exception_aborts_all_ranks_and_fails_the_program(strategy, tmp_path):
    code, output = python(FABRIC, strategy, "raise", cwd=tmp_path)
    assert code == 1, output
    assert "rank 1 counted 2" in output
    assert "KeyError: 'no such batch'" in output
    assert "rank 0 aborted for PeerFailedError of (0,)" in output
    # The spawn launcher ends the other workers as soon as one has ended.
    assert strategy == "ddp_spawn" or "rank 1 aborted for PeerFailedError of (0,)" in output


@pytest.mark.sample("ddp")
@pytest.mark.parametrize("launcher", ["ddp", "ddp_spawn", "ddp_fork", "torchrun"])
def test_the_launcher_lets_the_survivors_of_a_kill_clean_up(launcher, tmp_path):
    command = [*TORCHRUN, FABRIC, "ddp"] if launcher == "torchrun" else [FABRIC, launcher]
    code, output = python(*command, "kill", cwd=tmp_path)
    assert code == 1, output
    assert "rank 0 has cleaned up after PeerFailedError of (1,)" in output


@pytest.mark.sample("kill-late")
@pytest.mark.parametrize("ending", ["raise-late", "kill-late", "freeze-late"])
def test_a_failure_after_rank_0_has_finished_fails_the_program(ending, tmp_path):
    code, output = python(FABRIC, "ddp", ending, cwd=tmp_path)
    assert code == 1, output
    assert "The job failed after rank 0 had finished" in output
    assert "the user's exit hook ran on rank 0" in output


@pytest.mark.slow
def test_a_rank_0_that_hangs_in_its_own_code_is_still_ended(tmp_path):
    code, output = python(FABRIC, "ddp", "hang", cwd=tmp_path)
    assert code == -9, output
    assert "never arrived" in output


@pytest.mark.slow
def test_a_frozen_child_does_not_outlive_the_job(tmp_path):
    code, output = python(FABRIC, "ddp", "freeze", cwd=tmp_path)
    assert code == 1, output
    assert "rank 0 aborted for PeerFailedError of (1,)" in output


def test_a_pending_call_does_not_hold_up_the_exit(tmp_path):
    _, output = python(FABRIC, "ddp", "pending", cwd=tmp_path)
    assert "barrier() of group 'world' unfinished" in output
    assert "rank 1 aborted for AbortedError of (0,)" in output
    assert "terminate called" not in output
