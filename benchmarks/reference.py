"""Learning results: trains each env of a suite with the defaults for several seeds, and reports every seed.

    python benchmarks/reference.py --suite mujoco

Finished runs under --folder are kept, and unfinished ones are resumed, so it can be stopped and started again.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import tyro

from ppomux.algos.support.curves import read_curves

ROOT = Path(__file__).resolve().parent.parent
EVAL_EPISODES = 20


class Entry(NamedTuple):
    env_id: str
    steps: int
    command: str = "train"
    flags: str = ""
    published: float | None = None  # the best PPO result that others report

    @property
    def name(self) -> str:
        return self.env_id.rpartition(":")[2]


SUITES = {
    "mujoco": [
        Entry("Humanoid-v4", 1_000_000, published=787),
        Entry("Ant-v4", 1_000_000, published=3258),
        Entry("Walker2d-v4", 1_000_000, published=4319),
        Entry("Hopper-v4", 1_000_000, published=3450),
        Entry("HalfCheetah-v4", 1_000_000, published=5819),
    ],
    "discrete": [
        Entry("CartPole-v1", 500_000, "train-hybrid", published=490),
        Entry("Acrobot-v1", 500_000, "train-hybrid", published=-86),
    ],
    "memory": [
        Entry("benchmarks.no_velocity:CartPoleNoVelocity-v1", 200_000, "train-recurrent"),
        Entry("benchmarks.no_velocity:CartPoleNoVelocity-v1", 200_000, "train-hybrid"),
        Entry("benchmarks.no_velocity:PendulumNoVelocity-v1", 200_000, "train-recurrent"),
        Entry("benchmarks.no_velocity:PendulumNoVelocity-v1", 200_000),
    ],
    # These need: pip install minigrid gymnasium-robotics
    "others": [
        Entry("minigrid:MiniGrid-Empty-8x8-v0", 300_000, "train-hybrid", "--wrappers minigrid.wrappers:ImgObsWrapper"),
        Entry("gymnasium_robotics:FetchReachDense-v4", 100_000),
    ],
}


@dataclass
class Options:
    suite: Literal["mujoco", "discrete", "memory", "others"] = "mujoco"
    seeds: tuple[int, ...] = (1, 2, 3)
    folder: Path = Path("runs/reference")
    jobs: int = 2
    """runs at a time, each on one core"""
    curves: Path | None = None
    """also draw the learning curves into this PNG"""


def ppomux(*arguments: object) -> str:
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.check_output([sys.executable, "-m", "ppomux", *map(str, arguments)], env=environment, text=True)


def measure(entry: Entry, seed: int, folder: Path) -> dict[str, Any]:
    """Train if need be. Return the evaluation of the last weights, with the training curve."""
    if not (points := read_curves(folder).get("charts/SPS")) or points[-1].step < entry.steps:
        flags = f"--env-id {entry.env_id} --seed {seed} --total-timesteps {entry.steps} --eval-interval 0 --cpus 1"
        new = [*flags.split(), *entry.flags.split(), "--run-dir", folder]
        ppomux(entry.command, *(["--resume", folder] if (folder / "last.pt").exists() else new))
    if not (file := folder / "reference.json").exists():
        file.write_text(ppomux("eval", folder / "last.pt", "--episodes", EVAL_EPISODES, "--json"))
    result = json.loads(file.read_text()) | {"curve": read_curves(folder)["charts/return_last_100"]}
    print(f"  {folder.name}: {result['mean_return']:.2f} {result['metrics'] or ''}", file=sys.stderr)
    return result


def cell(values: list[float]) -> str:
    digits = 0 if max(map(abs, values)) >= 10 else 2
    return f"**{np.mean(values):.{digits}f}** ({', '.join(f'{value:.{digits}f}' for value in values)})"


def main(options: Options) -> None:
    entries = SUITES[options.suite]
    with ThreadPoolExecutor(options.jobs) as pool:
        jobs = {
            (entry, seed): pool.submit(measure, entry, seed, options.folder / f"{entry.name}-{entry.command}-{seed}")
            for seed in options.seeds
            for entry in entries
        }
        results = {entry: [jobs[entry, seed].result() for seed in options.seeds] for entry in entries}

    print("| Env | Command | Last 100 in training | Noiseless | Success | Published |\n|---|---|---|---|---|---|")
    for entry, runs in results.items():
        returns = cell([run["curve"][-1].value for run in runs]), cell([run["mean_return"] for run in runs])
        success = cell([run["metrics"]["success"] for run in runs]) if "success" in runs[0]["metrics"] else ""
        print(f"| {entry.name} | `{entry.command}` | {' | '.join(returns)} | {success} | {entry.published or ''} |")
    if options.curves:
        draw(results, options.seeds, options.curves)


def draw(results: dict[Entry, list[dict[str, Any]]], seeds: tuple[int, ...], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3 * len(results), 2.8), layout="constrained")
    for axes, (entry, runs) in zip(figure.subplots(1, len(results)), results.items(), strict=True):
        for seed, run in zip(seeds, runs, strict=True):
            axes.plot(*np.array(run["curve"]).T[:2], label=f"seed {seed}", linewidth=1)
        if entry.published:
            axes.axhline(entry.published, color="grey", linestyle="--", label="published, final")
        axes.set(title=entry.name, xlabel="steps")
    figure.axes[0].set(ylabel="return, last 100 episodes")
    figure.axes[0].legend(fontsize=8)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
