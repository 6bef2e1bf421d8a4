"""From a network's flat rows to an env's nested, bounded actions."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from ppomux.algos.support.wiring import Wiring
from ppomux.envs.batches import assemble, choices, leaves, one_line
from ppomux.net.errors import PpomuxError

NO_BOUND = 1e9  # a bound this large, such as float32's largest number, is meant as none
EXACT = 1 << 24  # the whole numbers up to here have a float32 each


class ActionLayout:
    """An action as one float32 row: the values of its discrete choices first, then the values of its boxes."""

    def __init__(self, space: gym.Space, *, allow_discrete: bool = True) -> None:
        self._space, self._leaves = space, leaves(space)
        boxes = [leaf for leaf in self._leaves if isinstance(leaf, Box)]
        discrete = [choices(leaf) for leaf in self._leaves if not isinstance(leaf, Box)]
        if discrete and not allow_discrete:
            raise PpomuxError(
                f"this env has discrete actions, {one_line(space)}: use algos/ppo_hybrid.py (ppomux train-hybrid)"
            )
        self.options = [int(count) for counts, _ in discrete for count in counts]  # how many each choice has
        self.starts = [int(start) for _, starts in discrete for start in starts]
        low, high = (
            np.concatenate([np.empty(0), *(getattr(b, end).ravel() for b in boxes)]) for end in ("low", "high")
        )
        self.whole = np.concatenate([np.empty(0, bool), *(np.full(b.low.size, b.low.dtype.kind != "f") for b in boxes)])
        self.low, self.high = _inward(low, high), _inward(high, low)
        self.size = len(self.options) + len(self.low)
        ends = np.abs([*self.starts, *np.add(self.starts, self.options), *low[self.whole], *high[self.whole]])
        if ((ends > EXACT) & (ends < NO_BOUND)).any() or np.abs(self.starts).max(initial=0) > EXACT:
            raise PpomuxError(f"unsupported action space {one_line(space)}: its whole numbers go past {EXACT:,}")

    def for_env(self, rows: np.ndarray) -> Any:
        """A batch of the env's actions, with the boxes' values kept to their bounds."""
        if isinstance(box := self._space, Box) and box.dtype == rows.dtype:
            return np.minimum(np.maximum(rows.reshape(len(rows), *box.shape), box.low), box.high)
        count = len(self.options)
        left = {False: rows[:, :count], True: rows[:, count:]}
        parts = []
        for leaf in self._leaves:
            kind, shape = isinstance(leaf, Box), leaf.shape or ()
            width = math.prod(shape)
            part, left[kind] = left[kind][:, :width].reshape(len(rows), *shape), left[kind][:, width:]
            if isinstance(leaf, Box):
                part = np.minimum(np.maximum(part if leaf.low.dtype.kind == "f" else part.round(), leaf.low), leaf.high)
            parts.append(part.astype(leaf.dtype, copy=False))
        return assemble(self._space, parts)


def _inward(bound: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The bound as a float32 that does not lie outside it."""
    with np.errstate(over="ignore", invalid="ignore"):
        near = bound.astype(np.float32)
        outside = np.isfinite(near) & ((near - bound) * np.sign(other - bound) < 0)
        return np.where(outside, np.nextafter(near, other.astype(np.float32)), near)


class Bounds(nn.Module):
    """Turns the policy's output into legal values. Its −1 to 1 spans a box, so one noise level suits any units.

    With one bound, 0 stays where it is if that is at least 1 from the bound. Discrete choices pass unchanged.
    """

    centre: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor
    whole: Tensor
    least: Tensor
    most: Tensor

    def __init__(self, layout: ActionLayout, wiring: Wiring) -> None:
        super().__init__()
        low, high = layout.low.astype(float), layout.high.astype(float)
        centre, scale = np.zeros(len(low)), np.ones(len(low))
        if wiring.scale_actions:
            closed = (np.abs(low) < NO_BOUND) & (np.abs(high) < NO_BOUND)
            centre = np.clip(0, low + 1, high - 1)
            centre[closed] = (low[closed] + high[closed]) / 2
            scale[closed] = (
                high[closed] - low[closed] + layout.whole[closed]
            ) / 2  # rounding must not slight the two ends
        self._rounds = bool(layout.whole.any())
        columns = {"centre": (0, centre), "scale": (1, scale), "low": (-math.inf, low), "high": (math.inf, high)}
        for name, (for_choices, values) in columns.items():
            tensor = torch.tensor([*[for_choices] * len(layout.options), *values], dtype=torch.float32)
            self.register_buffer(name, tensor, persistent=False)
        whole = torch.tensor([*[False] * len(layout.options), *layout.whole.tolist()])
        self.register_buffer("whole", whole, persistent=False)
        unit = np.where(scale > 0, scale, 1)
        for name, bound in (("least", low), ("most", high)):
            self.register_buffer(name, torch.tensor((bound - centre) / unit, dtype=torch.float32), persistent=False)

    def forward(self, outputs: Tensor) -> Tensor:
        values = torch.addcmul(self.centre, self.scale, outputs).clamp(self.low, self.high)
        return torch.where(self.whole, values.round(), values) if self._rounds else values

    def excess(self, outputs: Tensor) -> Tensor:
        """How far the outputs for the boxes lie beyond their bounds, in the policy's own units."""
        return outputs - outputs.clamp(self.least, self.most)
