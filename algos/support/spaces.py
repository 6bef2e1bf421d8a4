"""From what an env returns to a network's inputs."""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, MultiBinary

from ppomux.algos.support.actions import NO_BOUND, ActionLayout
from ppomux.algos.support.pictures import Pictures
from ppomux.algos.support.wiring import Wiring
from ppomux.envs.batches import Leaf, assemble, choices, first_value, leaves, one_line, split
from ppomux.envs.driver import CRITIC_INPUTS
from ppomux.envs.lineup import AGENT
from ppomux.net.errors import PpomuxError

LARGEST = 1e15  # the square of a larger value, summed over a rollout, may overflow a float32
WIDE = 10.0  # bounds within this need no scaling to start with
LARGEST_FLAT_PICTURE = 4096  # values; a network without convolutions still learns a grid world of this size
PROBES = 16  # rows that `probes` gives


def _leaf_size(leaf: Leaf) -> int:
    return math.prod(leaf.shape) if isinstance(leaf, Box | MultiBinary) else int(choices(leaf)[0].sum())


def _flatten_leaf(leaf: Leaf, batch: np.ndarray, dtype: type) -> np.ndarray:
    rows = batch.reshape(len(batch), -1)
    if isinstance(leaf, Box | MultiBinary):
        return checked(rows, "observation").astype(dtype, copy=False)
    counts, starts = choices(leaf)
    options = [start + np.arange(count) for count, start in zip(counts, starts, strict=True)]
    one_hot: np.ndarray = np.concatenate(
        [rows[:, n, None] == values for n, values in enumerate(options)], axis=1, dtype=dtype
    )
    if one_hot.sum() < rows.size:
        wrong = rows[((rows < starts) | (rows >= starts + counts)).any(1)][0]
        raise PpomuxError(f"the observation {wrong.squeeze()} lies outside its space, {one_line(leaf)}")
    return one_hot


def checked(rows: np.ndarray, name: str) -> np.ndarray:
    if rows.dtype.kind == "f" and rows.size and not float(np.abs(rows).max()) < LARGEST:
        wrong = ~(np.abs(rows.astype(float)) < LARGEST)
        row = np.argwhere(wrong)[0, 0]
        raise PpomuxError(
            f"the env's {first_value(name, rows[row, ...], wrong[row])}, and networks need values within ±{LARGEST:g}"
        )
    return rows


def flat_size(space: gym.Space) -> int:
    return sum(map(_leaf_size, leaves(space)))


def flatten(space: gym.Space, batch: Any, dtype: type = np.float32) -> np.ndarray:
    """A batch of observations as rows: a Dict in the order of its sorted keys, and choices one-hot."""
    if isinstance(space, Box):
        return _flatten_leaf(space, batch, dtype)
    return np.hstack([_flatten_leaf(*pair, dtype) for pair in zip(leaves(space), split(space, batch), strict=True)])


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


def round_result(info: dict[str, Any], valid: np.ndarray, terminated: np.ndarray) -> tuple[Any, Any]:
    """For --spread-result: the result reward of each round that has just been won, and the time that is left."""
    result, won, time_left = (numbers(info, key) for key in ("result_reward", "is_success", "time_left"))
    for key, needed in (
        ("time_left", valid),
        ("is_success", valid & terminated),
        ("result_reward", valid & (won != 0)),
    ):
        if (needed & ~np.asarray(info.get(f"_{key}", False))).any():
            raise PpomuxError(f'--spread-result needs info["{key}"], which this env does not give')
    return result * won, time_left


def _silent(info: dict[str, Any]) -> Any:
    """The rows that have no info of their own."""
    return info.get("fault", False) | info.get("waiting", False)


def critic_inputs(info: dict[str, Any], count: int, wiring: Wiring) -> np.ndarray:
    """What the env tells the critic alone, [count, n]."""
    blank = np.zeros((count, wiring.critic_inputs), np.float32)
    if not wiring.critic_inputs:
        return blank
    rows, given = info.get(CRITIC_INPUTS, blank), info.get(f"_{CRITIC_INPUTS}", False) | _silent(info)
    if not np.all(given) or rows.dtype.kind not in "biuf" or rows.size != blank.size:
        raise PpomuxError(f'info["{CRITIC_INPUTS}"] must hold {wiring.critic_inputs} numbers at every reset and step')
    return checked(rows.reshape(blank.shape), CRITIC_INPUTS).astype(np.float32, copy=False)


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


def active_objective(info: dict[str, Any], count: int, num_objectives: int) -> np.ndarray:
    if num_objectives < 2 or not info:  # there is no info with `probes`
        return np.zeros(count, np.int64)
    if "objective" not in info or not np.all(info.get("_objective", True) | _silent(info)):
        raise PpomuxError(f'with {num_objectives} objectives, every reset and step must give info["objective"]')
    objective = info["objective"]
    if objective.dtype.kind not in "iub" or objective.min() < 0 or objective.max() >= num_objectives:
        raise PpomuxError(f'info["objective"] must be from 0 to {num_objectives - 1}, got {objective}')
    return objective.astype(np.int64)


def _one_hot(size: int) -> list[Leaf]:
    return [MultiBinary(size)] if size else []


def which_agent(info: dict[str, Any], count: int, agents: int) -> np.ndarray:
    """The agent of a game that each row is for, one-hot."""
    places = np.broadcast_to(info.get(AGENT, 0), count)
    if places.max() >= agents:
        raise PpomuxError(f"this policy is for a game of {agents} agents, and this game has more")
    return np.eye(agents)[places]


class FlatInputs:
    """What a single network reads from an env: its observation as a row, and then its agent and objective, one-hot."""

    def __init__(self, space: gym.Space, wiring: Wiring) -> None:
        self._space, self._agents, self._objectives = space, wiring.agents, wiring.objectives
        self.first_guess = first_guess([*leaves(space), *_one_hot(wiring.agents), *_one_hot(wiring.objectives)])
        if (
            wiring.measured_pictures
            and (size := math.prod(Pictures(leaves(space), wiring).shape)) > LARGEST_FLAT_PICTURE
        ):
            raise PpomuxError(
                f"this env shows pictures of {size:,} values, and only algos/ppo_hybrid.py (ppomux train-hybrid) has "
                "convolutions for them. To train on them as a vector anyway, add --wrappers FlattenObservation"
            )

    def read(self, observations: Any, info: dict[str, Any]) -> np.ndarray:
        rows = flatten(self._space, observations, np.float64)
        if self._agents:
            rows = np.hstack([rows, which_agent(info, len(rows), self._agents)])
        if not self._objectives:
            return rows
        return np.hstack([rows, np.eye(self._objectives)[active_objective(info, len(rows), self._objectives)]])


class HybridInputs:
    """What `ppo_hybrid.py` reads from an env: a vector, an image, which options are legal, and the objective."""

    def __init__(
        self, space: gym.Space, actions: ActionLayout, num_objectives: int, wiring: Wiring, dtype: type = np.float32
    ) -> None:
        self._space, self._actions, self._num_objectives, self._dtype = space, actions, num_objectives, dtype
        self.pictures = Pictures(leaves(space), wiring)
        self._vectors = {n: leaf for n, leaf in enumerate(leaves(space)) if n not in self.pictures.axes}
        self.vector_guess, self._agents = (
            first_guess([*self._vectors.values(), *_one_hot(wiring.agents)]),
            wiring.agents,
        )
        self.vector_size, self.image_shape = len(self.vector_guess[0]), self.pictures.shape

    def read(self, observations: Any, info: dict[str, Any]) -> dict[str, np.ndarray]:
        parts = split(self._space, observations)
        count = len(parts[0])
        vectors = [_flatten_leaf(leaf, parts[n], self._dtype) for n, leaf in self._vectors.items()]
        if self._agents:
            vectors.append(which_agent(info, count, self._agents).astype(self._dtype))
        return {
            "obs": np.concatenate(vectors, axis=1) if vectors else np.empty((count, 0), self._dtype),
            "image": self.pictures.stack(parts, count),
            "action_mask": action_mask(info, count, self._actions),
            "objective": active_objective(info, count, self._num_objectives),
        }


def probes(space: gym.Space) -> Any:
    """A fixed batch of observations from all over a space."""
    rng = np.random.RandomState(0)  # NumPy never changes this generator's stream
    return assemble(space, [_probes(leaf, rng) for leaf in leaves(space)])


def _probes(leaf: Any, rng: np.random.RandomState) -> np.ndarray:
    if isinstance(leaf, Box):
        low, high = leaf.low.astype(float), leaf.high.astype(float)
        low = np.where(np.abs(low) < NO_BOUND, low, np.minimum(high, 1) - 2)
        high = np.where(np.abs(high) < NO_BOUND, high, low + 2)
    else:
        counts, low = (part.reshape(leaf.shape) for part in choices(leaf))
        high = low + counts - 1
    values = low + (high - low) * rng.random_sample((PROBES, *leaf.shape))
    return (values if leaf.dtype.kind == "f" else values.round()).astype(leaf.dtype)
