"""Speed and memory, side by side with Stable-Baselines3. Run it on an otherwise idle Linux machine.

The contenders of each part take turns, --rounds times, and the tables give medians.
"""

import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import tyro

sys.path.append(str(Path(__file__).resolve().parent.parent))  # benchmarks/ is not installed

from benchmarks import cycle_cost
from benchmarks.timing import Timing, median, time_ppomux, time_sb3
from ppomux.net.process import usable_cores

# The settings that teams train T1Stand-v0 with. The KL stop is off, so that everyone does the same work.
TEAMS = (
    "--env-id T1Stand-v0 --update-epochs 5 --learning-rate 1e-4 --no-anneal-lr --gamma 0.95 --gae-lambda 0.95 "
    "--clip-coef 0.13 --ent-coef 0.03 --hidden 512 256 128 --init-log-std 0"
)
Part = Literal["stand", "cycle", "tails", "hopper", "opensim"]


@dataclass
class Options:
    parts: tuple[Part, ...] = ("stand", "cycle", "tails", "hopper")
    """opensim needs `make opensim`"""
    rounds: int = 3


def ours(flags: str, envs: int, steps: int, updates: int, minibatch: int = 512) -> Callable[[], Timing]:
    sizes = f"--num-envs {envs} --num-steps {steps} --total-timesteps {envs * steps * updates}"
    return partial(time_ppomux, f"{flags} {sizes} --num-minibatches {max(1, round(envs * steps / minibatch))}")


def theirs(contender: str, updates: int) -> Callable[[], Timing]:
    """The first round tries one thread and all cores, each for `updates - 1` updates. Later rounds use the better."""
    settings = sorted({1, usable_cores()})

    def run() -> Timing:
        plan = [settings[-1], *(threads for threads in settings for _ in range(updates - 1))]
        timing, best = time_sb3(" ".join(map(str, [contender, *plan])))
        settings[:] = [best]
        print(f"  {contender} runs with {best} thread(s)", file=sys.stderr)
        return timing

    return run


def compare(title: str, contenders: dict[str, Callable[[], Timing]], rounds: int) -> None:
    """Print a table whose ratios are to the first contender."""
    timings: dict[str, list[Timing]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            timings[name].append(run())
            print(f"  {name}: {timings[name][-1]}", file=sys.stderr)
    base = median(next(iter(timings.values())))
    print(f"\n| {title} | Steps/s | Range | First update, s | Memory, MiB |\n|---|---|---|---|---|")
    for name, runs in timings.items():
        rates = [run.steps_per_second for run in runs]
        speed, first, memory = (f"{x:.0f} ({x / y:.2f}×)" for x, y in zip(median(runs), base, strict=True))
        print(f"| {name} | {speed} | {min(rates):.0f} to {max(rates):.0f} | {first} | {memory} |", flush=True)


def main(options: Options) -> None:
    rounds = options.rounds
    if "stand" in options.parts:
        contenders = {
            "Stable-Baselines3, 20 official servers": theirs("stand", 2),
            "ppomux, 20 official servers": ours(f"{TEAMS} --server official", 20, 256, 2),
            "ppomux, fast server, 20 envs": ours(TEAMS, 20, 256, 4),
            "ppomux, fast server, 200 envs × 64 steps": ours(TEAMS, 200, 64, 3),
        }
        compare("T1Stand-v0", contenders, rounds)
        compare("T1Stand-v0, once", {"1,000 envs × 8 steps": ours(TEAMS, 1000, 8, 2)}, 1)
    if "cycle" in options.parts:
        costs = [cycle_cost.measure() for _ in range(rounds)]
        print("\n| CPU per robot cycle | µs | × official model | × trimmed model |\n|---|---|---|---|")
        names = ("Bare `mj_step`, official model", "Bare `mj_step`, trimmed model", "Fast server", "Client")
        for column, name in enumerate(names):
            ratios = " | ".join(f"{statistics.median(c[column] / c[base] for c in costs):.2f}" for base in (0, 1))
            print(f"| {name} | {statistics.median(cost[column] for cost in costs):.0f} | {ratios} |", flush=True)
    if "tails" in options.parts:
        compare("20 sleeping envs", both_ways("--env-id benchmarks.sleepy:Sleepy-v0", 20, 64, 3), rounds)
    if "hopper" in options.parts:
        contenders = {
            "Stable-Baselines3, DummyVecEnv": theirs("hopper-dummy", 3),
            "Stable-Baselines3, SubprocVecEnv": theirs("hopper-subproc", 3),
            "ppomux": ours("--env-id Hopper-v4", 8, 256, 5, minibatch=128),
        }
        compare("Hopper-v4, 8 envs", contenders, rounds)
    if "opensim" in options.parts:
        flags = "--env-id OpenSimRun-v0 --action-repeat 1"
        compare("OpenSimRun-v0, an env per core", both_ways(flags, usable_cores(), 64, 3), rounds)


def both_ways(flags: str, envs: int, steps: int, updates: int) -> dict[str, Callable[[], Timing]]:
    flags += " --envs-per-server 1"
    return {
        "`--lockstep`": ours(f"{flags} --lockstep", envs, steps, updates),
        "asynchronous": ours(flags, envs, steps, updates),
    }


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
