"""Catches a task's slips where they happen, before they pass for numbers."""

import math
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
    if not math.isfinite(values.sum()):
        wrong = ~np.isfinite(values.reshape(len(values), -1))
        row = int(wrong.any(1).argmax())
        where = first_value("its result", values[row, ...], wrong[row]) if wrong.any() else "it is too large"
        raise PpomuxError(f"{type(task).__name__}.{method} must give finite numbers, but for one robot {where}")
    return values


def weighted_terms(task: Task, terms: dict[str, np.ndarray], weights: dict[str, float], count: int) -> np.ndarray:
    """The reward terms times their weights, [term, robot]."""
    try:
        table = np.array([terms[name] for name in weights], float).reshape(len(weights), count)
        if math.isfinite(table.sum()):
            return table * np.array(list(weights.values()))[:, None]
    except (KeyError, ValueError):
        pass
    for name in weights:
        if name not in terms:
            raise PpomuxError(f"{type(task).__name__}.advance gave no term {name!r}, though that has a weight")
        checked(task, f"advance's term {name!r}", terms[name], (count,))
    raise PpomuxError(f"{type(task).__name__}.advance gave terms that are too large")
