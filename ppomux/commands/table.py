"""Plays a task's trials, and lays their results out as a table."""

from collections.abc import Sequence
from typing import Any

from ppomux.algos.support.evaluation import Policy, evaluate, summarize
from ppomux.envs import SocketVectorEnv, Trials
from ppomux.envs.trials import Episode


def measure(
    trials: Trials, envs: SocketVectorEnv, policy: Policy, ordinary: Sequence[Episode], seed: int, most: int | None
) -> list[dict[str, Any]]:
    """One row per trial. Those that have episodes of their own, at `most` so many, get the means of their metrics."""
    counts = [0 if trial.options is None else min(trial.episodes, most or trial.episodes) for trial in trials.rows]
    wanted = [trial.options for trial, count in zip(trials.rows, counts, strict=True) for _ in range(count)]
    played = iter(evaluate(envs, policy, wanted, seed))
    rows = []
    for trial, count in zip(trials.rows, counts, strict=True):
        episodes = ordinary if trial.options is None else [next(played) for _ in range(count)]
        measured, passed = trial.judge(episodes)
        metrics = {} if trial.options is None else summarize(episodes)["metrics"]
        rows.append(metrics | {"command": trial.name, "goal": trial.goal, "measured": measured, "passed": bool(passed)})
    return rows


def format_rows(rows: Sequence[dict[str, Any]]) -> list[str]:
    lines = [("Trial", "Must reach", "Measured", "")]
    lines += [(row["command"], row["goal"], row["measured"], "pass" if row["passed"] else "FAIL") for row in rows]
    widths = [max(map(len, column)) + 3 for column in zip(*lines, strict=True)]
    return ["".join(map(str.ljust, line, widths)).rstrip() for line in lines]
