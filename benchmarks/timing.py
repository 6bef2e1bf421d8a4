"""Runs one trainer as a process of its own, and measures it from outside."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from ppomux.algos.support.curves import read_curves
from ppomux.net.process import tree_memory

ROOT = Path(__file__).resolve().parent.parent


class Timing(NamedTuple):
    steps_per_second: float  # real transitions, collection and update together, after the first update
    first_update: float  # seconds from the process's start
    memory: float  # MiB of PSS in the whole process tree, after the first update


def median(timings: list[Timing]) -> Timing:
    return Timing(*map(statistics.median, zip(*timings, strict=True)))


def time_ppomux(flags: str) -> Timing:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        began, memory, _ = _run(
            ["ppomux.algos.ppo_continuous", *flags.split(), "--eval-interval=0", f"--run-dir={folder}"]
        )
        first, *rest = read_curves(folder)["charts/transitions"]
    return Timing(sum(point.value for point in rest) / (rest[-1].time - first.time), first.time - began, memory)


def time_sb3(flags: str) -> tuple[Timing, int]:
    """The timing with the best of the thread settings that `flags` lists, and that setting."""
    began, memory, lines = _run(["benchmarks.sb3_baseline", *flags.split()])
    first, *rest = (json.loads(line.removeprefix("step ")) for line in lines)
    rates = {
        threads: statistics.harmonic_mean([update["rate"] for update in rest if update["threads"] == threads])
        for threads in {update["threads"] for update in rest}
    }
    best = max(rates, key=rates.__getitem__)
    return Timing(rates[best], first["time"] - began, memory), best


def _run(command: list[str]) -> tuple[float, float, list[str]]:
    """Return the start time, the memory at the first progress line, and the progress lines."""
    began, memory, lines = time.time(), 0.0, []
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(
        [sys.executable, "-m", *command], stdout=subprocess.PIPE, text=True, env=environment
    ) as child:
        assert child.stdout
        for line in child.stdout:
            if line.startswith("step "):
                memory = memory or tree_memory(child.pid) / 2**20
                lines.append(line)
    if child.returncode:
        sys.exit(f"error: this failed: python -m {' '.join(command)}")
    return began, memory, lines
