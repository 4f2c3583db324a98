"""`fabric-pg top` and `fabric-pg report`, on real jobs, and on what is left of them."""

import json
import os
import re
import signal
import socket

import psutil
import pytest
from harness import die, endings_of_processes, in_processes
from insight import Module, command, in_background, launched, wait_until
from models import new_trainer
from running import fresh_python, python

from fabric_pg import TorchCollective
from fabric_pg._cli import main, top
from fabric_pg._cli.console import lines_of
from fabric_pg._insight.folder import is_alive, rank_files
from fabric_pg._process.fates import crashes_in
from fabric_pg._process.processes import namespace

JOB = """
import pathlib, time, lightning as L, fabric_pg
def stuck_here():
    while not pathlib.Path("go").exists():
        time.sleep(0.1)
def train(fabric):
    pathlib.Path(f"up-{fabric.world_size}").touch()
    while True:
        if fabric.global_rank == 1:
            stuck_here()
        if fabric.broadcast(pathlib.Path("end").exists(), 1):
            return
        time.sleep(0.05)
plugin = fabric_pg.TorchCollective(report_dir="reports")
L.Fabric(accelerator="cpu", devices=3, plugins=[plugin]).launch(fabric_pg.restartable(train))
"""

ALL_CRASH = """
import ctypes, os, lightning as L, fabric_pg
fabric = L.Fabric(accelerator="cpu", devices=2, plugins=[fabric_pg.TorchCollective(report_dir="reports")])
fabric.launch()
def decode():
    # Neither rank may see the other die. They meet at a FIFO and crash, with no bytecode between to hand on the GIL.
    libc, mode = ctypes.PyDLL(None), (os.O_RDONLY, os.O_WRONLY)[fabric.global_rank]
    list(map(libc.strlen, map(libc.open, [b"fifo"], [mode])))
fabric.barrier()
decode()
"""


@pytest.fixture
def job(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    with in_background("job.py", cwd=tmp_path, TMPDIR=str(tmp_path)) as process:
        wait_until((tmp_path / "up-3").exists)
        yield process


def one_line(capsys, *arguments):
    assert main(list(map(str, arguments))) == 1
    out, error = capsys.readouterr()
    assert (out, error.count("\n"), error.startswith(f"fabric-pg {arguments[0]}: ")) == ("", 1, True), error
    return error


@pytest.mark.slow
def test_a_job_that_stands_still_then_loses_a_rank_and_ends(job, tmp_path):
    def listening():
        ranks = [psutil.Process(job.pid), *psutil.Process(job.pid).children()]
        return {one.laddr for rank in ranks for one in rank.net_connections() if one.status == "LISTEN"}

    ports = listening()
    code, output = fresh_python("-m", "fabric_pg", "top", "--once", "--stacks", cwd=tmp_path, TMPDIR=str(tmp_path))
    assert code == 0, output
    assert re.search(r"^0 .* waiting .* broadcast\(.* at job.py:11$", output, re.M), output
    assert re.search(r"^1 .* computing .* job.py:[45]$", output, re.M), output
    assert re.search(r"Stack of ranks 0, 2, .*Stack of rank 1, .* in stuck_here", output, re.S), output
    assert listening() == ports

    pids = [rank["pid"] for rank in json.loads(command("top", "--once", "--json", "reports", cwd=tmp_path)[1])["ranks"]]
    os.kill(pids[2], signal.SIGSTOP)
    assert re.search(r"^2 .* silent ", command("top", "--once", "reports", cwd=tmp_path)[1], re.M)
    os.kill(pids[0], signal.SIGSTOP)
    code, output = command("top", "--once", "reports", cwd=tmp_path)
    assert (code, output.count("\n"), "does not answer" in output) == (1, 1, True), output
    for pid in pids:
        os.kill(pid, signal.SIGCONT)

    with in_background("-m", "fabric_pg", "top", "--json", *(tmp_path / "reports").iterdir(), cwd=tmp_path) as watcher:
        wait_until(lambda: '"generation": 0' in watcher.log.read_text())
        os.kill(pids[2], signal.SIGKILL)
        (tmp_path / "go").touch()
        wait_until(lambda: '"generation": 1' in watcher.log.read_text())
        (tmp_path / "end").touch()
        assert (job.wait(60), watcher.wait(60)) == (0, 0)
    *_, last, goodbye = watcher.log.read_text().splitlines()
    assert (len(json.loads(last)["ranks"]), goodbye) == (2, "The job has ended.")


@pytest.mark.slow
def test_a_job_that_was_killed_whole_is_stale(job, tmp_path, capsys):
    ranks = [psutil.Process(job.pid), *psutil.Process(job.pid).children()]
    with in_background("-m", "fabric_pg", "top", "reports", cwd=tmp_path) as watcher:
        wait_until(lambda: "Collective or line" in watcher.log.read_text())
        os.killpg(job.pid, signal.SIGKILL)
        job.wait()
        assert (watcher.wait(60), "have left no record" in watcher.log.read_text()) == (1, True)
    wait_until(lambda: all(not rank.is_running() or rank.status() == "zombie" for rank in ranks))
    assert "is stale" in one_line(capsys, "top", tmp_path / "reports")


@pytest.mark.slow
def test_the_trainers_of_one_program_are_one_job(tmp_path):
    def work(rank):
        trainers = [new_trainer(plugin=TorchCollective(report_dir=tmp_path)) for _ in range(2)]
        for trainer in trainers:
            trainer.fit(Module(batches=3 + trainers.index(trainer)))
        output = command("top", "--once", "--json", tmp_path, cwd=tmp_path)[1] if rank else None
        return trainers[1].strategy.broadcast(output, 1)

    assert [rank["step"] for rank in json.loads(in_processes(work, 2)[0])["ranks"]] == [4, 4]


def pretend_running(path, port):
    path.mkdir()
    process = psutil.Process()
    address = {"version": 1, "job": path.name, "name": path.name, "generation": 0, "size": 2, "program": "train.py"}
    address |= {"host": "a", "pid_namespace": namespace("pid"), "pid": process.pid, "started": process.create_time()}
    (path / "running-0.json").write_text(json.dumps(address | {"opened": 1.0, "store": ["127.0.0.1", port]}))


def test_what_top_cannot_show_is_one_line(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert "no job of yours" in one_line(capsys, "top")
    assert "no job is running in" in one_line(capsys, "top", tmp_path)
    assert "does not exist" in one_line(capsys, "top", tmp_path / "typo")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        pretend_running(tmp_path / "a", closed.getsockname()[1])
        assert "does not answer" in one_line(capsys, "top", tmp_path)
    pretend_running(tmp_path / "b", 0)
    assert "2 jobs are running" in one_line(capsys, "top", tmp_path)
    (tmp_path / "b/running-0.json").write_text('{"version": 1, "job"')
    assert "is damaged" in one_line(capsys, "top", tmp_path / "b")


def test_a_thousand_ranks_fit_a_screen_and_their_text_is_only_text():
    call = {"group": "world", "number": 7, "call": "all_reduce(float32[5], sum)", "api": "", "place": "train.py:9"}
    usual = {"step": 40, "state": "waiting", "call": call, "line": "train.py:9", "waiting": 0.4}
    ranks = [usual | {"rank": rank, "host": f"n{rank // 8}", "stacks": {"Main": ["a"]}} for rank in range(1000)]
    nasty = "[bold red]x[/] \x1b[2J\x9b1m\u202e :smile:"
    ranks[417] |= {"state": "loading", "call": None, "line": nasty, "waiting": 0.01, "stacks": {nasty: [nasty]}}
    lines = lines_of(top.render({"program": nasty, "generation": 0, "ranks": ranks}, with_stacks=True))
    assert len(lines) < 15
    assert re.match(r"0-416, 418-999 +125 hosts +40 +waiting +40% +all_reduce\(float32\[5\]", lines[3])
    assert "\n".join(lines).count(r"[bold red]x[/] \x1b[2J\x9b1m\u202e :smile:") == 4
    scattered = [rank | {"line": f"train.py:{rank['rank'] % 300}"} for rank in ranks]
    assert len(lines_of(top.render({"program": "", "generation": 0, "ranks": scattered}, False))) < 30


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    def train(fabric):
        fabric.barrier()
        die() if fabric.global_rank == 1 else fabric.barrier()

    endings_of_processes(launched(train, 3, report_dir=(folder := tmp_path_factory.mktemp("reports"))), 3)
    return next(folder.rglob("failure.json"))


def test_a_failure_is_explained_from_its_file_or_any_folder_above(record, capsys):
    for path in (record, record.parent, record.parent.parent):
        assert main(["report", str(path)]) == 0
        output = capsys.readouterr().out
        assert re.search(
            r"PeerFailedError: rank 1 .* died.*At fault: rank 1\n.*Last collectives.*Stack of", output, re.S
        )
        assert output.endswith(f"{record.with_name('timeline.json')}\n")
    assert f"fabric-pg report {record.parent}" in one_line(capsys, "top", record.parent)


@pytest.mark.slow
def test_ranks_that_all_crash_at_once_are_explained_by_their_dumps(tmp_path, capsys):
    (tmp_path / "job.py").write_text(ALL_CRASH)
    os.mkfifo(tmp_path / "fifo")
    python("job.py", cwd=tmp_path)
    (folder,) = (tmp_path / "reports").iterdir()
    wait_until(lambda: len(crashes_in(folder)) == 2)
    assert not (folder / "failure.json").exists()
    assert main(["report", str(tmp_path / "reports")]) == 0
    assert re.search(r"SIGSEGV: ranks 0, 1 crashed.*job.py:8 in decode", capsys.readouterr().out, re.S)
    wait_until(lambda: not any(is_alive(json.loads(file.read_text())) for file in rank_files(folder)))
    assert f"fabric-pg report {folder}" in one_line(capsys, "top", tmp_path / "reports")


def test_the_record_of_format_1_still_opens(capsys):
    assert main(["report", os.path.join(os.path.dirname(__file__), "../saved/format1/failure.json")]) == 0
    assert re.search(r"^1 .* \d+\+ +died of SIGSEGV .* in read_batch", capsys.readouterr().out, re.S | re.M)


def test_a_record_is_read_however_it_was_saved_or_is_refused_in_one_line(record, tmp_path, capsys):
    text, path = record.read_text(), tmp_path / "failure.json"
    assert "no record of a failure" in one_line(capsys, "report", tmp_path)
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(json.dumps(json.loads(text), indent=2), encoding, newline="\r\n")
        assert main(["report", str(path)]) == 0
    capsys.readouterr()
    damaged = ["", text[:200], "[]", "\0" * 9, json.dumps(json.loads(text) | {"processes": [3]})]
    damaged += [json.dumps({key: value for key, value in json.loads(text).items() if key != "time"})]
    damaged += [text.replace('"rank": 0', '"rank": Infinity')]
    for content in damaged:
        path.write_text(content)
        assert "is damaged" in one_line(capsys, "report", path)
    path.write_text(json.dumps(json.loads(text) | {"version": 2}))
    assert "Upgrade" in one_line(capsys, "report", path)
