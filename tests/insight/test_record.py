"""Every failure leaves one record, and a folder never harms the job."""

import json
import os
import re
import signal
import stat
import tempfile
import time
from pathlib import Path

import lightning as L
import pytest
import torch
from harness import die, endings_of, endings_of_processes, error_of, freeze, in_processes
from insight import launched, record_in, set_up, train_steps, warnings_logged, warnings_of
from running import python

from fabric_pg import PeerFailedError, TorchCollective, restartable
from fabric_pg._insight import folder
from fabric_pg._process import fates


@pytest.fixture
def default_root(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return folder.default_root()


def failing(victim, fault):
    def train(fabric):
        def before(step):
            # Long enough for a status with the step.
            if step == 5 and time.sleep(2) is None and fabric.global_rank == victim:
                fault()

        train_steps(fabric, *set_up(fabric), 9, before)

    return train


@pytest.mark.sample("0")
@pytest.mark.parametrize("victim", [0, 2])
def test_the_record_of_a_killed_rank(victim, tmp_path, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "hunter2")
    endings = endings_of_processes(launched(failing(victim, die), 3, report_dir=tmp_path), 3)
    record, (path,) = record_in(tmp_path), tmp_path.rglob("failure.json")
    assert str(endings[1].error).splitlines()[-1].endswith(f"fabric-pg report {path}")
    assert (record["version"], record["error"], record["ranks"]) == (1, "PeerFailedError", [victim])
    for rank, process in enumerate(record["processes"]):
        assert (process["step"], process["seen"]) == (5, "earlier" if rank == victim else "at the failure")
        assert process["collectives"][-1]["api"] == "DDP's gradient all-reduce"
        assert any(frame.endswith("in train_steps") for frame in process["stacks"]["MainThread"])
    for one in (path.parent, *path.parent.rglob("*")):
        assert stat.S_IMODE(one.stat().st_mode) == (0o700 if one.is_dir() else 0o600)
        assert one.is_dir() or "hunter2" not in one.read_text()
    events = json.loads(path.with_name("timeline.json").read_text())["traceEvents"]
    assert {event["pid"] for event in events if event["name"] == "step 4"} == {0, 1, 2} - {victim}


@pytest.mark.slow
def test_a_frozen_store_host_and_a_raising_rank(tmp_path):
    program = launched(failing(0, freeze), 3, report_dir=tmp_path / "a", heartbeat_timeout=3)
    endings_of_processes(program, 3, deadline=25)
    assert [process["seen"] for process in record_in(tmp_path / "a")["processes"]] == [
        "earlier",
        *["at the failure"] * 2,
    ]
    endings_of_processes(launched(failing(1, lambda: 1 / 0), report_dir=tmp_path / "b"), 2)
    assert "raised ZeroDivisionError" in record_in(tmp_path / "b")["message"]


CRASHING = """
import ctypes, os, sys, time, lightning as L, fabric_pg
from fabric_pg._process import fates
victim, fault, blind = int(sys.argv[1]), sys.argv[2], sys.argv[3:]
if blind:
    fates.Fates._ask_handle = fates._ask_zombie = lambda *_: None
fabric = L.Fabric(accelerator="cpu", devices=2, plugins=[fabric_pg.TorchCollective(report_dir="reports")])
fabric.launch()
def read_batch():
    eval(fault)
if fabric.global_rank == victim:
    time.sleep(0.5)
    read_batch()
fabric.barrier()
"""


@pytest.mark.sample("segfault")
@pytest.mark.parametrize(
    ("victim", "fault", "words", "fate"),
    [
        (1, ["ctypes.string_at(0)"], "crashed with SIGSEGV (segmentation fault)", ("SIGSEGV", None)),
        (0, ["os.abort()", "the kernel tells nothing"], "crashed with SIGABRT", ("SIGABRT", None)),
        (1, ["os._exit(3)"], "exited with code 3", (None, 3)),
        (1, ["os.kill(os.getpid(), 9)"], "killed by SIGKILL, perhaps for lack of memory", ("SIGKILL", None)),
    ],
    ids=["segfault", "abort", "exit", "kill"],
)
def test_how_a_rank_has_died(victim, fault, words, fate, tmp_path):
    (tmp_path / "job.py").write_text(CRASHING)
    _, output = python("job.py", victim, *fault, cwd=tmp_path)
    process = record_in(tmp_path)["processes"][victim]
    assert (words in output, "lack of memory" in output) == (True, fate[0] == "SIGKILL"), output
    assert (process["signal"], process["exit_code"]) == fate
    if "crashed" in words:
        assert "job.py:10 in read_batch" in str(process["stacks"])


def test_the_zombie_tells_where_the_kernel_has_no_handle():
    if (pid := os.fork()) == 0:
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGUSR1)
    watch = fates.Fates()
    watch.watch({1: pid}, lambda: None)
    watch.close()
    alive = watch.of(1)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    dead = watch.of(1)
    os.waitpid(pid, 0)
    assert (alive, dead) == ({}, {"signal": "SIGUSR1"})


@pytest.mark.slow
def test_torchrun_shows_the_cause(tmp_path):
    (tmp_path / "job.py").write_text(CRASHING)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--log-dir={tmp_path}", "--master-addr=127.0.0.1"]
    code, output = python(
        *launcher, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "job.py", 1, "{}['batch']", cwd=tmp_path
    )
    assert code == 1
    assert re.search(r"Root Cause.*PeerFailedError: rank 1 .* raised KeyError.*fabric-pg report", output, re.S), output
    assert [len(list(tmp_path.rglob(name))) for name in ("error.json", "failure.json")] == [2, 1]


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_hosts_that_share_no_folder(victim, cluster, tmp_path):
    def work(rank):
        plugin = TorchCollective(report_dir=tmp_path / "abc"[rank])
        L.Fabric(accelerator="cpu", devices=1, num_nodes=3, strategy="ddp", plugins=plugin).launch(failing(victim, die))

    cluster.endings(work, "abc")
    seen = [process["seen"] for process in record_in(tmp_path / "ca"[victim])["processes"]]
    # With the store, its host has every rank's part. Without, a host knows itself and the next rank.
    assert seen == [["earlier", "never", "at the failure"], ["at the failure", "earlier", "at the failure"]][victim]


@pytest.mark.slow
def test_a_rank_that_is_late_shows_its_line(tmp_path):
    def work(collective):
        return collective.barrier() if collective.rank else time.sleep(6)

    endings_of(work, 2, timeout=1, report_dir=tmp_path)
    record = record_in(tmp_path)
    assert (record["error"], record["processes"][0]["line"].partition(":")[0]) == (
        "CollectiveTimeoutError",
        "test_record.py",
    )


@pytest.mark.slow
def test_a_failure_after_rank_0_has_finished(tmp_path):
    def train(fabric):
        if fabric.global_rank:
            time.sleep(1)
            fabric.collective.abort()

    endings_of_processes(launched(train, report_dir=tmp_path), 2)
    assert record_in(tmp_path)["ranks"] == [1]


def test_success_leaves_nothing_and_the_default_is_private(default_root, tmp_path):
    def train(fabric):
        fabric.barrier()
        return len(list(default_root.glob("*/running-*.json")))

    assert in_processes(launched(train), 2)[0] >= 1
    assert in_processes(launched(train, report_dir=tmp_path / "a b" / "ü"), 2)[0] >= 1
    assert (list(default_root.iterdir()), list((tmp_path / "a b" / "ü").iterdir())) == ([], [])
    assert stat.S_IMODE(default_root.stat().st_mode) == 0o700


def aborting(fabric):
    def abort_once_all_have_launched():
        fabric.barrier()
        if fabric.global_rank:
            fabric.collective.abort()
        fabric.barrier()

    with warnings_logged():
        return error_of(abort_once_all_have_launched)[0]


def test_a_folder_that_cannot_be_written_gives_way_to_the_default(default_root, tmp_path):
    (tmp_path / "file").touch()
    (warning,) = warnings_of(launched(aborting, report_dir=tmp_path / "file" / "reports"), 2)
    assert "`report_dir` cannot be written" in warning
    assert record_in(default_root)["error"] == "AbortedError"


@pytest.mark.slow
def test_without_any_folder_the_job_runs_and_its_error_has_no_path(default_root):
    default_root.mkdir()
    default_root.chmod(0o777)
    assert in_processes(launched(lambda fabric: fabric.all_reduce(torch.ones(()), reduce_op="sum")), 2) == [2, 2]
    assert "fabric-pg report" not in str(in_processes(launched(aborting), 2)[0])
    assert list(default_root.iterdir()) == []


@pytest.mark.slow
def test_a_file_system_that_hangs_holds_up_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr(Path, "mkdir", lambda *args, **kwargs: time.sleep(600))
    assert "aborted the job" in str(in_processes(launched(aborting, report_dir=tmp_path), 2)[0])


@pytest.mark.slow
def test_a_slow_file_system_still_gets_the_record(monkeypatch, tmp_path):
    enter = folder.JobFolder._enter
    monkeypatch.setattr(folder.JobFolder, "_enter", lambda *args: time.sleep(1.3) or enter(*args))
    in_processes(launched(lambda fabric: time.sleep(2) or aborting(fabric), report_dir=tmp_path), 2)
    assert record_in(tmp_path)["error"] == "AbortedError"


@pytest.mark.slow
def test_each_failure_of_a_job_that_recovers_has_its_record(tmp_path):
    def train(fabric):
        if fabric.global_rank == fabric.world_size - 1 > 1:
            die()
        fabric.barrier()
        time.sleep(1)

    endings_of_processes(launched(restartable(train), 4, report_dir=tmp_path), 4)
    records = [json.loads(path.read_text()) for path in tmp_path.rglob("failure.json")]
    assert sorted((record["generation"], record["ranks"]) for record in records) == [(0, [3]), (1, [2])]
    assert {(record["job"], record["error"]) for record in records} == {(records[0]["job"], PeerFailedError.__name__)}


def test_the_oldest_records_make_room(default_root):
    default_root.mkdir(0o700)
    for number in range(120):
        (default_root / f"2000-{number:03}").mkdir()
    in_processes(launched(lambda fabric: fabric.barrier()), 2)
    assert sorted(path.name for path in default_root.iterdir()) == [f"2000-{number:03}" for number in range(21, 120)]
