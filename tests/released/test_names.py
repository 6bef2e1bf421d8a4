"""One installed name, `ppomux`, with the three names of release 0.1 wherever nothing else has them."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.helpers import ROOT, SMALL

PACKING = """
import gymnasium as gym
from gymnasium.envs.classic_control import PendulumEnv

class Packing(PendulumEnv):
    pass

gym.register("Packing-v0", "envs.packing:Packing", max_episode_steps=5)
"""
SAME = """
import envs, net.errors, gymnasium, ppomux
from algos.ppo_continuous import Args, main
from ppomux.algos import ppo_continuous
assert envs.Task is ppomux.Task and Args is ppo_continuous.Args and net.errors.PpomuxError is ppomux.PpomuxError
assert issubclass(gymnasium.spec("T1Stand-v0").kwargs["task"], envs.Task)
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """A wheel's contents, unpacked."""
    folder = tmp_path_factory.mktemp("wheel")
    skipped = shutil.ignore_patterns(".*", "runs", "tests", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, folder / "checkout", symlinks=True, ignore=skipped)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder]
    subprocess.run(build, cwd=folder / "checkout", check=True, capture_output=True)
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / "site")
    return folder / "site"


def python(*arguments, path=""):
    environment = os.environ | {"PYTHONPATH": str(path)}
    return subprocess.run([sys.executable, *arguments], env=environment, check=True, capture_output=True, text=True)


def test_a_wheel_has_one_package(wheel):
    assert {path.name for path in wheel.glob("*/") if "-" not in path.name} - {"__pycache__"} == {"ppomux"}
    assert (wheel / "ppomux/envs/robocup/tasks/walk.py").exists() and (wheel / "ppomux/py.typed").exists()


@pytest.mark.parametrize("kind", ["wheel", "checkout"])
def test_the_released_names_are_the_same_modules(kind, wheel):
    path = wheel if kind == "wheel" else ROOT
    Path("envs/data").mkdir(parents=True)  # a folder without code is no clash
    assert python("-c", SAME + "print(ppomux.__file__)", path=path).stdout.startswith(str(path))


def test_an_algorithm_runs_as_a_module_by_its_released_name():
    assert "--num-envs" in python("-m", "algos.ppo_continuous", "--help").stdout


@pytest.mark.parametrize(("kind", "with_init"), [("wheel", False), ("editable", True)])
def test_a_project_with_folders_of_the_same_names_trains_its_own_env(kind, with_init, wheel):
    for name in ("envs", "algos", "net"):
        Path(name).mkdir()
        Path(name, "packing.py").write_text(PACKING if name == "envs" else "")
        if with_init:
            Path(name, "__init__.py").touch()
    path = wheel if kind == "wheel" else ""
    python("-c", "import algos.packing, ppomux, envs.packing, net.packing", path=path)
    flags = f"--env-id envs.packing:Packing-v0 {SMALL} --total-timesteps 32 --run-dir run".split()
    python(ROOT / "src/bin/ppomux", "train", *flags, path=path)
    assert Path("run/source/packing.py").read_text() == PACKING


def test_a_projects_folder_without_an_init_wins_over_an_installed_package():
    for file, text in (("site/envs/__init__.py", ""), ("envs/packing.py", PACKING)):
        Path(file).parent.mkdir(parents=True)
        Path(file).write_text(text)
    code = "import ppomux; print(ppomux.make('envs.packing:Packing-v0').reset()[0].shape)"
    assert python("-P", "-c", code, path=Path("site").resolve()).stdout == "(1, 3)\n"


@pytest.mark.skipif(not Path(sys.prefix, "share/osim-rl").exists(), reason="needs osim-rl, as .ci/run installs it")
def test_osim_rl_may_have_the_name_envs():
    code = "import envs, ppomux; assert 'osim' in envs.__file__; ppomux.make('OpenSimRun-v0').reset()"
    python("-c", code, path=Path(sys.prefix, "share/osim-rl"))
