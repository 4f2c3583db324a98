"""On versions newer than the tested ones, a job gets one warning, or an error that lists what is missing."""

import json
import re

import pytest
from harness import ROOT
from running import python

from fabric_pg._patches.versions import NEWEST_TESTED

NEXT = {name: f"{major}.{minor + 1}" for name, (major, minor) in NEWEST_TESTED.items()}
TESTED = {name: f"{major}.{minor}" for name, (major, minor) in NEWEST_TESTED.items()}
NIGHTLY = f"{NEXT['torch']}.0a0+git1234"
WARNING = "fabric_pg has not been tested with"


def torch_is(version):
    return f"torch.__version__ = type(torch.__version__)({version!r})"


NEWER_TORCH = torch_is(NIGHTLY)
NEWER_LIGHTNING = (
    f"L.__version__ = '{NEXT['lightning']}.0rc1'; "
    # What is needed from 2.5.2 on, in case an older one is installed.
    "L.pytorch.loops._TrainingEpochLoop._broadcast_sigterm_tensor = None"
)
# By the statement that removes each. Only the first is read as the package is imported.
REMOVALS = {
    "torch._C._InferenceMode": "del torch._C._InferenceMode",
    "torch._C._distributed_c10d.ProcessGroupGloo._Options": "del torch._C._distributed_c10d.ProcessGroupGloo._Options",
    "lightning.pytorch.Trainer._run": "del L.Trainer._run",
    "lightning.fabric.strategies.DDPStrategy._ddp_kwargs": "L.fabric.strategies.DDPStrategy.__init__ = lambda _: None",
}
AT_IMPORT, *LATER = REMOVALS


def run(folder, *lines, launcher=(), **variables):
    # Triton would report what the fork server has frozen as leaks, at exit.
    (folder / "job.py").write_text("\n".join(["import gc, sys, torch, lightning as L", "gc.unfreeze()", *lines]))
    return python(*launcher, "job.py", cwd=folder, timeout=120, **variables)


def doctor(folder, removed, *arguments, **variables):
    """Runs it as the installed script does."""
    fakes = [NEWER_TORCH, *(REMOVALS[name] for name in removed), f"sys.argv = {['fabric-pg', 'doctor', *arguments]}"]
    return run(folder, *fakes, "from fabric_pg._cli import main", "sys.exit(main())", **variables)


def names_in(text):
    return re.findall(r"^ +((?:torch|lightning)\.[\w.]+)$", text, re.M)


def test_the_tested_versions_are_the_newest_end_of_ci():
    pinned = dict(re.findall(r"^(\w+)==(\d+\.\d+)", (ROOT / ".ci/newest.txt").read_text(), re.M))
    pinned["python"] = re.search(r"NEWEST_PYTHON:-python([\d.]+)", (ROOT / ".ci/versions").read_text())[1]
    assert pinned == TESTED


def test_the_package_has_no_upper_bound():
    requirements = re.search(r"^requires-python.*?^\]", (ROOT / "pyproject.toml").read_text(), re.M | re.S)[0]
    assert set(re.findall(r"[<>=~!]+(?=\d)", requirements)) == {">="}


@pytest.mark.sample("2.9.1")
@pytest.mark.parametrize("version", [f"{TESTED['torch']}.9+cu130", f"{TESTED['torch']}.0a0+git1234", "2.9.1"])
def test_a_tested_version_is_silent_and_has_no_name_looked_up(version, tmp_path):
    program = "import fabric_pg", "fabric_pg.TorchCollective()"
    assert run(tmp_path, torch_is(version), "del L.Trainer._run", *program) == (0, "")


@pytest.mark.sample("both")
@pytest.mark.parametrize(
    ("fake", "named"),
    [
        (NEWER_TORCH, f"torch {NIGHTLY},"),
        (torch_is("3.0.0"), "torch 3.0.0,"),
        ("torch.__version__ = 'unknown'", "torch unknown,"),
        (NEWER_LIGHTNING, f"lightning {NEXT['lightning']}.0rc1,"),
        (f"{NEWER_TORCH}; {NEWER_LIGHTNING}", f"torch {NIGHTLY} and lightning"),
        # A faked `sys.version_info` would send the other libraries astray.
        ("fabric_pg._patches.versions.NEWEST_TESTED['python'] = (3, 9)", "python 3."),
    ],
    ids=["nightly", "major", "no number", "lightning", "both", "python"],
)
def test_a_newer_version_gets_one_warning(fake, named, tmp_path):
    code, output = run(tmp_path, "import fabric_pg", fake, "fabric_pg.TorchCollective(), fabric_pg.GlooCollective()")
    (line,) = output.splitlines()
    assert (code, line.startswith(f"{WARNING} {named}")) == (0, True), line


def test_the_import_is_silent_even_if_a_name_is_missing(tmp_path):
    assert run(tmp_path, NEWER_TORCH, *(REMOVALS[name] for name in LATER), "import fabric_pg") == (0, "")


TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "launcher"),
    [("ddp", ()), ("ddp_spawn", ()), ("ddp_fork", ()), ("ddp", (*TORCHRUN, "--local-addr=127.0.0.1"))],
    ids=["ddp", "spawn", "fork", "torchrun"],
)
def test_a_job_runs_with_one_warning(strategy, launcher, tmp_path):
    code, output = run(
        tmp_path,
        NEWER_TORCH,
        "import fabric_pg",
        "collective = fabric_pg.TorchCollective()",
        "def train(fabric): print(f'sum {fabric.collective.sum(1)}', flush=True)",
        "if __name__ == '__main__':",
        f"    L.Fabric(accelerator='cpu', strategy={strategy!r}, devices=2, plugins=[collective]).launch(train)",
        launcher=launcher,
    )
    assert (code, output.count("sum 2"), output.count(WARNING)) == (0, 2, 1), output


@pytest.mark.parametrize(("removed", "error"), [(LATER, "RuntimeError"), ([*REMOVALS], "ImportError")])
def test_all_missing_names_are_listed_on_any_rank(removed, error, tmp_path):
    removals = [REMOVALS[name] for name in removed]
    code, output = run(tmp_path, NEWER_TORCH, *removals, "import fabric_pg", "fabric_pg.TorchCollective()", RANK="1")
    message = output.partition(f"\n{error}: fabric_pg cannot attach to torch {NIGHTLY} and lightning")[2]
    assert (code, names_in(message), WARNING in output) == (1, sorted(removed), False), output
    assert f"Upgrade fabric-pg, or install an official release of torch {TESTED['torch']}" in message


def test_an_import_that_fails_for_another_reason_keeps_its_error(tmp_path):
    code, output = run(tmp_path, NEWER_TORCH, "sys.modules['psutil'] = None", "import fabric_pg")
    assert (code, "psutil" in output.splitlines()[-1], "cannot attach" in output) == (1, True, False), output


@pytest.mark.slow
def test_the_doctor_notes_an_untested_version(tmp_path):
    code, output = doctor(tmp_path, [], "--json")
    report = json.loads(output)
    assert (code, report["ok"], report["notes"][0].startswith(f"{WARNING} torch {NIGHTLY}")) == (0, True, True)
    code, text = doctor(tmp_path, [])
    assert (code, text.count(WARNING), f"Notes\n  - {WARNING}" in text) == (0, 1, True), text


@pytest.mark.parametrize("removed", [LATER, [AT_IMPORT]], ids=["imported", "not imported"])
@pytest.mark.slow
def test_the_doctor_lists_missing_names_as_a_problem(removed, tmp_path):
    code, output = doctor(tmp_path, removed, "--json")
    (problem,) = (report := json.loads(output))["problems"]
    assert (code, report["ok"], names_in(problem["what"])) == (1, False, sorted(removed))
    code, text = doctor(tmp_path, removed)
    assert (code, names_in(text), f"Cure: {problem['cure']}" in text) == (1, sorted(removed), True), text


def test_the_doctor_joins_no_job_without_the_names(tmp_path):
    code, output = doctor(tmp_path, LATER, "--json", RANK="0", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    (problem,) = json.loads(output)["problems"]
    assert (code, names_in(problem["what"])) == (1, sorted(LATER))
