"""Runs one trainer as a process of its own, and measures it from outside."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from ppomux.algos.support.curves import read_curves
from ppomux.net.process import tree_memory

ROOT = Path(__file__).resolve().parent.parent
TAGS = ("charts/transitions", "time/collecting", "time/waiting")


class Timing(NamedTuple):
    steps_per_second: float  # real transitions, collection and update together, after the first update
    first_update: float  # seconds from the process's start
    memory: float  # MiB of PSS in the whole process tree, after the first update
    trainer_cpu: float = 0.0  # µs per step in the trainer's own process, after the first update
    collecting_cpu: float = 0.0  # the part of that which is spent outside updates


def median(timings: list[Timing]) -> Timing:
    return Timing(*map(statistics.median, zip(*timings, strict=True)))


def time_ppomux(flags: str, checkout: Path = ROOT) -> Timing:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        script = [str(checkout / "algos/ppo_continuous.py"), *flags.split(), "--eval-interval=0", f"--run-dir={folder}"]
        began, memory, _, cpu = run(script, checkout)
        curves = read_curves(folder)
    first, *rest = curves["charts/transitions"]
    steps, collecting, waiting = (sum(point.value for point in curves[tag][1:]) for tag in TAGS)
    cpu_seconds = np.ptp(np.interp([first.time, rest[-1].time], [t for t, _ in cpu], [used for _, used in cpu]))
    costs = 1e6 * cpu_seconds / steps, 1e6 * (collecting - waiting) / steps
    return Timing(steps / (rest[-1].time - first.time), first.time - began, memory, *costs)


def time_sb3(arguments: list[str]) -> tuple[Timing, int]:
    """The timing with the best of the thread settings that `arguments` list, and that setting."""
    began, memory, lines, _ = run(["-m", "benchmarks.sb3_baseline", *arguments], ROOT)
    first, *rest = (json.loads(line.removeprefix("step ")) for line in lines)
    rates = {
        threads: statistics.harmonic_mean([update["rate"] for update in rest if update["threads"] == threads])
        for threads in {update["threads"] for update in rest}
    }
    best = max(rates, key=rates.__getitem__)
    return Timing(rates[best], first["time"] - began, memory), best


def run(command: list[str], checkout: Path) -> tuple[float, float, list[str], list[tuple[float, float]]]:
    """Return the start time, the memory at the first progress line, those lines, and samples of the CPU time used."""
    began, memory, lines, cpu = time.time(), 0.0, [], []
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [checkout / "src", checkout]))}  # 0.2 had src/
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, text=True, env=environment) as child:

        def sample(process: psutil.Process) -> None:
            with contextlib.suppress(psutil.Error):
                while child.returncode is None:
                    cpu.append((time.time(), sum(process.cpu_times()[:2])))
                    time.sleep(0.05)

        threading.Thread(target=sample, args=[psutil.Process(child.pid)], daemon=True).start()
        assert child.stdout
        for line in child.stdout:
            if line.startswith("step "):
                memory = memory or tree_memory(child.pid) / 2**20
                lines.append(line)
    if child.returncode:
        sys.exit(f"error: this failed: python {' '.join(command)}")
    return began, memory, lines, cpu
