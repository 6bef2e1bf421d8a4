"""`--device cuda`. These tests are skipped where torch finds no GPU."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from ppomux.algos.support import checkpoint
from ppomux.algos.support.curves import read_curves
from tests.helpers import COUNTER, PRETRAINED, ROOT, SMALL, torchrun

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = "--device cuda"
GAME = "tests.games:tests/guess-v0 --self-play --snapshot-interval 32 --eval-opponent tests.games:no_guess"
PICTURES = "tests.toys:Picky-v0 --env-kwargs image=(3,40,40)"


@pytest.mark.parametrize(
    ("command", "env"),
    [
        ("train", COUNTER),
        ("train", f"{COUNTER} --optimizer adam --lockstep"),
        ("train", GAME),
        ("train", "T1Walk-v2 --eval-max-steps 5"),
        ("train-hybrid", "tests.toys:Nested-v0"),
        ("train-hybrid", PICTURES),
        ("train-hybrid", GAME),
        ("train-recurrent", "tests.toys:Nested-v0"),
        ("train-recurrent", GAME),
    ],
)
def test_a_run_moves_between_the_gpu_and_the_cpu_and_exports(command, env, ppomux):
    flags = f"{SMALL} --eval-interval 64 --eval-episodes 2 --total-timesteps 128"
    ppomux(f"{command} --env-id {env} {flags} {GPU} --run-dir run")
    for steps, device in (192, GPU), (256, "--device cpu"), (320, GPU):
        ppomux(f"{command} --resume run --total-timesteps {steps} {device}")
        assert checkpoint.load(Path("run/last.pt"))["step"] == steps
    assert np.isfinite([point.value for point in read_curves(Path("run"))["losses/value_loss"]]).all()
    ppomux(f"{command} --init-from run/last.pt --env-id {env} {flags} {GPU} --run-dir next")
    ppomux("export next --out policy.onnx")
    assert Path("policy.onnx").stat().st_size


@pytest.mark.parametrize("command", ["train", "train-hybrid", "train-recurrent"])
def test_each_algorithm_learns_on_the_gpu_what_a_cpu_then_plays(command, ppomux):
    flags = "--num-envs 8 --num-steps 64 --hidden 32 --learning-rate 3e-3 --total-timesteps 20480 --eval-interval 0"
    allocations = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    ppomux(f"{command} --env-id InvertedPendulum-v5 {flags} {GPU} --run-dir run")
    assert torch.cuda.memory_stats()["allocation.all.allocated"] > allocations + 1000
    assert json.loads(ppomux("eval run --episodes 4 --json"))["mean_return"] > 100


def test_a_teacher_is_imitated_and_a_shipped_run_goes_on(ppomux):
    ppomux(f"imitate tests.toys:damper --env-id Pendulum-v1 --total-timesteps 512 --num-envs 2 {GPU} --run-dir run")
    assert np.isfinite(json.loads(ppomux("eval run --episodes 1 --json"))["mean_return"])
    few = "--num-envs 2 --num-steps 16 --total-timesteps 64 --eval-interval 0"
    ppomux(f"train --init-from {PRETRAINED / 't1_walk_v1.pt'} {few} {GPU} --run-dir next")
    assert checkpoint.load(Path("next/last.pt"))["step"] == 64


@pytest.mark.parametrize("command", ["train", "train-hybrid", "train-recurrent"])
def test_an_update_passes_through_nccl(command, ppomux):
    """With one rank, since NCCL wants a GPU for each."""
    torch.distributed.init_process_group(
        "cpu:gloo,cuda:nccl", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    ppomux(f"{command} --env-id {COUNTER} {SMALL} --total-timesteps 64 {GPU} --run-dir run")
    assert checkpoint.load(Path("run/last.pt"))["step"] == 64


def test_two_ranks_on_one_gpu_are_refused():
    with torchrun(ROOT / "algos/ppo_continuous.py", "--env-id", COUNTER, "--device", "cuda:0") as process:
        assert "error: --device cuda:0 puts two ranks on one GPU" in process.communicate()[0]
    assert not Path("runs").exists()
