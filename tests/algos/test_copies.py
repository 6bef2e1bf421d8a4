"""An algorithm file is meant to be copied and changed, and a run remembers which file trained it."""

import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import ppomux as package
from ppomux.algos.support import checkpoint
from tests.algos.test_commands import run_npz
from tests.helpers import COUNTER, ROOT, SMALL, running

STOCK = (ROOT / "algos/ppo_continuous.py").read_text()
TOY = f"--env-id {COUNTER} {SMALL} --total-timesteps 64 --learning-rate 0.05 --run-dir run"
OBS = np.random.default_rng(0).normal(size=(20, 2)).astype(np.float32)


def copy(name, old="", new=""):
    assert old in STOCK
    Path(name).write_text(STOCK.replace(old, new) if old else STOCK)


def test_a_copy_with_another_activation_is_never_run_through_the_stock_network(ppomux, refusal):
    copy("mine.py", "nn.ELU(inplace=True)", "nn.Tanh()")
    with running([sys.executable, "mine.py", *TOY.split()]) as process:
        assert process.wait() == 0
    for command in ("eval run", "play run --video x.gif", "export run", "train --resume run"):
        assert "trained by mine.py" in (message := refusal(command)) and "--algorithm" in message
    assert "computes something else" in refusal("eval run --algorithm ppo_continuous")
    with pytest.raises(package.PpomuxError, match="--algorithm"):
        package.load("run")

    assert "mean return" in ppomux("eval run --algorithm mine.py --episodes 1")
    ppomux("export run --algorithm run/source/mine.py --out p.onnx")
    ppomux("export run --algorithm mine.py --out p.npz")
    w = checkpoint.load(Path("run/last.pt"))["agent"]
    x = ((torch.from_numpy(OBS) - w["obs_normalizer.mean"]) / w["obs_normalizer.var"].sqrt()).float()
    x = torch.tanh(x @ w["actor.0.weight"].T + w["actor.0.bias"]) @ w["actor.2.weight"].T + w["actor.2.bias"]
    exported = onnxruntime.InferenceSession("p.onnx").run(None, {"obs": OBS})[0]
    for actions in (exported, run_npz("p.npz", OBS), package.load("run", "mine.py")(OBS)):
        assert actions == pytest.approx(x.clamp(-1, 1).numpy(), abs=1e-5)


def test_a_run_is_resumed_only_by_its_own_file(ppomux, refusal, caplog):
    copy("mine.py", "- args.ent_coef * entropy", "- entropy")
    copy("other.py", "- args.ent_coef * entropy", "+ entropy")
    ppomux(f"train --algorithm mine.py {TOY}")
    assert "not by this other.py" in refusal("train --algorithm other.py --resume run")
    shutil.copy("other.py", "mine.py")
    assert package.train(algorithm="mine.py", resume="run", total_timesteps=96).step == 96
    assert "mine.py has changed" in caplog.text

    ppomux(f"train {TOY}2")
    assert "trained by algos/ppo_continuous.py" in refusal("train --algorithm mine.py --resume run2")


def test_nothing_in_a_run_folder_is_run_unasked(ppomux, refusal):
    copy("mine.py", "GATHER = ", "open('ran', 'w').close()\nGATHER = ")
    ppomux(f"train --algorithm mine.py {TOY}")
    Path("ran").unlink()
    assert "--algorithm" in refusal("eval run") and not Path("ran").exists()


def test_a_stock_run_stays_stock_after_an_upgrade_but_not_if_its_network_was_edited_in_place(ppomux, refusal):
    copy("unchanged.py")
    ppomux(f"train --algorithm unchanged.py {TOY}")
    saved = checkpoint.load(Path("run/last.pt"))
    saved["origin"]["sha256"] = "that of an earlier release"
    torch.save(saved, "run/last.pt")
    assert package.train(resume="run", total_timesteps=96).step == package.load("run").step == 96

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn, "ELU", lambda inplace: torch.nn.Tanh())
        assert "computes something else" in refusal("export run")
        assert "computes something else" in refusal("train --resume run")


def test_a_format_1_run_of_a_copy_is_known_by_its_source(refusal):
    shutil.copytree(ROOT / "tests/fixtures/format-1/continuous", "run")
    Path("run/source").mkdir()
    copy("run/source/mine.py")
    assert "trained by mine.py" in refusal("export run")


def test_a_network_that_is_no_plain_stack_is_not_exported_as_one(ppomux, refusal):
    copy("mine.py", "return self.bounds(self.sample", "return -self.bounds(self.sample")
    ppomux(f"train --algorithm mine.py {TOY}")
    assert "export it as .onnx" in refusal("export run --algorithm mine.py --out p.npz")
