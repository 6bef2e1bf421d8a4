"""Speed and memory, side by side with Stable-Baselines3 and with the last release. It needs an idle Linux machine.

The contenders of each part take turns, --rounds times, and the tables give medians.
"""

import dataclasses
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import tyro

sys.path.append(str(Path(__file__).resolve().parent.parent))  # benchmarks/ is not installed

from benchmarks import cycle_cost, stepping
from benchmarks.timing import ROOT, Timing, median, run, time_ppomux, time_sb3
from ppomux.algos.ppo_continuous import Args
from ppomux.algos.support.launch import parse
from ppomux.net.process import usable_cores

# The settings that teams train T1Stand-v0 with. The KL stop is off, so that everyone does the same work.
TEAMS = (
    "--env-id T1Stand-v0 --update-epochs 5 --learning-rate 1e-4 --no-anneal-lr --gamma 0.95 --gae-lambda 0.95 "
    "--clip-coef 0.13 --ent-coef 0.03 --hidden 512 256 128 --init-log-std 0 --no-clip-vloss --no-critic-norm "
    "--desired-kl None --final-ent-scale 1 --weight-decay 0"
)
ADAM = "--optimizer adam"  # as in Stable-Baselines3, and in the release, which has no such flag
RELEASE = "d2bb38a"
Part = Literal["walk", "stand", "cycle", "tails", "hopper", "stepping", "opensim"]


@dataclass
class Options:
    parts: tuple[Part, ...] = ("walk", "stand", "cycle", "tails", "hopper", "stepping")
    """opensim needs `make opensim`"""
    rounds: int = 3
    whole_walk: bool = False
    """also time one default walk from start to finish, here and in the release"""


def sized(flags: str, envs: int, steps: int, updates: int, minibatch: int | None = 512) -> str:
    """With no `minibatch` size, their number stays the default."""
    flags += f" --num-envs {envs} --num-steps {steps} --total-timesteps {envs * steps * updates}"
    return f"{flags} --num-minibatches {max(1, round(envs * steps / minibatch))}" if minibatch else flags


def ours(flags: str, envs: int, steps: int, updates: int, checkout: Path = ROOT) -> Callable[[], Timing]:
    return partial(time_ppomux, sized(flags, envs, steps, updates), checkout)


def theirs(contender: str, flags: str, updates: int) -> Callable[[], Timing]:
    """Stable-Baselines3 with the settings that ppomux takes from `flags`.

    The first round tries one thread and all cores, each for `updates - 1` updates. Later rounds use the better.
    """
    args = json.dumps(dataclasses.asdict(parse(Args, flags.split())))
    settings = sorted({1, usable_cores()})

    def once() -> Timing:
        plan = [settings[-1], *(threads for threads in settings for _ in range(updates - 1))]
        timing, best = time_sb3([contender, args, *map(str, plan)])
        settings[:] = [best]
        print(f"  {contender} runs with {best} thread(s)", file=sys.stderr)
        return timing

    return once


def compare(title: str, contenders: Mapping[str, Callable[[], Timing]], rounds: int) -> list[Timing]:
    """Print a table whose ratios are to the first contender, and return the medians."""
    timings: dict[str, list[Timing]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, once in contenders.items():
            timings[name].append(once())
            print(f"  {name}: {timings[name][-1]}", file=sys.stderr)
    base = median(next(iter(timings.values())))
    print(f"\n| {title} | Steps/s | Range | First update, s | Memory, MiB | Trainer's CPU, µs per step | Collecting |")
    print("|---" * 7 + "|")
    for name, runs in timings.items():
        rates = [timing.steps_per_second for timing in runs]
        speed, *rest = (f"{x:.0f} ({x / y:.2f}×)" if y else "" for x, y in zip(median(runs), base, strict=True))
        print(f"| {name} | {speed} | {min(rates):.0f} to {max(rates):.0f} | {' | '.join(rest)} |", flush=True)
    return list(map(median, timings.values()))


def whole_walk(checkout: Path) -> float:
    """The seconds of the README's command, with its start and its evaluations."""
    with tempfile.TemporaryDirectory() as scratch:
        began = time.monotonic()
        run([str(checkout / "algos/ppo_continuous.py"), "--num-envs=20", f"--run-dir={scratch}/run"], checkout)
        return time.monotonic() - began


def main(options: Options) -> None:
    with tempfile.TemporaryDirectory() as release:
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
        measure(options, Path(release))


def measure(options: Options, release: Path) -> None:
    rounds, both = options.rounds, {"the release": release, "this checkout": ROOT}
    if "walk" in options.parts:  # each side with its own defaults
        walks = {name: partial(time_ppomux, "--total-timesteps 102400", where) for name, where in both.items()}
        compare("T1Walk-v0", walks, 2 * rounds)
    for name, where in both.items() if options.whole_walk else ():
        print(f"\nThe default walk took {whole_walk(where):.0f} s in {name}.", flush=True)
    if "stand" in options.parts:
        contenders = {
            "Stable-Baselines3, 20 official servers": theirs("official", sized(TEAMS, 20, 256, 2), 2),
            "ppomux, 20 official servers": ours(f"{TEAMS} {ADAM} --server official", 20, 256, 2),
            "the release, fast server, 20 envs": ours(TEAMS, 20, 256, 4, release),
            "ppomux, fast server, 20 envs": ours(f"{TEAMS} {ADAM}", 20, 256, 4),
            "ppomux, fast server, 20 envs, draft physics": ours(f"{TEAMS} {ADAM} --physics draft", 20, 256, 4),
            "ppomux, fast server, 1,000 envs × 8 steps": ours(f"{TEAMS} {ADAM}", 1000, 8, 3),
        }
        compare("T1Stand-v0", contenders, rounds)
    if "cycle" in options.parts:
        print("\n| CPU per robot cycle, µs | Bare `mj_step` | Fast server | Ratio |\n|---|---|---|---|")
        for physics in ("draft", "exact"):
            costs = [cycle_cost.measure(physics) for _ in range(rounds)]
            bare, server = sorted(costs, key=lambda cost: cost.server / cost.physics)[rounds // 2]
            print(f"| {physics} | {bare:.0f} | {server:.0f} | {server / bare:.2f}× |", flush=True)
    if "tails" in options.parts:
        sleepy = "--env-id benchmarks.sleepy:Sleepy-v0"
        before = {"the release, asynchronous": ours(f"{sleepy} --envs-per-server 1", 20, 64, 5, release)}
        compare("20 sleeping envs", both_ways(sleepy, 20, 64, 5) | before, rounds)
    for title, makers in stepping.TABLES.items() if "stepping" in options.parts else ():
        stepping.compare(title, makers, 5 * rounds)
    if "hopper" in options.parts:
        hopper = sized(f"--env-id Hopper-v4 {ADAM}", 8, 256, 8, minibatch=None)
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
