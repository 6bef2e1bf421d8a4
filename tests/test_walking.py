"""The pretrained walk, and the docs' example task."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import PPOMUX, PRETRAINED, SMALL, docs_code

WALK = PRETRAINED / "t1_walk.pt"


def test_the_pretrained_walk_passes_the_table(ppomux):
    rows = json.loads(ppomux(f"eval {WALK} --episodes 10 --num-envs 10 --json"))["walk"]
    assert len(rows) == 10 and [row for row in rows if not row["passed"]] == []


def test_the_bare_stride_fails_the_table(ppomux):
    output = ppomux("eval --env-id T1Walk-v0 --policy zero --episodes 1")
    assert re.search(r"forward 1.0 m/s .* FAIL", output)


@pytest.mark.parametrize("flags", ["--episodes 10", "--episodes 1 --num-envs 1 --server official"])
def test_the_pretrained_walk_completes_routes(ppomux, flags):
    assert json.loads(ppomux(f"eval {WALK} --env-id T1Route-v0 {flags} --json"))["metrics"]["completed"] >= 0.9


def test_the_docs_example_task_trains_from_another_folder():
    Path("my_tasks.py").write_text(docs_code("skills.md", "class Crouch"))
    flags = f"--env-id my_tasks:T1Crouch-v0 {SMALL} --total-timesteps 64 --run-dir run".split()
    subprocess.run([sys.executable, "-P", *PPOMUX[1:], "train", *flags], check=True)
    assert Path("run/source/my_tasks.py").exists()
