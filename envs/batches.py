"""Batches of a space's values: arrays, or tuples and dicts of them."""

import math
from collections.abc import Sequence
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
        f"unsupported space {type(space).__name__}: use Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple, "
        "or drop it with --wrappers"
    )


def leaf_names(space: gym.Space, name: str) -> list[str]:
    """How to write each of the `leaves` in Python, given the name of the whole."""
    if isinstance(space, gym.spaces.Dict):
        return [leaf for key in sorted(space.spaces) for leaf in leaf_names(space[key], f"{name}[{key!r}]")]
    if isinstance(space, gym.spaces.Tuple):
        return [leaf for n, part in enumerate(space.spaces) for leaf in leaf_names(part, f"{name}[{n}]")]
    return [name]


def first_value(name: str, array: np.ndarray, wrong: np.ndarray) -> str:
    """Name the first value of an array that is `wrong`, for an error message."""
    at = np.argwhere(np.atleast_1d(wrong))[0].tolist()[: array.ndim]
    return f"{name}{at or ''} is {array[tuple(at)]:g}"


def choices(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """For each choice that a discrete leaf holds: how many options it has, and the value of the first."""
    if isinstance(leaf, gym.spaces.Discrete):
        return np.array([leaf.n], np.int64), np.array([leaf.start], np.int64)
    if isinstance(leaf, gym.spaces.MultiDiscrete):
        return leaf.nvec.ravel().astype(np.int64), leaf.start.ravel().astype(np.int64)
    return np.full(math.prod(leaf.shape), 2), np.zeros(math.prod(leaf.shape), np.int64)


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


def take(batch: Any, rows: np.ndarray | int) -> Any:
    """The rows of a batch that a mask or an order chooses, or one row."""
    if isinstance(batch, dict):
        return {key: take(part, rows) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(take(part, rows) for part in batch)
    if isinstance(rows, np.ndarray) and len(batch) != len(rows):
        raise ValueError(f"expected a batch of {len(rows)}, got {len(batch)}")
    return np.asarray(batch)[rows]


def row_of_info(info: dict[str, Any], row: int) -> dict[str, Any]:
    """One env's info, from a batch that has an array per key and, under `_key`, which envs have it."""
    return {key: column[row] for key, column in info.items() if f"_{key}" in info and info[f"_{key}"][row]}


def merge_infos(parts: Sequence[tuple[Any, dict[str, np.ndarray]]], count: int) -> dict[str, Any]:
    """One info in Gymnasium's form, from parts that each have some of its rows and a column for each of their keys.

    A part may have masks of its own, under `_key`. Where shapes or kinds differ, a column holds objects.
    """
    info: dict[str, Any] = {}
    for rows, columns in parts:
        for key, column in columns.items():
            if key[:1] == "_" and key[1:] in columns:
                continue
            if (whole := info.get(key)) is None:
                whole = info[key] = np.full(
                    (count, *column.shape[1:]), None if column.dtype == object else 0, column.dtype
                )
                info[f"_{key}"] = np.zeros(count, bool)
            elif whole.shape[1:] != column.shape[1:] or object in (whole.dtype, column.dtype):
                whole = info[key] = np.where(info[f"_{key}"], np.fromiter(whole, object), np.array(None))
                column = np.fromiter(column, object)
            elif whole.dtype != column.dtype:
                whole = info[key] = whole.astype(np.result_type(whole, column))
            whole[rows], info[f"_{key}"][rows] = column, columns.get(f"_{key}", True)
    return info


def same_step(results: tuple, observations: Any, reset_info: dict[str, Any]) -> tuple:
    """A step's results in Gymnasium's same-step form, given what the reset of its ended envs has returned."""
    last, rewards, terminated, truncated, info = results
    ended = terminated | truncated
    final = {key: column & ended if key[:1] == "_" else column for key, column in info.items()}
    going = {key: column[~ended] for key, column in info.items()}
    info = merge_infos(
        [(~ended, going), (ended, {key: column[ended] for key, column in reset_info.items()})], len(ended)
    )
    info["final_obs"] = np.fromiter((take(last, n) if end else None for n, end in enumerate(ended)), object)
    info |= {"_final_obs": ended, "final_info": final, "_final_info": ended.copy()}
    return observations, rewards, terminated, truncated, info


def one_line(space: gym.Space) -> str:
    """A space's name for an error message."""
    if isinstance(space, gym.spaces.Box) and len(str(space)) > 60:
        return f"Box({space.shape}, {space.dtype})"
    return " ".join(str(space).split())[:200]


def difference(first: gym.Space, second: gym.Space) -> tuple[str, str] | None:
    """Words for each of two spaces that show how they differ, or None if they do not."""
    if first == second:
        return None
    words = one_line(first), one_line(second)
    if words[0] != words[1] or len(leaves(first)) != len(leaves(second)):
        return words
    for name, *pair in zip(leaf_names(first, "value"), leaves(first), leaves(second), strict=True):
        if pair[0] != pair[1] and one_line(pair[0]) == one_line(pair[1]) and isinstance(pair[0], gym.spaces.Box):
            end = "high" if np.array_equal(*(vars(leaf)["low"] for leaf in pair)) else "low"
            bounds = [getattr(leaf, end) for leaf in pair]
            one, other = (f"{words[0]} whose {first_value(f'{name}.{end}', b, bounds[0] != bounds[1])}" for b in bounds)
            return one, other
        if pair[0] != pair[1]:
            return f"{name} in {one_line(pair[0])}", f"{name} in {one_line(pair[1])}"
    return words
