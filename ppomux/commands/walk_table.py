"""The standard that a walk is held to: fixed commands, each measured for 10 s after 2 s, and staying on its feet."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ppomux.algos.support.evaluation import Episode, Policy, play
from ppomux.envs import SocketVectorEnv
from ppomux.envs.robocup.tasks.walk import SETTLE_STEPS

TRIAL_STEPS = SETTLE_STEPS + 500
Metrics = dict[str, float]


class Trial(NamedTuple):
    name: str
    command: tuple[float, float, float]
    goal: str
    measured: str  # a format for the episode's metrics
    passes: Callable[[Metrics], bool]


def _straight(speed: float) -> Trial:
    return Trial(
        f"{'forward' if speed > 0 else 'backward'} {abs(speed)} m/s",
        (speed, 0, 0),
        "within 0.1, turning under 0.05",
        "{forward:.2f} m/s, {turn:+.3f} rad/s",
        lambda m: abs(m["forward"] - speed) <= 0.1 and abs(m["turn"]) < 0.05,
    )


def _sideways(speed: float) -> Trial:
    name, shown = f"sideways {speed:+} m/s", "{sideways:+.2f} m/s"
    return Trial(name, (0, speed, 0), "at least 0.2", shown, lambda m: m["sideways"] * np.sign(speed) >= 0.2)


def _turn(rate: float) -> Trial:
    name, shown = f"turn {rate:+} rad/s", "{turn:+.2f} rad/s"
    return Trial(name, (0, 0, rate), "at least 0.65", shown, lambda m: m["turn"] * np.sign(rate) >= 0.65)


TRIALS = [
    Trial("stand", (0, 0, 0), "drift under 0.05", "{drift:.3f} m/s", lambda m: m["drift"] < 0.05),
    *map(_straight, (0.5, 1.0, -0.4)),
    *map(_sideways, (0.3, -0.3)),
    *map(_turn, (0.8, -0.8)),
    Trial("sprint 1.5 m/s", (1.5, 0, 0), "above 1.3", "{forward:.2f} m/s", lambda m: m["forward"] > 1.3),
]


def measure(envs: SocketVectorEnv, policy: Policy, random_walks: Sequence[Episode], seed: int) -> list[dict[str, Any]]:
    """One row per trial, and one for the episodes with changing commands."""
    envs.reset(seed=seed)
    rows = []
    for start in range(0, len(TRIALS), envs.num_envs):
        trials = TRIALS[start : start + envs.num_envs]
        for env, trial in enumerate(trials):
            envs.async_reset(options={"reset_mask": np.arange(envs.num_envs) == env, "command": trial.command})
        quotas = [int(env < len(trials)) for env in range(envs.num_envs)]
        episodes = {episode.env: episode for finished in play(envs, policy, quotas) for episode in finished}
        rows += [_row(trial, episodes[env]) for env, trial in enumerate(trials)]
    upright, count = sum(not episode.metrics["fell"] for episode in random_walks), len(random_walks)
    survival = {"measured": f"{upright} of {count}", "passed": upright >= 0.95 * count}
    return [*rows, {"command": "changing commands", "goal": "95% without a fall", **survival}]


def _row(trial: Trial, episode: Episode) -> dict[str, Any]:
    if episode.metrics["fell"]:
        measured, passed = f"fell after {episode.length} steps", False
    elif "forward" not in episode.metrics:  # played again after a fault, and so without its command
        measured, passed = "lost to a server fault", False
    else:
        measured, passed = trial.measured.format(**episode.metrics), bool(trial.passes(episode.metrics))
    return {"command": trial.name, "goal": trial.goal, "measured": measured, "passed": passed, **episode.metrics}


def format_rows(rows: Sequence[dict[str, Any]]) -> list[str]:
    cells = [(row["command"], row["goal"], row["measured"], "pass" if row["passed"] else "FAIL") for row in rows]
    return [
        "{:<20}{:<33}{:<26}{}".format(*line).rstrip() for line in [("Command", "Must reach", "Measured", ""), *cells]
    ]
