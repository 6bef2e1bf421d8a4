"""Batches of a space's values: arrays, or tuples and dicts of them."""

from typing import Any

import gymnasium as gym
import numpy as np

from ppomux.net.errors import PpomuxError

Leaf = gym.spaces.Box | gym.spaces.Discrete | gym.spaces.MultiDiscrete | gym.spaces.MultiBinary


def leaves(space: gym.Space) -> list[Leaf]:
    """The array-valued parts of a space, depth first, a Dict's in the order of its sorted keys."""
    if isinstance(space, gym.spaces.Dict):
        return [leaf for key in sorted(space.spaces) for leaf in leaves(space[key])]
    if isinstance(space, gym.spaces.Tuple):
        return [leaf for part in space.spaces for leaf in leaves(part)]
    if isinstance(space, Leaf):
        return [space]
    raise PpomuxError(
        f"unsupported space {type(space).__name__}: use Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple"
    )


def split(space: gym.Space, value: Any) -> list[Any]:
    """The parts of a value, or of a batch of values, in the order of `leaves`."""
    if isinstance(space, gym.spaces.Box):
        return [value]
    if isinstance(space, gym.spaces.Dict):
        return [part for key in sorted(space.spaces) for part in split(space[key], value[key])]
    if isinstance(space, gym.spaces.Tuple):
        return [part for inner, item in zip(space.spaces, value, strict=True) for part in split(inner, item)]
    return [value]


def assemble(space: gym.Space, parts: list[Any]) -> Any:
    """The inverse of `split`. It empties `parts`."""
    if isinstance(space, gym.spaces.Box):
        return parts.pop(0)
    if isinstance(space, gym.spaces.Dict):
        return {key: assemble(space[key], parts) for key in sorted(space.spaces)}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(assemble(inner, parts) for inner in space.spaces)
    return parts.pop(0)


def take(batch: Any, rows: np.ndarray) -> Any:
    """Some rows of a batch."""
    if isinstance(batch, dict):
        return {key: take(part, rows) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(take(part, rows) for part in batch)
    if len(batch) != len(rows):
        raise ValueError(f"expected a batch of {len(rows)}, got {len(batch)}")
    return np.asarray(batch)[rows]
