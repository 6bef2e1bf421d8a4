"""Between an env's nested spaces and a network's flat rows."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from ppomux.envs.batches import Leaf, assemble, leaves, split
from ppomux.net.errors import PpomuxError


def _choices(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """For each choice that a discrete leaf holds: how many options it has, and the value of the first."""
    if isinstance(leaf, Discrete):
        return np.array([leaf.n]), np.array([leaf.start])
    if isinstance(leaf, MultiDiscrete):
        return leaf.nvec.ravel(), leaf.start.ravel()
    return np.full(math.prod(leaf.shape), 2), np.zeros(math.prod(leaf.shape), np.int64)


def _leaf_size(leaf: Leaf) -> int:
    return math.prod(leaf.shape) if isinstance(leaf, Box | MultiBinary) else int(_choices(leaf)[0].sum())


def _flatten_leaf(leaf: Leaf, batch: np.ndarray) -> np.ndarray:
    rows = batch.reshape(len(batch), -1)
    if isinstance(leaf, Box | MultiBinary):
        return rows.astype(np.float32, copy=False)
    counts, starts = _choices(leaf)
    one_hot = [
        rows[:, n, None] == start + np.arange(count)
        for n, (count, start) in enumerate(zip(counts, starts, strict=True))
    ]
    return np.concatenate(one_hot, axis=1, dtype=np.float32)


def flat_size(space: gym.Space) -> int:
    return sum(map(_leaf_size, leaves(space)))


def flatten(space: gym.Space, batch: Any) -> np.ndarray:
    """A batch of observations as float32 rows: a Dict in the order of its sorted keys, and choices one-hot."""
    if isinstance(space, Box):
        return _flatten_leaf(space, batch)
    return np.hstack([_flatten_leaf(*pair) for pair in zip(leaves(space), split(space, batch), strict=True)])


class ActionLayout:
    """An action as one row: the values of its discrete choices first, then its continuous values."""

    def __init__(self, space: gym.Space, *, allow_discrete: bool = True) -> None:
        self._space, self._leaves = space, leaves(space)
        boxes = [leaf for leaf in self._leaves if isinstance(leaf, Box)]
        choices = [_choices(leaf) for leaf in self._leaves if not isinstance(leaf, Box)]
        if choices and not allow_discrete:
            raise PpomuxError(
                f"this env has discrete actions, {one_line(space)}: use algos/ppo_hybrid.py (ppomux train-hybrid)"
            )
        if any(np.dtype(box.dtype).kind != "f" for box in boxes):
            raise PpomuxError(f"unsupported action space {one_line(space)}: use MultiDiscrete for whole numbers")
        self.options = [int(count) for counts, _ in choices for count in counts]  # of each choice
        self.starts = [int(start) for _, starts in choices for start in starts]
        self.low = np.concatenate([np.empty(0), *(box.low.ravel() for box in boxes)], dtype=np.float32)
        self.high = np.concatenate([np.empty(0), *(box.high.ravel() for box in boxes)], dtype=np.float32)
        self.size = len(self.options) + len(self.low)

    def for_env(self, rows: np.ndarray) -> Any:
        """A batch of the env's actions, with continuous values clipped to their bounds."""
        count = len(self.options)
        left = {False: rows[:, :count], True: np.minimum(np.maximum(rows[:, count:], self.low), self.high)}
        parts = []
        for leaf in self._leaves:
            kind, shape = isinstance(leaf, Box), leaf.shape or ()
            width = math.prod(shape)
            parts.append(left[kind][:, :width].reshape(len(rows), *shape).astype(leaf.dtype, copy=False))
            left[kind] = left[kind][:, width:]
        return assemble(self._space, parts)


class HybridInputs:
    """What `ppo_hybrid.py` reads from an env: a vector, an image, which options are legal, and the objective.

    An image is a uint8 Box of three dimensions, channels first or last. Several of one size are stacked as channels.
    """

    def __init__(self, space: gym.Space, actions: ActionLayout, num_objectives: int) -> None:
        self._space, self._leaves, self._num_objectives = space, leaves(space), num_objectives
        self._mask_size = sum(actions.options)
        self.vector_size = sum(_leaf_size(leaf) for leaf in self._leaves if not _is_image(leaf))
        shapes = [
            _channels_first(np.empty((0, *(leaf.shape or ())))).shape[1:] for leaf in self._leaves if _is_image(leaf)
        ]
        if len({shape[1:] for shape in shapes}) > 1:
            raise PpomuxError(f"unsupported observation space: its images differ in size, {shapes}")
        self.image_shape = (sum(shape[0] for shape in shapes), *shapes[0][1:]) if shapes else (0, 0, 0)

    def read(self, observations: Any, info: dict[str, Any]) -> dict[str, np.ndarray]:
        pairs = list(zip(self._leaves, split(self._space, observations), strict=True))
        count = len(pairs[0][1])
        vectors = [_flatten_leaf(leaf, part) for leaf, part in pairs if not _is_image(leaf)]
        images = [_channels_first(part) for leaf, part in pairs if _is_image(leaf)]
        return {
            "obs": np.concatenate(vectors, axis=1) if vectors else np.empty((count, 0), np.float32),
            "image": np.concatenate(images, axis=1) if images else np.empty((count, 0, 0, 0), np.uint8),
            "action_mask": self._mask(info, count),
            "objective": self._objective(info, count),
        }

    def _mask(self, info: dict[str, Any], count: int) -> np.ndarray:
        if "action_mask" not in info:
            return np.ones((count, self._mask_size), bool)
        mask = info["action_mask"].reshape(count, -1)
        if mask.shape[1] != self._mask_size:
            raise PpomuxError(f"action_mask has {mask.shape[1]} entries, but there are {self._mask_size} options")
        return (mask != 0) | ~info["_action_mask"][:, None]

    def _objective(self, info: dict[str, Any], count: int) -> np.ndarray:
        if self._num_objectives == 1 or "objective" not in info:
            return np.zeros(count, np.int64)
        objective = info["objective"]
        if objective.dtype.kind not in "iub" or objective.min() < 0 or objective.max() >= self._num_objectives:
            raise PpomuxError(f'info["objective"] must be from 0 to {self._num_objectives - 1}, got {objective}')
        return objective.astype(np.int64)


def _is_image(leaf: Leaf) -> bool:
    return isinstance(leaf, Box) and leaf.dtype == np.uint8 and len(leaf.shape) == 3


def _channels_first(batch: np.ndarray) -> np.ndarray:
    return batch.transpose(0, 3, 1, 2) if batch.shape[3] < batch.shape[1] else batch


def one_line(space: gym.Space) -> str:
    """A space's name for an error message."""
    if isinstance(space, Box) and len(str(space)) > 60:
        return f"Box({space.shape}, {space.dtype})"
    return " ".join(str(space).split())[:200]
