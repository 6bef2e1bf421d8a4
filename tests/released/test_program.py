"""What users wrote against release 0.2: a program, and changed copies of the algorithm files with their runs."""

import importlib.util
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import ppomux as package
from tests.helpers import ROOT
from tests.released.test_pins import actions_along_a_ramp

COPIES = ROOT / "tests/fixtures/release-0.2"


def test_a_program_written_against_release_0_2_still_runs():
    output = subprocess.check_output([sys.executable, ROOT / "tests/released/program.py"], text=True)
    assert output.endswith("The program has run.\n")


@pytest.mark.parametrize("name", ["continuous", "hybrid", "recurrent", "imitate"])
def test_a_changed_copy_opens_its_run_and_goes_on_training(name, ppomux):
    shutil.copytree(COPIES / name, "run")
    file = shutil.copy(f"run/source/my_{name}.py", ".")
    assert actions_along_a_ramp("run", file) == pytest.approx(np.load(COPIES / f"{name}.npy"), abs=1e-5)
    assert "mean return" in ppomux(f"eval run --algorithm {file} --episodes 1 --num-envs 1")

    before = torch.load("run/last.pt")["agent"]
    ppomux(f"train --algorithm {file} --resume run --total-timesteps 128")
    assert package.load("run/last.pt", file).step == 128
    after = torch.load("run/last.pt")["agent"]
    assert all((after[name] != before[name]).any() for name in before if "actor" in name and "weight" in name)
    assert package.train(algorithm=file, config="run/args.json", total_timesteps=32, eval_interval=0).step == 32


def test_a_changed_copy_runs_as_a_script_with_its_own_flag_and_a_robots_defaults():
    file = shutil.copy(COPIES / "continuous/source/my_continuous.py", ".")
    flags = "--num-envs 2 --num-steps 16 --total-timesteps 32 --eval-interval 0 --run-dir run --calm-coef 0.5"
    subprocess.run([sys.executable, file, *flags.split()], check=True)
    saved = torch.load("run/last.pt")
    assert (saved["args"]["calm_coef"], saved["args"]["gamma"]) == (0.5, package.Walk.defaults["gamma"])
    assert saved["description"]["wiring"]["scale_actions"] is False


@pytest.mark.parametrize("suffix", [".pt", ".onnx"])
def test_a_file_that_names_the_old_top_level_envs_opens(suffix, ppomux):
    assert json.loads(ppomux(f"eval {COPIES}/old-names{suffix} --episodes 1 --json"))["env_id"] == "T1Stand-v0"


@pytest.mark.skipif(not importlib.util.find_spec("opensim"), reason="needs OpenSim")
def test_a_checkpoint_that_names_a_wrapper_in_its_old_place_opens(ppomux):
    assert "mean length    1.0" in ppomux(f"eval {COPIES}/stride.pt --episodes 1 --eval-max-steps 1")


@pytest.mark.parametrize("name", ["hybrid", "recurrent"])
def test_a_released_export_plays(name, ppomux):
    assert json.loads(ppomux(f"eval {COPIES}/{name}.onnx --episodes 1 --json"))["mean_length"] > 1
