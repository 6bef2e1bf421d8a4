"""Learning results: the settings of each suite, for `ppomux sweep`. Further flags go to the sweep.

    python benchmarks/reference.py mujoco --seeds 1 2 3

It can be stopped and started again. The runs are in runs/reference-SUITE, and their curves in curves.png there.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

NO_VELOCITY = "benchmarks.no_velocity"
SHORT = "--vary env-id Hopper-v4 Walker2d-v4 HalfCheetah-v4 --total-timesteps 3e5"
LEFT_OUT = ["--optimizer adam", "--noise-fade 0", "--ent-coef 0", "--weight-decay 0", "--no-critic-norm"]
LEFT_OUT += ["--bounds-coef 0"]
STEERED = "--env-id Humanoid-v4 --total-timesteps 3e5 --vary desired-kl 0.09 None"  # no other env reaches that KL
SUITES = {
    "mujoco": ["--vary env-id Hopper-v4 Walker2d-v4 HalfCheetah-v4 Ant-v4 Humanoid-v4 --total-timesteps 1e6"],
    "additions": [*(f"{SHORT} {flags}" for flags in ("", *LEFT_OUT)), STEERED],
    "untuned": [
        "--vary env-id Pendulum-v1 InvertedDoublePendulum-v5 Reacher-v5 Pusher-v5 Swimmer-v5 --total-timesteps 2e5"
    ],
    "discrete": ["--vary env-id CartPole-v1 Acrobot-v1 --algorithm ppo_hybrid --total-timesteps 5e5"],
    "memory": [
        f"--env-id {NO_VELOCITY}:CartPoleNoVelocity-v1 --vary algorithm ppo_recurrent ppo_hybrid --total-timesteps 2e5",
        f"--env-id {NO_VELOCITY}:PendulumNoVelocity-v1 --vary algorithm ppo_recurrent ppo_continuous"
        " --total-timesteps 2e5",
    ],
    # These need: pip install minigrid gymnasium-robotics
    "others": [
        "--env-id minigrid:MiniGrid-Empty-8x8-v0 --wrappers minigrid.wrappers:ImgObsWrapper --algorithm ppo_hybrid"
        " --total-timesteps 3e5",
        "--env-id gymnasium_robotics:FetchReachDense-v4 --total-timesteps 1e5",
    ],
}
# The best PPO results that others report. docs/results.md has the sources.
PUBLISHED = {
    "mujoco": "Hopper-v4=3450 Walker2d-v4=4319 HalfCheetah-v4=5819 Ant-v4=3258 Humanoid-v4=787",
    "discrete": "CartPole-v1=490 Acrobot-v1=-86",
}
EVERY_RUN = "--eval-interval 1e9 --eval-episodes 20 --no-animate"  # one evaluation, of the last weights


def ppomux(*words: str) -> None:
    root = {"PYTHONPATH": str(Path(__file__).resolve().parent.parent)}
    if status := subprocess.call([sys.executable, "-m", "ppomux", *words], env=os.environ | root):
        sys.exit(status)


if __name__ == "__main__":
    suite, *flags = sys.argv[1:] or [""]
    if suite not in SUITES:
        sys.exit(f"{__doc__}\nThe suites are {', '.join(SUITES)}.")
    folder = f"runs/reference-{suite}"
    for line in SUITES[suite]:
        ppomux("sweep", "--run-dir", folder, *shlex.split(f"{line} {EVERY_RUN}"), *flags)
    ppomux("compare", folder, "--out", f"{folder}/curves.png", "--reference", *PUBLISHED.get(suite, "").split())
