"""The choices of --optimizer: torch's Adam, and SOAP (Vyas et al., 2024).

A robot's joints move together, so a layer's inputs are strongly correlated. Adam scales each weight on its own, and its
steps then mostly follow the few directions that vary most. SOAP turns the gradient onto the eigenvectors of its own
covariance, takes Adam's step there, and turns that back. So it learns in the other directions too.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ppomux.algos.support import ranks

BETAS, EPSILON = (0.9, 0.99), 1e-8  # Adam's
MEMORY = 0.95  # of the covariances, which take in every second gradient
REFRESH = 40  # steps between two eigendecompositions
LONGEST_SIDE = 512  # of a weight matrix. A longer one is left unturned, as the cost grows with its cube


class Soap(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[Any], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for layer in _layers(group["params"]):
                columns = [part.grad.reshape(*part.shape[:1] or [1], -1) for part in layer if part.grad is not None]
                change = _direction(self.state[layer[0]], torch.cat(columns, dim=1), turn=layer[0].ndim > 1)
                for part, its in zip(layer, change.split([c.shape[1] for c in columns], dim=1), strict=True):
                    part.sub_(its.reshape(part.shape), alpha=group["lr"])


OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "soap": Soap,
    "adam": partial(torch.optim.Adam, eps=1e-5, fused=True),
}


def _layers(parameters: list[Tensor]) -> Iterator[list[Tensor]]:
    """The parameters that have a gradient. A bias goes with the weights before it, as their last column."""
    left = [parameter for parameter in reversed(parameters) if parameter.grad is not None and parameter.numel()]
    while left:
        first = left.pop()
        yield [first, left.pop()] if first.ndim > 1 and left and left[-1].shape == first.shape[:1] else [first]


def _direction(state: dict[str, Any], gradient: Tensor, *, turn: bool) -> Tensor:
    """The step for one layer at a rate of 1. Both of Adam's moments are kept in the turned directions."""
    if not state:
        state |= {"step": 0, "mean": torch.zeros_like(gradient), "square": torch.zeros_like(gradient)}
        for side, size in zip(("rows", "columns"), gradient.shape, strict=True):
            if turn and 1 < size <= LONGEST_SIDE:
                state |= {side: torch.eye(size).to(gradient), f"{side}_covariance": gradient.new_zeros(size, size)}
    step = state["step"] = state["step"] + 1
    for side, rows in (("rows", gradient), ("columns", gradient.T)):
        if side in state and (step % 2 == 0 or step < 20):
            state[f"{side}_covariance"].addmm_(rows, rows.T, beta=MEMORY, alpha=1 - MEMORY)
        if side in state and (step % REFRESH == 1 or step in (3, 6, 12)):  # more often at first, as it knows little
            _refresh(state, side)

    turned = state["rows"].T @ gradient if "rows" in state else gradient
    turned = turned @ state["columns"] if "columns" in state else turned
    mean, square = state["mean"].lerp_(turned, 1 - BETAS[0]), state["square"].lerp_(turned * turned, 1 - BETAS[1])
    change = mean / (square / (1 - BETAS[1] ** step)).sqrt_().add_(EPSILON).mul_(1 - BETAS[0] ** step)
    change = state["rows"] @ change if "rows" in state else change
    return change @ state["columns"].T if "columns" in state else change


def _refresh(state: dict[str, Any], side: str) -> None:
    """Find one side's directions anew, and carry the moments over to them."""
    covariance = state[f"{side}_covariance"].cpu().double()
    scaled = (covariance / covariance.trace()).nan_to_num(0, 0, 0)
    # Equal eigenvalues leave their vectors open, and two hosts must not choose differently.
    directions = ranks.gather(torch.linalg.eigh(scaled).eigenvectors)[0].to(state[side])
    old_to_new, state[side] = directions.T @ state[side], directions.contiguous()
    for moment, weights in (("mean", old_to_new), ("square", old_to_new.square())):
        state[moment] = weights @ state[moment] if side == "rows" else state[moment] @ weights.T
