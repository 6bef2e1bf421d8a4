"""Speed and memory, side by side with Stable-Baselines3 and with release 0.1. It needs an idle Linux machine.

The contenders of each part take turns, --rounds times, and the tables give medians.
"""

import dataclasses
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import tyro

sys.path.append(str(Path(__file__).resolve().parent.parent))  # benchmarks/ is not installed

from benchmarks import cycle_cost
from benchmarks.timing import ROOT, Timing, median, time_ppomux, time_sb3
from ppomux.algos.ppo_continuous import Args
from ppomux.algos.support.launch import parse
from ppomux.net.process import usable_cores

# The settings that teams train T1Stand-v0 with. The KL stop is off, so that everyone does the same work.
TEAMS = (
    "--env-id T1Stand-v0 --update-epochs 5 --learning-rate 1e-4 --no-anneal-lr --gamma 0.95 --gae-lambda 0.95 "
    "--clip-coef 0.13 --ent-coef 0.03 --hidden 512 256 128 --init-log-std 0 --no-clip-vloss --no-critic-norm "
    "--desired-kl None"
)
RELEASE, RELEASE_WALK_STEPS = "e268d66", 2_500_000
Part = Literal["walk", "stand", "cycle", "tails", "hopper", "opensim"]


@dataclass
class Options:
    parts: tuple[Part, ...] = ("walk", "stand", "cycle", "tails", "hopper")
    """opensim needs `make opensim`"""
    rounds: int = 3
    whole_walk: bool = True
    """in the walk's part, also time one default run from start to finish"""


def sized(flags: str, envs: int, steps: int, updates: int, minibatch: int | None = 512) -> str:
    """With no `minibatch` size, their number stays the default."""
    flags += f" --num-envs {envs} --num-steps {steps} --total-timesteps {envs * steps * updates}"
    return f"{flags} --num-minibatches {max(1, round(envs * steps / minibatch))}" if minibatch else flags


def ours(flags: str, envs: int, steps: int, updates: int) -> Callable[[], Timing]:
    return partial(time_ppomux, sized(flags, envs, steps, updates))


def theirs(contender: str, flags: str, updates: int) -> Callable[[], Timing]:
    """Stable-Baselines3 with the settings that ppomux takes from `flags`.

    The first round tries one thread and all cores, each for `updates - 1` updates. Later rounds use the better.
    """
    args = json.dumps(dataclasses.asdict(parse(Args, flags.split())))
    settings = sorted({1, usable_cores()})

    def run() -> Timing:
        plan = [settings[-1], *(threads for threads in settings for _ in range(updates - 1))]
        timing, best = time_sb3([contender, args, *map(str, plan)])
        settings[:] = [best]
        print(f"  {contender} runs with {best} thread(s)", file=sys.stderr)
        return timing

    return run


def compare(title: str, contenders: dict[str, Callable[[], Timing]], rounds: int) -> list[Timing]:
    """Print a table whose ratios are to the first contender, and return the medians."""
    timings: dict[str, list[Timing]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            timings[name].append(run())
            print(f"  {name}: {timings[name][-1]}", file=sys.stderr)
    base = median(next(iter(timings.values())))
    print(f"\n| {title} | Steps/s | Range | First update, s | Memory, MiB | Trainer's CPU, µs per step |")
    print("|---" * 6 + "|")
    for name, runs in timings.items():
        rates = [run.steps_per_second for run in runs]
        speed, *rest = (f"{x:.0f} ({x / y:.2f}×)" if y else "" for x, y in zip(median(runs), base, strict=True))
        print(f"| {name} | {speed} | {min(rates):.0f} to {max(rates):.0f} | {' | '.join(rest)} |", flush=True)
    return list(map(median, timings.values()))


def walk(rounds: int) -> float:
    """Each side with its own defaults. Return the seconds that the release, from git's history, would take in all."""
    with tempfile.TemporaryDirectory() as release:
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
        contenders: dict[str, Callable[[], Timing]] = {
            "release 0.1": partial(time_ppomux, "--total-timesteps 51200", Path(release)),
            "this checkout": partial(time_ppomux, "--total-timesteps 102400"),
        }
        then, _ = compare("T1Walk-v0", contenders, rounds)
    return RELEASE_WALK_STEPS / then.steps_per_second


def whole_walk(release_seconds: float) -> None:
    """The README's command, with its start and its evaluations. Its run folder stays, for `ppomux eval`."""
    began = time.monotonic()
    subprocess.run(
        [sys.executable, ROOT / "algos/ppo_continuous.py", "--num-envs", "20"], stdout=sys.stderr, check=True
    )
    seconds = time.monotonic() - began
    print(f"\nThe default walk took {seconds:.0f} s, {seconds / release_seconds:.2f}× the release's", end=" ")
    print(f"{release_seconds:.0f} s at its rate above.", flush=True)


def main(options: Options) -> None:
    rounds = options.rounds
    if "walk" in options.parts:
        release_seconds = walk(rounds)
        if options.whole_walk:
            whole_walk(release_seconds)
    if "stand" in options.parts:
        contenders = {
            "Stable-Baselines3, 20 official servers": theirs("official", sized(TEAMS, 20, 256, 2), 2),
            "ppomux, 20 official servers": ours(f"{TEAMS} --server official", 20, 256, 2),
            "ppomux, fast server, 20 envs": ours(TEAMS, 20, 256, 4),
            "ppomux, fast server, 20 envs, draft physics": ours(f"{TEAMS} --physics draft", 20, 256, 4),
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
        hopper = sized("--env-id Hopper-v4", 8, 256, 8, minibatch=None)
        contenders = {
            "Stable-Baselines3, DummyVecEnv": theirs("dummy", hopper, 4),
            "Stable-Baselines3, SubprocVecEnv": theirs("subproc", hopper, 4),
            "ppomux": partial(time_ppomux, hopper),
        }
        compare("Hopper-v4, 8 envs", contenders, rounds)
    if "opensim" in options.parts:
        compare("8 OpenSimRun-v1 envs", both_ways("--env-id OpenSimRun-v1", 8, 32, 5), rounds)


def both_ways(flags: str, envs: int, steps: int, updates: int) -> dict[str, Callable[[], Timing]]:
    flags += " --envs-per-server 1"
    return {
        "`--lockstep`": ours(f"{flags} --lockstep", envs, steps, updates),
        "asynchronous": ours(flags, envs, steps, updates),
    }


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
