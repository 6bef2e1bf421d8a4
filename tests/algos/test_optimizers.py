"""SOAP, and the choice between it and Adam."""

import copy
import io
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from ppomux.algos.support import checkpoint, optimizers
from ppomux.algos.support.optimizers import Soap
from tests.helpers import COUNTER, ROOT, SMALL


def regression():
    """A network, and inputs that nearly all lie along one line."""
    torch.manual_seed(0)
    inputs = torch.randn(256, 1) + 0.03 * torch.randn(256, 8)
    return nn.Linear(8, 3), inputs, 30 * (inputs[:, :3] - inputs[:, 3:6])


def fit(network, optimizer, inputs, targets, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := (network(inputs) - targets).square().mean()).backward()
        optimizer.step()
    return loss.item()


def test_without_turning_it_is_adam(monkeypatch):
    monkeypatch.setattr(optimizers, "LONGEST_SIDE", 0)
    ours, *data = regression()
    theirs = copy.deepcopy(ours)
    fit(ours, Soap(ours.parameters(), 0.01), *data, 50)
    fit(theirs, torch.optim.Adam(theirs.parameters(), 0.01, optimizers.BETAS, optimizers.EPSILON), *data, 50)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_it_learns_the_differences_of_correlated_inputs_far_sooner_than_adam():
    losses = {}
    for name, kind in optimizers.OPTIMIZERS.items():
        network, *data = regression()
        losses[name] = fit(network, kind(network.parameters(), 0.3), *data, 150)
    assert losses["soap"] < 0.1 * losses["adam"]


def test_a_saved_state_goes_on_exactly():
    first, *data = regression()
    fit(first, optimizer := Soap(first.parameters(), 0.01), *data, 30)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    second = copy.deepcopy(first)
    (resumed := Soap(second.parameters(), 1.0)).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert fit(first, optimizer, *data, 30) == fit(second, resumed, *data, 30)


def test_parameters_of_any_shape_move_unless_they_have_no_gradient():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 3, 2), nn.LSTM(3, 4), nn.Linear(600, 1, bias=False), nn.LayerNorm(3)
    moving = [nn.Parameter(torch.ones(())), *nn.ModuleList(layers).parameters()]
    still = [*nn.Linear(3, 3).parameters(), nn.Parameter(torch.ones(0))]
    unused = [*nn.Linear(3, 3).parameters()]
    before = copy.deepcopy(everything := [*moving, *still, *unused])
    optimizer = Soap(everything, 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        (sum((p - 2).square().sum() for p in moving) + sum(0 * p.sum() for p in still)).backward()
        optimizer.step()
    assert all((now - 2).norm() < (then - 2).norm() for now, then in zip(moving, before, strict=False))
    torch.testing.assert_close(everything[len(moving) :], before[len(moving) :], rtol=0, atol=0)


def test_a_run_keeps_its_optimiser_and_a_new_one_may_take_its_weights(ppomux, refusal):
    ppomux(f"train --env-id {COUNTER} {SMALL} --total-timesteps 32 --optimizer adam --run-dir run")
    message = refusal("train --resume run --total-timesteps 64 --optimizer soap")
    assert "began with --optimizer adam" in message and "--init-from" in message
    ppomux(f"train --init-from run {SMALL} --total-timesteps 32 --run-dir next")
    for folder, key in (("run", "exp_avg"), ("next", "mean")):
        assert key in checkpoint.load(Path(folder, "last.pt"))["optimizer"]["state"][0]


@pytest.mark.parametrize("flags", ["--resume old --total-timesteps 96", "--config old/args.json --run-dir old2"])
def test_a_released_run_goes_on_and_is_repeated_as_it_learned(flags, ppomux):
    shutil.copytree(ROOT / "tests/fixtures/format-2/continuous", "old")
    ppomux(f"train {flags} --eval-interval 0")
    args = checkpoint.load(Path("old2" if "old2" in flags else "old", "last.pt"))["args"]
    assert (args["optimizer"], args["noise_fade"]) == ("adam", 0)
