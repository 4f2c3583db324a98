"""`fabric-pg run` adds the plugin to a program that knows nothing of it."""

import signal
import sys

import pytest
from harness import free_port
from insight import in_background, record_in, wait_until
from running import fresh_python

UNAWARE = """
import sys, torch
from {package} import Fabric

def train(fabric):
    fabric.all_reduce(torch.ones(1, dtype=torch.int32 if fabric.global_rank else torch.float32), reduce_op="sum")

if __name__ == "__main__":
    Fabric(accelerator="cpu", devices=2, strategy="{strategy}").launch(train)
"""
LIGHTNING_CLI = """
import lightning.pytorch as pl, lightning.pytorch.cli, lightning.pytorch.demos.boring_classes as boring
import fabric_pg
trainer = pl.cli.LightningCLI(boring.BoringModel, run=False, args=["--trainer.logger=false"]).trainer
own = fabric_pg.GlooCollective()
others = [pl.Trainer(logger=False, plugins=given) for given in (own, iter([pl.plugins.TorchCheckpointIO()]))]
print(trainer.collective._runtime.settings.plain(), others[0].collective is own, others[1].collective)
"""


def run(*arguments, cwd, **environment):
    return fresh_python("-m", "fabric_pg", "run", *arguments, cwd=cwd, **environment)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "strategy", "launcher"),
    [("lightning", "ddp", ""), ("lightning_fabric", "ddp_spawn", ""), ("lightning.fabric", "ddp", "torchrun")],
)
def test_under_each_launcher(package, strategy, launcher, tmp_path):
    (tmp_path / "job.py").write_text(UNAWARE.format(package=package, strategy=strategy))
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    program = [sys.executable, *(torchrun if launcher else []), "job.py"]
    if strategy == "ddp" and not launcher:
        assert fresh_python("job.py", cwd=tmp_path)[0] == 0
    code, output = run("--report-dir", "reports", *program, cwd=tmp_path)
    assert (code, "MismatchError: ranks disagree on collective" in output) == (1, True), output
    assert record_in(tmp_path / "reports")["error"] == "MismatchError"


@pytest.mark.slow
def test_the_options_reach_a_trainer_and_its_own_collective_stays(tmp_path):
    options = ["--timeout=5", "--warn-after", "None", "--check", "True", "--stop-signals", "usr1, SIGUSR2", "--"]
    code, output = run(*options, sys.executable, "-c", LIGHTNING_CLI, cwd=tmp_path)
    assert code == 0, output
    for part in ("'timeout': 5.0", "'warn_after': None", "'check': True", "'stop_signals': (10, 12)", "True TorchColl"):
        assert part in output


def test_the_command_keeps_its_arguments_its_exit_code_and_its_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.greeting = 'hello'")
    script = "import sys; print(greeting, sys.argv[1:], 'torch' in sys.modules); sys.exit(7)"
    result = run(sys.executable, "-c", script, "--timeout", "-h", "--", "a b", cwd=tmp_path, PYTHONPATH=str(tmp_path))
    assert result == (7, "hello ['--timeout', '-h', '--', 'a b'] False\n")


def test_a_signal_goes_to_the_command(tmp_path):
    script = "trap 'exit 42' USR1; touch up; while :; do sleep 0.1; done"
    with in_background("-m", "fabric_pg", "run", "sh", "-c", script, cwd=tmp_path) as process:
        wait_until((tmp_path / "up").exists)
        process.send_signal(signal.SIGUSR1)
        assert process.wait(30) == 42


def test_a_command_that_cannot_run_is_named(tmp_path):
    (tmp_path / "train.py").touch()
    assert run("pyhton", cwd=tmp_path) == (127, "fabric-pg run: cannot run 'pyhton': No such file or directory\n")
    assert run("./train.py", cwd=tmp_path)[1].endswith("Write: fabric-pg run python ./train.py\n")
    for arguments in ([], ["--timeout", "soon", "true"], ["--stop-signals", "KILL", "true"]):
        assert run(*arguments, cwd=tmp_path)[0] == 2
