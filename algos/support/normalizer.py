"""Running statistics, by which observations and rewards are standardised."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ppomux.algos.support import ranks


def moments(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and variance of the rows. `ranks.total` adds over torchrun's processes, if there are several."""
    count = ranks.total(x.new_tensor(len(x)))
    mean = ranks.total(x.sum(0)) / count.clamp(min=1)
    return count, mean, ranks.total((x - mean).square().sum(0)) / count.clamp(min=1)


class Normalizer(nn.Module):
    """A running mean and variance. They are buffers, so they are saved and exported with the weights.

    They have double precision, so that a value such as 1e9 ± 1 is seen as clearly as 0 ± 1.
    """

    mean: Tensor
    var: Tensor
    count: Tensor
    std: Tensor

    def __init__(self, mean: Any = 0.0, std: Any = 1.0, clip: bool = True) -> None:
        """`mean` and `std` give the shape, and stand until the first update."""
        super().__init__()
        self.limit = 10.0 if clip else math.inf
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float64))
        self.register_buffer("var", torch.zeros_like(self.mean) + torch.tensor(std, dtype=torch.float64) ** 2)
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("std", self.var.sqrt(), persistent=False)
        self.register_load_state_dict_post_hook(Normalizer.refresh)

    def refresh(self, *_: Any) -> None:
        """Nothing was learned about a value that never varied, so it gets an infinite spread, which turns it into 0."""
        self.std = torch.where(self.var > (1e-13 * self.mean) ** 2, self.var.sqrt(), math.inf)

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.std).float().clamp(-self.limit, self.limit)

    def update(self, x: Tensor) -> None:
        count, mean, var = moments(x.double())
        self.count += count.long()
        share = count / self.count.clamp(min=1)
        self.var.lerp_(var, share).add_(share * (1 - share) * (mean - self.mean) ** 2)
        self.mean.lerp_(mean, share)
        self.refresh()

    def absorb(self, x: Tensor, rows: Tensor) -> Tensor:
        """Standardise `x` as the policy saw it, and only then take in its `rows`. The first time, measure first."""
        as_seen = self(x) if self.count else None
        self.update(rows)
        return self(x) if as_seen is None else as_seen
