"""Masks of legal actions, from the forms that envs give them in to one flat row with an entry per option."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary, Tuple

from ppomux.envs.batches import choices, leaves, one_line
from ppomux.net.errors import PpomuxError


class Masks:
    def __init__(self, action_space: gym.Space) -> None:
        self._space = action_space
        options = _options(action_space)
        self.size, self._firsts = sum(options), np.cumsum([0, *options[:-1]])

    def flat(self, mask: Any, *, ended: bool = False) -> np.ndarray:
        """Takes a flat mask, one per choice, or Gymnasium's nested form. After an ending, nothing need be legal."""
        try:
            row = np.concatenate([np.empty(0, bool), *_rows(self._space, mask)])
        except (KeyError, TypeError, ValueError):
            raise PpomuxError(f"the action mask {_shown(mask)} does not fit {one_line(self._space)}") from None
        if len(row) != self.size:
            raise PpomuxError(f"action_mask has {len(row)} entries, but there are {self.size} options")
        if row.dtype.kind not in "biuf" or not (row >= 0).all():
            raise PpomuxError(f"the action mask must hold 1 for legal and 0 for illegal, got {_shown(mask)}")
        if self.size and not ended and not np.maximum.reduceat(row, self._firsts).all():
            raise PpomuxError(f"the action mask {_shown(mask)} leaves a choice without a legal option")
        return row

    def flat_or_objection(self, mask: Any, *, ended: bool) -> np.ndarray | str:
        """A server sends its objection in the mask's place, for the trainer to refuse. Other clients may not care."""
        try:
            return self.flat(mask, ended=ended)
        except PpomuxError as error:
            return str(error)


def _options(space: gym.Space) -> list[int]:
    return [int(count) for leaf in leaves(space) if not isinstance(leaf, Box) for count in choices(leaf)[0]]


def _rows(space: gym.Space, mask: Any) -> list[np.ndarray]:
    if mask is None:
        return [np.ones(sum(_options(space)), bool)]
    if isinstance(space, Dict) and isinstance(mask, Mapping):
        if mask.keys() - space.spaces.keys():
            raise KeyError
        return [row for key in sorted(space.spaces) for row in _rows(space[key], mask.get(key))]
    if isinstance(space, MultiBinary) and np.shape(mask) == space.shape:  # Gymnasium's: the value, or 2 for either
        return [np.stack([np.not_equal(mask, 1), np.not_equal(mask, 0)], axis=-1).ravel()]
    if not isinstance(mask, list | tuple) or all(map(np.isscalar, mask)):
        return [np.ravel(mask)]
    if isinstance(space, Tuple) and len(mask) == len(space.spaces):
        parts = [_rows(part, inner) for part, inner in zip(space.spaces, mask, strict=True)]
        if all(sum(map(len, rows)) == sum(_options(part)) for part, rows in zip(space.spaces, parts, strict=True)):
            return [row for rows in parts for row in rows]
    rows = _each_choice(mask)
    if any(len(row) for row in rows) and not set(np.cumsum([len(row) for row in rows])) <= {
        *np.cumsum(_options(space))
    }:
        raise ValueError
    return rows


def _each_choice(mask: Any) -> list[np.ndarray]:
    if isinstance(mask, list | tuple) and not all(map(np.isscalar, mask)):
        return [row for inner in mask for row in _each_choice(inner)]
    return [np.ravel(mask)]


def _shown(mask: Any) -> str:
    return " ".join(repr(mask).split())[:80]
