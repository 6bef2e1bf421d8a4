"""Plays a task's trials, and lays their results out as a table."""

from collections.abc import Sequence
from typing import Any

from ppomux.algos.support.evaluation import Policy, evaluate, summarize
from ppomux.envs import SocketVectorEnv, Trials
from ppomux.envs.trials import Episode


def measure(
    trials: Trials, envs: SocketVectorEnv, policy: Policy, ordinary: Sequence[Episode], seed: int
) -> list[dict[str, Any]]:
    """One row per trial. Those that have episodes of their own also get the means of their metrics."""
    wanted = [trial.options for trial in trials.rows if trial.options is not None for _ in range(trial.episodes)]
    played = iter(evaluate(envs, policy, wanted, seed))
    rows = []
    for trial in trials.rows:
        episodes = ordinary if trial.options is None else [next(played) for _ in range(trial.episodes)]
        measured, passed = trial.judge(episodes)
        metrics = {} if trial.options is None else summarize(episodes)["metrics"]
        rows.append(metrics | {"command": trial.name, "goal": trial.goal, "measured": measured, "passed": bool(passed)})
    return rows


def format_rows(rows: Sequence[dict[str, Any]]) -> list[str]:
    lines = [("Command", "Must reach", "Measured", "")]
    lines += [(row["command"], row["goal"], row["measured"], "pass" if row["passed"] else "FAIL") for row in rows]
    widths = [max(map(len, column)) + 3 for column in zip(*lines, strict=True)]
    return ["".join(map(str.ljust, line, widths)).rstrip() for line in lines]
