import argparse
import json
import re
import runpy

import pytest
from harness import ROOT, needs_fsdp
from running import python

TRAIN = ROOT / "examples/train.py"
TEXT = "Grüße aus dem Süden.\nA second line.\n" * 3


@pytest.mark.slow
def test_the_mesh_has_the_losses_of_one_process(tmp_path):
    def losses(*mesh):
        code, output = python(TRAIN, "--steps=25", "--losses=losses.json", *mesh, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
        assert code == 0, output
        assert "The model writes" in output
        return json.loads((tmp_path / "losses.json").read_text())

    alone = losses("--dp=1", "--tp=1")
    assert losses() == pytest.approx(alone, rel=1e-4)
    assert len(alone) == 25
    assert alone[-1] < 0.7 * alone[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["lf", "crlf"])
def test_a_text_is_read_however_it_was_saved(encoding, newline, tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding=encoding, newline=newline)
    assert runpy.run_path(TRAIN)["read_text"](tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read"), (b"short", "has 5 characters"), (TEXT.encode("cp1252"), "not UTF-8 at byte 2")],
    ids=["missing", "short", "cp1252"],
)
def test_a_text_that_cannot_be_used_is_refused(content, message, tmp_path):
    if content:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(argparse.ArgumentTypeError, match=message):
        runpy.run_path(TRAIN)["read_text"](tmp_path / "text")


def test_the_lightning_module(tmp_path):
    code, output = python(ROOT / "examples/lightning_module.py", cwd=tmp_path)
    assert code == 0, output
    assert "256 samples, mean 150.0, spread 29.0" in output
    assert "epoch 4: worst error 0.000" in output


def printed_numbers(example, *arguments, cwd):
    code, output = python(ROOT / "examples" / example, *arguments, cwd=cwd)
    assert code == 0, output
    return [float(number) for number in re.findall(r"(?:loss|accuracy|auroc) (\d+\.\d+)", output)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "alone"),
    [("contrastive.py", ["--ranks=1"]), pytest.param("sharded.py", ["--dp=1", "--tp=1"], marks=needs_fsdp)],
)
def test_training_on_several_ranks_has_the_losses_of_one(example, alone, tmp_path):
    losses = printed_numbers(example, *alone, cwd=tmp_path)
    assert losses[-1] < losses[0] / 2
    assert printed_numbers(example, cwd=tmp_path) == pytest.approx(losses, abs=1e-4)


@pytest.mark.slow
def test_evaluation_on_uneven_shards_is_exact(tmp_path):
    alone = printed_numbers("exact_evaluation.py", "--ranks=1", cwd=tmp_path)
    assert len(alone) == 3
    assert printed_numbers("exact_evaluation.py", cwd=tmp_path) == alone


@pytest.mark.slow
def test_the_failure_tour(tmp_path):
    code, output = python(ROOT / "examples/failure_tour.py", "kill", "keys", cwd=tmp_path)
    assert code == 0, output
    assert re.search(r"PeerFailedError: rank 2 \(host .*, pid \d+\) died", output)
    assert "accuracy 33.67, loss 66.83" in output
    assert re.search(r"MismatchError: ranks disagree on collective \d+ of the default group\n.*self.log", output)


@pytest.mark.slow
def test_the_slow_loader_and_the_drifting_replica_are_named(tmp_path):
    code, output = python(ROOT / "examples/slow_and_drifting.py", cwd=tmp_path)
    assert code == 0, output
    assert re.search(r"diverged between step 32 and step 64.*rank 0 +lr=0.01.*Rank 2 .* loading data", output, re.S)


def survive(folder, *arguments):
    code, output = python(ROOT / "examples/survive.py", "--steps=70", "--ranks=3", *arguments, cwd=folder)
    assert code == 0, output
    (ending,) = re.findall(r"finished step 70 on (\d) ranks with weights (\w+)", output)
    return *ending, len(re.findall(r"Restart \d of 3", output))


@pytest.mark.slow
def test_a_spare_makes_up_for_a_kill_under_lightnings_own_launcher(tmp_path):
    _, weights, _ = survive(tmp_path, "--kills", "--spares=0")
    assert survive(tmp_path, "--kills", "50", "--spares=2") == ("3", weights, 1)
    assert survive(tmp_path, "--kills", "50", "--spares=0")[::2] == ("2", 1)
