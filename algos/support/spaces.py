"""From what an env returns to a network's inputs."""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, MultiBinary

from ppomux.algos.support.actions import NO_BOUND, ActionLayout
from ppomux.algos.support.console import warn_once
from ppomux.algos.support.pictures import Pictures
from ppomux.algos.support.wiring import FORMAT_1, Wiring
from ppomux.envs.batches import Leaf, choices, first_value, leaves, one_line, split
from ppomux.envs.driver import CRITIC_INPUTS
from ppomux.net.errors import PpomuxError

LARGEST = 1e15  # the square of a larger value, summed over a rollout, may overflow a float32
WIDE = 10.0  # bounds within this need no scaling to start with


def _leaf_size(leaf: Leaf) -> int:
    return math.prod(leaf.shape) if isinstance(leaf, Box | MultiBinary) else int(choices(leaf)[0].sum())


def _flatten_leaf(leaf: Leaf, batch: np.ndarray) -> np.ndarray:
    rows = batch.reshape(len(batch), -1)
    if isinstance(leaf, Box | MultiBinary):
        return as_float32(rows, "observation")
    counts, starts = choices(leaf)
    options = [start + np.arange(count) for count, start in zip(counts, starts, strict=True)]
    one_hot = np.concatenate([rows[:, n, None] == values for n, values in enumerate(options)], axis=1, dtype=np.float32)
    if one_hot.sum() < rows.size:
        warn_once(f"an observation lies outside its space, {one_line(leaf)}, and the network sees it as no option")
    return one_hot


def as_float32(rows: np.ndarray, name: str) -> np.ndarray:
    if rows.dtype.kind == "f" and rows.size and not float(np.abs(rows).max()) < LARGEST:
        wrong = ~(np.abs(rows.astype(float)) < LARGEST)
        row = np.argwhere(wrong)[0, 0]
        raise PpomuxError(
            f"the env's {first_value(name, rows[row, ...], wrong[row])}, and networks need values within ±{LARGEST:g}"
        )
    return rows.astype(np.float32, copy=False)


def flat_size(space: gym.Space) -> int:
    return sum(map(_leaf_size, leaves(space)))


def flatten(space: gym.Space, batch: Any) -> np.ndarray:
    """A batch of observations as float32 rows: a Dict in the order of its sorted keys, and choices one-hot."""
    if isinstance(space, Box):
        return _flatten_leaf(space, batch)
    return np.hstack([_flatten_leaf(*pair) for pair in zip(leaves(space), split(space, batch), strict=True)])


def first_guess(parts: gym.Space | Sequence[Leaf]) -> tuple[np.ndarray, np.ndarray]:
    """A mean and a spread for each flat value, until they are measured: its bounds' if those are wide, or 0 and 1."""
    means, spreads = [np.empty(0)], [np.empty(0)]
    for leaf in leaves(parts) if isinstance(parts, gym.Space) else parts:
        mean, spread = np.zeros(_leaf_size(leaf)), np.ones(_leaf_size(leaf))
        if isinstance(leaf, Box):
            low, high = leaf.low.ravel().astype(float), leaf.high.ravel().astype(float)
            reach = np.maximum(np.abs(low), np.abs(high))
            wide = (reach > WIDE) & (reach < NO_BOUND) & (low < high)
            mean[wide], spread[wide] = (low[wide] + high[wide]) / 2, (high[wide] - low[wide]) / 2
        means.append(mean)
        spreads.append(spread)
    return np.concatenate(means), np.concatenate(spreads)


def numbers(info: dict[str, Any], key: str) -> np.ndarray | int:
    """An info entry that must be one number per env. It is 0 where it is missing."""
    column = info.get(key, 0)
    if isinstance(column, np.ndarray) and (column.ndim != 1 or column.dtype.kind not in "biuf"):
        raise PpomuxError(f'info["{key}"] must be a number, got {column[info[f"_{key}"]][0]!r:.60}')
    return column


def critic_inputs(info: dict[str, Any], count: int, wiring: Wiring) -> np.ndarray:
    """What the env tells the critic alone, [count, n]."""
    blank = np.zeros((count, wiring.critic_inputs), np.float32)
    if not wiring.critic_inputs:
        return blank
    rows, given = info.get(CRITIC_INPUTS, blank), info.get(f"_{CRITIC_INPUTS}", False) | info.get("fault", False)
    if not np.all(given) or rows.dtype.kind not in "biuf" or rows.size != blank.size:
        raise PpomuxError(f'info["{CRITIC_INPUTS}"] must hold {wiring.critic_inputs} numbers at every reset and step')
    return as_float32(rows.reshape(blank.shape), CRITIC_INPUTS)


def action_mask(info: dict[str, Any], count: int, actions: ActionLayout) -> np.ndarray:
    """Which options are legal, [count, options]. All are, for an env that gives no mask."""
    legal = np.ones((count, sum(actions.options)), bool)
    if "action_mask" not in info:
        return legal
    given = info["_action_mask"]
    if info["action_mask"].dtype == object:  # the server has put its objection in a mask's place
        objections = [mask for mask in info["action_mask"] if isinstance(mask, str)]
        raise PpomuxError(objections[0] if objections else "the envs' action masks differ in size")
    masks = info["action_mask"].reshape(count, -1)
    if masks.shape != legal.shape:
        raise PpomuxError(f"action_mask has {masks.shape[1]} entries, but there are {legal.shape[1]} options")
    return (masks != 0) | ~given[:, None]


class HybridInputs:
    """What `ppo_hybrid.py` reads from an env: a vector, an image, which options are legal, and the objective."""

    def __init__(self, space: gym.Space, actions: ActionLayout, num_objectives: int, wiring: Wiring = FORMAT_1) -> None:
        self._space, self._actions, self._num_objectives = space, actions, num_objectives
        self.pictures = Pictures(leaves(space), wiring)
        self._vectors = {n: leaf for n, leaf in enumerate(leaves(space)) if n not in self.pictures.axes}
        self.vector_guess = first_guess(list(self._vectors.values()))
        self.vector_size, self.image_shape = len(self.vector_guess[0]), self.pictures.shape

    def read(self, observations: Any, info: dict[str, Any]) -> dict[str, np.ndarray]:
        parts = split(self._space, observations)
        count = len(parts[0])
        vectors = [_flatten_leaf(leaf, parts[n]) for n, leaf in self._vectors.items()]
        return {
            "obs": np.concatenate(vectors, axis=1) if vectors else np.empty((count, 0), np.float32),
            "image": self.pictures.stack(parts, count),
            "action_mask": action_mask(info, count, self._actions),
            "objective": self._objective(info, count),
        }

    def _objective(self, info: dict[str, Any], count: int) -> np.ndarray:
        if self._num_objectives == 1 or "objective" not in info:
            return np.zeros(count, np.int64)
        objective = info["objective"]
        if objective.dtype.kind not in "iub" or objective.min() < 0 or objective.max() >= self._num_objectives:
            raise PpomuxError(f'info["objective"] must be from 0 to {self._num_objectives - 1}, got {objective}')
        return objective.astype(np.int64)
