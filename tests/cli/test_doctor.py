"""`fabric-pg doctor`."""

import itertools
import json
import os
import re
import select
import subprocess
import sys

import pytest
from harness import in_processes
from hosts import PORT, address_of
from running import fresh_python, python

from fabric_pg._cli import diagnosis, links, main
from fabric_pg._network.pairs import partners
from fabric_pg.testing._ranks import unwrap


def doctor(folder, *arguments):
    """In a forked rank. Returns the exit code, and what it has printed."""
    path = folder / f"printed-{os.getpid()}"
    with path.open("w") as file:
        os.dup2(file.fileno(), 1)
    code = main(["doctor", *arguments])
    return code, json.loads(path.read_text() or "null") if "--json" in arguments else path.read_text()


def alone(folder, *arguments, **variables):
    return in_processes(lambda _: (os.environ.update(variables), doctor(folder, *arguments))[1], 1)[0]


def across(cluster, layout, *arguments):
    """The problems that rank 0 has found, and its whole report."""
    results = unwrap(cluster.endings(lambda _: doctor(cluster.folder, "--json", *arguments), layout))
    report = results[0][1]
    assert results[1:] == [(int(not report["ok"]), None)] * (len(layout) - 1)
    assert results[0][0] == int(not report["ok"])
    return [(problem["ranks"], problem["what"]) for problem in report["problems"]], report


@pytest.mark.parametrize("arguments", [["--help"], ["doctor", "--help"], ["--version"], ["doctor", "--timeout=0"], []])
def test_help_and_bad_usage_import_no_torch(arguments, tmp_path):
    code, output = fresh_python("-X", "importtime", "-m", "fabric_pg", *arguments, cwd=tmp_path)
    assert code == (0 if arguments and "--timeout=0" not in arguments else 2)
    assert re.search("^(usage: )?fabric-pg", output, re.M)
    assert not re.search(r"\| +torch$", output, re.M)


def test_the_script_answers_at_once_too(tmp_path):
    (script := tmp_path / "fabric-pg").write_text("from fabric_pg._cli import main")
    code, output = fresh_python("-X", "importtime", script, "--help", cwd=tmp_path)
    assert (code, "usage: fabric-pg" in output, " torch\n" in output) == (0, True, False)


def test_a_healthy_host(tmp_path):
    code, text = alone(tmp_path, NCCL_DEBUG="INFO", SLURM_NTASKS="4", SLURM_PROCID="0")
    assert code == 0
    for line in (
        r"Versions +python 3.*torch",
        r"Transports +shm, tcp",
        r"lo +up +127\.0\.0\.1.*<- chosen",
        "NCCL_DEBUG=INFO",
    ):
        assert re.search(line, text)
    assert text.endswith("No problems found.\n")


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        ([], {"GLOO_SOCKET_IFNAME": "nothing0"}, "GLOO_SOCKET_IFNAME=nothing0 matches no interface"),
        ([], {"NCCL_SOCKET_IFNAME": "nothing"}, "so NCCL cannot start"),
        (["--transport=ibverbs"], {}, "'ibverbs'"),
        (["--main-address=not a name"], {}, "does not resolve"),
    ],
)
def test_a_problem_comes_with_its_cure(arguments, variables, words, tmp_path):
    code, report = alone(tmp_path, "--json", *arguments, **variables)
    (problem,) = report["problems"]
    assert (code, report["ok"], words in problem["what"], bool(problem["cure"])) == (1, False, True, True)


def test_local_joins_no_job(tmp_path):
    code, report = alone(tmp_path, "--json", "--local", RANK="1", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    assert (code, report["ranks"], report["host"]["main_address"]) == (0, [], "127.0.0.1")


def test_loopback_on_another_host_than_the_main_one(cluster):
    ((code, text),) = unwrap(cluster.endings(lambda _: doctor(cluster.folder, "--interface=lo"), "b"))
    assert (code, "Gloo would bind loopback" in text) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "listed", "is_slow"),
    [(4, ["{}"], True), (4, ["{}", "::ffff:{}"], False), (6, [], True), (6, ["{}"], False)],
)
def test_mute_dns_is_a_problem_just_where_torch_asks_it(cluster, family, listed, is_slow):
    address = address_of("a", family)
    with (cluster.folder / "hosts-a").open("a") as hosts:
        hosts.writelines(f"{form.format(address)} main\n" for form in listed)

    def work(_):
        with cluster.mute_dns() as server:
            # In a new process, since torch stops asking after its first failure.
            program = f"import torch; torch.distributed.TCPStore({address!r}, 0, is_master=True)"
            code, output = fresh_python("-c", program, cwd=cluster.folder, RES_OPTIONS="attempts:1 timeout:1")
            assert code == 0, output
            torch_has_asked = bool(select.select([server], [], [], 0)[0])
            os.environ["RES_OPTIONS"] = "attempts:1 timeout:10"
            problems = doctor(cluster.folder, "--json", "--local")[1]["problems"]
        return torch_has_asked, ["DNS takes over" in problem["what"] for problem in problems]

    assert unwrap(cluster.endings(work, "a", main=address)) == [(is_slow, [True] * is_slow)]


def test_ranks_that_disagree_on_the_world_size(tmp_path):
    def work(rank):
        os.environ["WORLD_SIZE"] = str(2 + rank)
        return doctor(tmp_path)

    code, text = in_processes(work, 2)[0]
    assert (code, bool(re.search(r"disagree on the world size\n.*2 ranks\n.*3 ranks", text))) == (1, True)


def test_under_torchrun(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    code, output = python(*launcher, "-m", "fabric_pg", "doctor", cwd=tmp_path)
    assert (code, output.count("No problems found.")) == (0, 1), output
    assert re.search(r"^  1 .* tcp on lo 127\.0\.0\.1 .* [\d,]+ +[\d,]+$", output, re.M), output


def test_under_srun(cluster):
    def work(rank):
        for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
            del os.environ[name]
        os.environ.update(SLURM_PROCID=str(rank), SLURM_STEP_NUM_TASKS="3", SLURM_STEP_NODELIST="a,b", SLURM_JOB_ID="7")
        return doctor(cluster.folder, "--json")

    (code, report), *_ = unwrap(cluster.endings(work, "aab"))
    assert (code, report["problems"], report["host"]["chosen_interfaces"]) == (0, [], ["eth0"])
    assert [(it["ranks"], it["is_local"]) for it in report["links"]] == [
        ([0, 1], True),
        ([0, 2], False),
        ([1, 2], False),
    ]
    assert all(it["latency_us"] > 0 and it["megabytes_per_second"] > 0 for it in report["links"] + report["ranks"])


@pytest.mark.sample("a-ranks1-reject")
@pytest.mark.parametrize(("host", "ranks", "verdict"), [("b", [2], "drop"), ("a", [0, 1], "reject")])
def test_the_host_that_cannot_be_reached(cluster, host, ranks, verdict):
    cluster.leave_only_the_store(host, verdict)
    ((found, what),), _ = across(cluster, "aabc")
    assert (found, what.startswith("Cannot be reached"), f"on host {host}." in what) == (ranks, True, True)


def throttle(cluster, host):
    cluster.on(host, "tc", "-batch", "-", script="qdisc add dev eth0 root tbf rate 20mbit burst 32kb latency 1s")


@pytest.mark.slow
def test_a_host_that_was_slow_for_a_moment_is_not_blamed(cluster, monkeypatch):
    def join_and_recover(*halves, join=links._join):
        if os.environ["RANK"] == "2":
            subprocess.run(["tc", "qdisc", "replace", "dev", "eth0", "root", "pfifo"], check=True)
        return join(*halves)

    throttle(cluster, "c")
    # It first runs when all links have been timed once.
    monkeypatch.setattr(links, "_join", join_and_recover)
    problems, report = across(cluster, "abc")
    assert (problems, report["ranks"][2]["megabytes_per_second"] > 10) == ([], True)


@pytest.mark.slow
def test_the_host_that_is_slow(cluster):
    throttle(cluster, "c")
    ((ranks, what),), report = across(cluster, "abc")
    assert (ranks, what.startswith("Slow: rank 2 on host c")) == ([2], True)
    assert report["ranks"][2]["megabytes_per_second"] < 10


@pytest.mark.parametrize(
    ("interface", "ranks", "words"), [("docker0", [0, 1], "same address"), ("ib", [0, 1], "matches no interface")]
)
def test_choices_that_cannot_work(cluster, interface, ranks, words):
    problems, report = across(cluster, "ab", f"--interface={interface}")
    assert sorted(rank for found, what in problems if words in what for rank in found) == ranks
    assert report["links"] == []


@pytest.mark.slow
@pytest.mark.parametrize("absent", [0, 2])
def test_a_rank_that_never_starts(absent, tmp_path):
    results = in_processes(lambda rank: None if rank == absent else doctor(tmp_path, "--json", "--timeout=3"), 3)
    code, report = results[absent == 0]
    assert (code, [problem["ranks"] for problem in report["problems"]]) == (1, [[absent]])


@pytest.mark.slow
def test_a_closed_main_port(cluster):
    cluster.filter("b", f"tcp dport {PORT} drop")
    results = unwrap(cluster.endings(lambda _: doctor(cluster.folder, "--timeout=2"), "ab"))
    assert [code for code, _ in results] == [1, 1]
    assert re.search(r"\[rank 1\] Not there after 2 s", results[0][1])
    assert f"store at a:{PORT}" in results[1][1]


@pytest.mark.parametrize("size", [*range(2, 12), 64, 101])
def test_the_tournament_pairs_ranks_both_ways_and_never_twice(size):
    rounds = list(zip(*(partners(rank, size) for rank in range(size)), strict=True))
    pairs = [(rank, peer) for turn in rounds for rank, peer in enumerate(turn) if peer is not None]
    assert all(turn[peer] == rank for turn in rounds for rank, peer in enumerate(turn) if peer is not None)
    assert len(set(pairs)) == len(pairs) >= min(size - 1, 6) * size
    assert size > 8 or set(pairs) == set(itertools.permutations(range(size), 2))


def test_the_rank_with_another_version():
    usual = {"torch": "2.8", "lightning": "2.6", "fabric-pg": "1", "python": sys.version}
    (problem,) = diagnosis.find_odd_versions({0: usual | {"torch": "2.9"}, 1: usual, 2: usual})
    assert (problem.ranks, problem.what) == ([0], "Versions of torch differ: 2.9 on rank 0; 2.8 on ranks 1, 2.")
