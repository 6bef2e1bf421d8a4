"""Which parts of an observation are pictures, and how they become one stack of channels."""

import math
from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Box

from ppomux.algos.support.actions import NO_BOUND
from ppomux.algos.support.wiring import Wiring
from ppomux.envs.batches import Leaf

MIN_SIDE = 5  # smaller grids do better as vectors


class Pictures:
    """The pictures among a space's leaves, as channels. Where their sizes differ, the smaller ones stay vectors."""

    def __init__(self, parts: Sequence[Leaf], wiring: Wiring) -> None:
        find = _rows_axis if wiring.whole_pictures else _rows_axis_in_format_1
        boxes = {n: part for n, part in enumerate(parts) if isinstance(part, Box)}
        axes = {n: axis for n, box in boxes.items() if (axis := find(box)) is not None}
        sizes = {n: boxes[n].shape[axis : axis + 2] for n, axis in axes.items()}
        height, width = max(sizes.values(), key=math.prod, default=(0, 0))
        self.axes = {n: axis for n, axis in axes.items() if sizes[n] == (height, width)}  # by the leaf's number
        self.dtype = np.uint8 if all(boxes[n].dtype == np.uint8 for n in self.axes) else np.float32
        low, high = (self.stack({n: getattr(boxes[n], end)[None] for n in self.axes}, 1)[0] for end in ("low", "high"))
        self.shape = low.shape

        # Each channel is scaled from its bounds to between 0 and 1, and cut into square patches.
        if wiring.whole_pictures and self.axes:
            self.low = low.min((1, 2), keepdims=True).astype(np.float32)
            self.range = high.max((1, 2), keepdims=True) - self.low
            self.range[self.range == 0] = 1
            side = min(height, width)
            self.patch = max(1, min(4, side // 12), side // 32)
            self.padding = (0, -width % self.patch, 0, -height % self.patch)  # left, right, top, bottom
        else:
            self.low, self.range = np.zeros(1, np.float32), np.full(1, 255, np.float32)
            self.patch, self.padding = min(4, height, width), (0, 0, 0, 0)

    def stack(self, batches: Sequence[np.ndarray] | dict[int, np.ndarray], count: int) -> np.ndarray:
        """[count, channels, height, width], from a batch of each leaf."""
        stacks = []
        for n, axis in self.axes.items():
            last = np.moveaxis(batches[n], (axis + 1, axis + 2), (-2, -1))
            stacks.append(last.reshape(count, -1, *last.shape[-2:]))
        return np.concatenate(stacks, axis=1, dtype=self.dtype) if stacks else np.empty((count, 0, 0, 0), np.uint8)


def _rows_axis(box: Box) -> int | None:
    """The axis of a picture's rows, before that of its columns. Any other axes are colours, or frames of a stack.

    A picture has bounds and two long neighbouring axes. With no further axis, only bytes are taken for one.
    """
    shape = box.shape
    bounded = box.low.size and max(np.abs(box.low.astype(float)).max(), float(box.high.max())) < NO_BOUND
    if not bounded or len(shape) < (2 if box.dtype == np.uint8 else 3):
        return None
    axis = max(range(len(shape) - 1), key=lambda n: (min(shape[n : n + 2]), shape[n] == shape[n + 1], -n))
    return axis if min(shape[axis : axis + 2]) >= MIN_SIDE else None


def _rows_axis_in_format_1(box: Box) -> int | None:
    if box.dtype != np.uint8 or len(box.shape) != 3:
        return None
    return 0 if box.shape[2] < box.shape[0] else 1
