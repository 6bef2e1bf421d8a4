"""Learning results: trains each env with its defaults for several seeds, and reports every seed.

    python benchmarks/reference.py              # HalfCheetah, Hopper and Walker2d against CleanRL's published PPO
    python benchmarks/reference.py --suite hybrid

Finished runs under --folder are kept, and unfinished ones are resumed, so it can be stopped and started again.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import tyro

from ppomux.algos.support.curves import read_curves

# By suite: the algorithm, and for each env its steps and CleanRL's published mean return.
SUITES: dict[str, tuple[str, dict[str, tuple[int, str]]]] = {
    "continuous": (
        "ppo_continuous",
        {
            "Hopper-v4": (1_000_000, "2383 ± 272"),
            "Walker2d-v4": (1_000_000, "2288 ± 572"),
            "HalfCheetah-v4": (1_000_000, "1443 ± 46"),
        },
    ),
    "hybrid": ("ppo_hybrid", {"CartPole-v1": (500_000, "490"), "Acrobot-v1": (500_000, "-86")}),
}


@dataclass
class Options:
    suite: Literal["continuous", "hybrid"] = "continuous"
    seeds: tuple[int, ...] = (1, 2, 3)
    folder: Path = Path("runs/reference")
    jobs: int = 2
    """runs at a time, each on one core"""
    curves: Path | None = None
    """also draw the learning curves into this PNG"""


def train(algorithm: str, env_id: str, steps: int, seed: int, folder: Path) -> None:
    if (folder / "last.pt").exists():
        flags = ["--resume", str(folder)]
    else:
        flags = f"--env-id {env_id} --seed {seed} --total-timesteps {steps} --eval-interval 0 --cpus 1".split()
        flags += ["--run-dir", str(folder)]
    if not (points := read_curves(folder).get("charts/SPS")) or points[-1].step < steps:
        subprocess.run(
            [sys.executable, "-m", f"ppomux.algos.{algorithm}", *flags], check=True, stdout=subprocess.DEVNULL
        )


def main(options: Options) -> None:
    algorithm, envs = SUITES[options.suite]
    folders = {(env, seed): options.folder / f"{env}-seed{seed}" for seed in options.seeds for env in envs}
    with ThreadPoolExecutor(options.jobs) as pool:
        jobs = [pool.submit(train, algorithm, env, envs[env][0], seed, path) for (env, seed), path in folders.items()]
        for job in jobs:
            job.result()
    curves = {key: read_curves(folder)["charts/return_last_100"] for key, folder in folders.items()}

    print("| Env | " + " | ".join(f"Seed {seed}" for seed in options.seeds) + " | Mean ± SD | CleanRL |")
    print("|---" * (len(options.seeds) + 3) + "|")
    for env, (_, published) in envs.items():
        returns = [curves[env, seed][-1].value for seed in options.seeds]
        cells = [env, *(f"{value:.0f}" for value in returns), f"{np.mean(returns):.0f} ± {np.std(returns):.0f}"]
        print("| " + " | ".join([*cells, published]) + " |")

    if options.curves:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(3.6 * len(envs), 3), layout="constrained")
        for axes, (env, (_, published)) in zip(figure.subplots(1, len(envs)), envs.items(), strict=True):
            for seed in options.seeds:
                axes.plot(*np.array(curves[env, seed]).T[:2], label=f"seed {seed}", linewidth=1)
            axes.axhline(float(published.split()[0]), color="grey", linestyle="--", label="CleanRL, final")
            axes.set(title=env, xlabel="steps", ylabel="return, last 100 episodes")
            axes.legend(fontsize=8)
        figure.savefig(options.curves, dpi=90)


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
