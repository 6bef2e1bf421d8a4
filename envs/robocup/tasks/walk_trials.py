"""The standard that a walk is held to: fixed commands, each measured for 10 s after 2 s, and staying on its feet."""

from collections.abc import Callable, Sequence

import numpy as np

from ppomux.envs.robocup.t1 import CYCLE
from ppomux.envs.robocup.tasks.walk_controller import Gait
from ppomux.envs.trials import Episode, Trial, Trials

SETTLE_STEPS, MEASURED_STEPS = 100, 500
Metrics = dict[str, float]


class Odometer:
    """Each robot's mean speeds since it settled into its command."""

    def __init__(self, num_envs: int) -> None:
        self._travel = np.zeros((num_envs, 3))  # the sum of forward, sideways and turning speeds
        self._settled_at = np.zeros((num_envs, 3))

    def record(self, ids: np.ndarray, steps: np.ndarray, gait: Gait) -> None:
        self._travel[ids] += gait.motion
        settling = steps == SETTLE_STEPS
        self._travel[ids[settling]], self._settled_at[ids[settling]] = 0, gait.position[settling]

    def read(self, env: int, steps: int, position: np.ndarray) -> Metrics:
        if (steps := steps - SETTLE_STEPS) <= 0:
            return {}
        forward, sideways, turn = self._travel[env] / steps
        drift = np.hypot(*(position - self._settled_at[env])[:2]) / (steps * CYCLE)
        return {"forward": forward, "sideways": sideways, "turn": turn, "drift": drift}


def commanded(name: str, command: Sequence[float], goal: str, shown: str, passes: Callable[[Metrics], bool]) -> Trial:
    """One episode under a fixed command. `shown` is a format for its metrics."""

    def judge(episodes: Sequence[Episode]) -> tuple[str, bool]:
        (episode,) = episodes
        if episode.metrics.get("fell"):
            return f"fell after {episode.length} steps", False
        if "forward" not in episode.metrics:
            return "the task did not measure it", False
        return shown.format(**episode.metrics), passes(episode.metrics)

    return Trial(name, goal, judge, {"command": command, "max_episode_steps": SETTLE_STEPS + MEASURED_STEPS})


def straight(speed: float, straying: float) -> Trial:
    return commanded(
        f"{'forward' if speed > 0 else 'backward'} {abs(speed)} m/s",
        (speed, 0, 0),
        f"within 0.1, turning under {straying}",
        "{forward:.2f} m/s, {turn:+.3f} rad/s",
        lambda m: abs(m["forward"] - speed) <= 0.1 and abs(m["turn"]) < straying,
    )


def sideways(speed: float) -> Trial:
    name, shown = f"sideways {speed:+} m/s", "{sideways:+.2f} m/s"
    return commanded(name, (0, speed, 0), "at least 0.2", shown, lambda m: m["sideways"] * np.sign(speed) >= 0.2)


def turn(rate: float) -> Trial:
    name, shown = f"turn {rate:+} rad/s", "{turn:+.2f} rad/s"
    return commanded(name, (0, 0, rate), "at least 0.65", shown, lambda m: m["turn"] * np.sign(rate) >= 0.65)


def stays_up(episodes: Sequence[Episode]) -> tuple[str, bool]:
    upright = sum(not episode.metrics.get("fell") for episode in episodes)
    return f"{upright} of {len(episodes)}", upright >= 0.95 * len(episodes)


def table(straying: float = 0.05) -> list[Trial]:
    """`straying` bounds the drift in a stand, and the turning on a straight course."""
    return [
        commanded("stand", (0, 0, 0), f"drift under {straying}", "{drift:.3f} m/s", lambda m: m["drift"] < straying),
        *(straight(speed, straying) for speed in (0.5, 1.0, -0.4)),
        *map(sideways, (0.3, -0.3)),
        *map(turn, (0.8, -0.8)),
        commanded("sprint 1.5 m/s", (1.5, 0, 0), "above 1.3", "{forward:.2f} m/s", lambda m: m["forward"] > 1.3),
        Trial("changing commands", "95% without a fall", stays_up),
    ]


WALK_TRIALS = Trials("walk", table(), options={"moderate": True})
