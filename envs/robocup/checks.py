"""Catches a task's slips where they happen, before they pass for numbers."""

from typing import Any

import numpy as np

from ppomux.envs.batches import first_value
from ppomux.envs.robocup.task import Task
from ppomux.net.errors import PpomuxError


def checked(task: Task, method: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    """What a task's method returned, if it has the right shape and is finite."""
    values = np.asarray(values)
    if values.shape != shape:
        advice = ", as its observation_layout adds up to" if method == "observe" else ""
        raise PpomuxError(f"{type(task).__name__}.{method} gave shape {values.shape}, not {shape}{advice}")
    if np.count_nonzero(np.isfinite(values)) < values.size:
        wrong = ~np.isfinite(values.reshape(len(values), -1))
        row = int(wrong.any(1).argmax())
        where = first_value("its result", values[row, ...], wrong[row])
        raise PpomuxError(f"{type(task).__name__}.{method} must give finite numbers, but for one robot {where}")
    return values


def weighted_terms(task: Task, terms: dict[str, np.ndarray], weights: dict[str, float], count: int) -> np.ndarray:
    """The reward terms times their weights, [term, robot]."""
    try:
        table = np.array([terms[name] for name in weights], float).reshape(len(weights), count)
        table *= np.fromiter(weights.values(), float)[:, None]
        if np.count_nonzero(np.isfinite(table)) == table.size:
            return table
    except (KeyError, ValueError):
        pass
    for name in weights:
        if name not in terms:
            raise PpomuxError(f"{type(task).__name__}.advance gave no term {name!r}, though that has a weight")
        checked(task, f"advance's term {name!r}", terms[name], (count,))
    raise PpomuxError(f"{type(task).__name__}.advance gave terms that are too large")
