"""Kills or freezes a random server again and again during one run, and checks that nothing piles up."""

import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
import tyro

from ppomux.algos.support.curves import read_curves

SERVERS = 4
FLAGS = "--env-id T1Walk-v0 --num-envs 64 --envs-per-server 16 --num-steps 8 --step-timeout 2 --eval-interval 0"
STEPS_PER_FAULT = 2560  # leaves the run time to take them all


@dataclass
class Options:
    faults: int = 100
    seed: int = 0


def servers(trainer: psutil.Process) -> list[psutil.Process]:
    try:
        return [child for child in trainer.children() if "ppomux.envs.robocup.servers.fast" in child.cmdline()]
    except psutil.Error:  # one is being replaced just now
        return []


def main(options: Options) -> None:
    rng = random.Random(options.seed)
    total = (options.faults + 10) * STEPS_PER_FAULT
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        command = [sys.executable, "-m", "ppomux.algos.ppo_continuous", *FLAGS.split(), f"--total-timesteps={total}"]
        trainer = psutil.Popen([*command, f"--run-dir={folder}"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

        def wait_for(condition: Callable[[], object]) -> None:
            while not condition():
                if trainer.poll() is not None:
                    sys.exit(f"FAIL: the run ended early, with status {trainer.returncode}")
                time.sleep(0.05)

        def next_update() -> None:
            events = max(folder.glob("events*"))
            size = events.stat().st_size
            wait_for(lambda: events.stat().st_size > size and len(servers(trainer)) == SERVERS)

        samples, seen, kills = [], set(), 0
        try:
            wait_for((folder / "last.pt").exists)
            next_update()
            for _ in range(options.faults):
                victim, kill = rng.choice(servers(trainer)), rng.random() < 0.5
                victim.kill() if kill else victim.suspend()
                kills += kill
                wait_for(lambda victim=victim: not victim.is_running())  # type: ignore[misc]
                next_update()
                seen.update(children := trainer.children(recursive=True))
                samples.append((trainer.memory_info().rss >> 20, trainer.num_fds(), len(children)))
            status = trainer.wait()
        finally:
            if trainer.poll() is None:
                trainer.kill()
        last = read_curves(folder)["faults/total"][-1]

    # A sample can fall into a restart, so compare the largest of an early and of a late stretch.
    tenth = max(1, len(samples) // 10)
    early, late = (
        [max(column) for column in zip(*part, strict=True)] for part in (samples[tenth : 2 * tenth], samples[-tenth:])
    )
    left = sum(process.is_running() for process in seen)
    print(f"{kills} kills and {options.faults - kills} freezes cut {last.value:.0f} episodes.")
    print(f"The run ended at step {last.step:,} of {total:,} with status {status}, and left {left} processes.")
    for name, before, after in zip(("memory, MiB", "descriptors", "child processes"), early, late, strict=True):
        print(f"The trainer's {name}: {before} early, {after} late")
    if status or left or last.step < total or late[0] > 1.02 * early[0] or late[1] > early[1] or late[2] > early[2]:
        sys.exit("FAIL")


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
