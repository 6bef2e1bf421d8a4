"""One installed name, `ppomux`, which leaves `algos`, `envs` and `net` to the user's project."""

import importlib.util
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
FOLDERS = {"api": "ppomux", "algos": "ppomux/algos", "envs": "ppomux/envs", "net": "ppomux/net"}


def python(*arguments, path=""):
    environment = os.environ | {"PYTHONPATH": str(path)}
    return subprocess.run([sys.executable, *arguments], env=environment, check=True, capture_output=True, text=True)


def test_a_wheel_is_one_whole_package_and_trains_the_env_of_a_project_with_folders_named_like_ours():
    skipped = shutil.ignore_patterns(".*", "runs", "tests", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, "checkout", symlinks=True, ignore=skipped)
    assert not [path for path in Path("checkout").rglob("*") if path.is_symlink()]
    source = {
        Path(FOLDERS[top], f.relative_to(f"checkout/{top}"))
        for top in FOLDERS
        for f in Path("checkout", top).rglob("*.*")
    }
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", ".", "checkout")
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        assert {Path(name) for name in wheel.namelist() if ".dist-info" not in name} == source
        wheel.extractall("site")

    for name in ("envs", "algos", "net"):
        Path(name).mkdir()
        Path(name, "packing.py").write_text(PACKING if name == "envs" else "")
    site = Path("site").resolve()
    assert python("-c", "import algos.packing, ppomux; print(ppomux.envs.__file__)", path=site).stdout.startswith(
        str(site)
    )
    flags = f"--env-id envs.packing:Packing-v0 {SMALL} --total-timesteps 32 --run-dir run".split()
    python(Path(sys.executable).with_name("ppomux"), "train", *flags, path=site)
    assert Path("run/source/packing.py").read_text() == PACKING


def test_a_projects_folder_without_an_init_wins_over_an_installed_package():
    for file, text in (("site/envs/__init__.py", ""), ("envs/packing.py", PACKING)):
        Path(file).parent.mkdir(parents=True)
        Path(file).write_text(text)
    code = "import ppomux; print(ppomux.make('envs.packing:Packing-v0').reset()[0].shape)"
    assert python("-P", "-c", code, path=Path("site").resolve()).stdout == "(1, 3)\n"


@pytest.mark.parametrize("command", ["train", "serve", "eval --env-id T1Walk-v0 --policy zero"])
def test_without_the_robots_package_one_line_says_how_to_get_it(command, monkeypatch, refusal):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *a: None if name == "rcsssmj" else find_spec(name, *a)
    )
    assert refusal(command).endswith("pip install --no-deps rcsssmj==0.2.1") and not list(Path().glob("runs/*"))
