"""Run folders, checkpoints and resuming."""

import csv
import errno
import importlib.metadata
import itertools
import json
import os
import shutil
import types
from pathlib import Path

import pytest
import torch

from ppomux.algos import ppo_continuous as ppo
from ppomux.algos.support import checkpoint, evaluation
from ppomux.algos.support.curves import read_curves
from ppomux.algos.support.run import Run
from ppomux.algos.support.stopping import Stop
from ppomux.envs import PpomuxError
from ppomux.net import pool
from tests.helpers import COUNTER, ROOT, SMALL, free_port, train

TOY = f"--env-id {COUNTER} {SMALL}"  # 32 steps an update
RUN, LAST = Path("run"), Path("run/last.pt")


def test_what_a_run_folder_holds(ppomux):
    sizes = "--total-timesteps 128 --checkpoint-interval 32 --keep-checkpoints 2 --eval-interval 64 --eval-episodes 2"
    output = ppomux(f"train --env-id T1Stand-v0 {SMALL} {sizes} --run-dir run")
    assert "gamma=0.98" in output and "num_steps=16" in output and "steps/s" in output and "\r" not in output
    args = json.loads((RUN / "args.json").read_text())
    assert (args["gamma"], args["num_steps"]) == (0.98, 16)  # the task's default, and a flag over it
    assert json.loads((RUN / "versions.json").read_text())["torch"] == importlib.metadata.version("torch")
    assert {"ppo_continuous.py", "stand.py"} <= set(os.listdir(RUN / "source"))
    assert [checkpoint.load(path)["step"] for path in sorted(RUN.glob("checkpoints/*"))] == [96, 128]
    rows = list(csv.DictReader((RUN / "evaluations.csv").read_text().splitlines()))
    best = max(rows, key=lambda row: float(row["mean_return"]))
    assert len(rows) == 2 and torch.load(RUN / "best.pt", weights_only=True)["step"] == int(best["step"])
    tags = "charts/SPS losses/approx_kl losses/value_loss rewards/tilt time/collecting time/waiting time/updating"
    assert {*tags.split(), "faults/total", "eval/fell"} < set(read_curves(RUN)) and (
        RUN / "servers/server-0.log"
    ).exists()


def test_runs_never_overwrite_each_other(refusal, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda _: "the-same-second")
    for _ in range(2):
        train(f"{TOY} --total-timesteps 32")
    first, _ = Path("runs").iterdir()
    assert "not an empty folder" in refusal(f"train {TOY} --run-dir {first}") and (first / "last.pt").exists()


def after_step(monkeypatch, step, action):
    report = Run.report
    monkeypatch.setattr(Run, "report", lambda run, *a: (report(run, *a), run.step == step and action(run)))


def stop(run):
    raise Stop("test")


def test_resuming_continues_the_schedule_the_optimiser_and_the_curves(monkeypatch):
    after_step(monkeypatch, 128, stop)
    train(f"{TOY} --total-timesteps 320 --learning-rate 3e-4 --run-dir run")
    assert checkpoint.load(LAST)["step"] == 128
    train("--resume run")
    rates, saved = read_curves(RUN)["charts/learning_rate"], checkpoint.load(LAST)
    assert [point.step for point in rates] == list(range(32, 321, 32)) and rates[4].value == pytest.approx(1.8e-4)
    assert saved["optimizer"]["state"][0]["step"] == 40 and saved["agent"]["obs_normalizer.count"] > 200
    train("--resume run --total-timesteps 384 --num-envs 4 --learning-rate 0.01 --no-anneal-lr")
    assert read_curves(RUN)["charts/learning_rate"][-1][:2] == (384, pytest.approx(0.01))


def test_rolling_back_replaces_the_curves_after_that_point(refusal):
    train(f"{TOY} --total-timesteps 128 --checkpoint-interval 64 --run-dir run")
    older = RUN / "checkpoints/step-000000000064.pt"
    assert "--init-from" in refusal(f"train --resume {older}")  # it would overwrite the newer last.pt unasked
    shutil.copy(older, LAST)
    train("--resume run --total-timesteps 96")
    assert [point.step for point in read_curves(RUN)["charts/SPS"]] == [32, 64, 96]


def test_init_from_takes_the_weights_and_starts_at_zero():
    train(f"{TOY} --total-timesteps 64 --run-dir run")
    train("--init-from run --num-envs 2 --num-steps 16 --total-timesteps 32 --learning-rate 0 --run-dir new")
    old, new = checkpoint.load(LAST), checkpoint.load(Path("new/last.pt"))
    assert new["step"] == 32 and torch.equal(new["agent"]["actor.0.weight"], old["agent"]["actor.0.weight"])


def test_stop_at_return():
    train(f"{TOY} --total-timesteps 3200 --eval-interval 64 --stop-at-return 3 --run-dir run")
    assert checkpoint.load(LAST)["step"] == checkpoint.load(RUN / "best.pt")["step"] == 64


def test_a_save_that_fails_halfway_spares_the_one_before(monkeypatch, refusal):
    def full(descriptor):
        os.ftruncate(descriptor, 100)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        after_step(patch, 32, lambda run: patch.setattr(os, "fsync", full))
        message = refusal(f"train {TOY} --total-timesteps 96 --checkpoint-interval 32 --run-dir run")
    assert "No space left" in message and checkpoint.load(LAST)["step"] == 32 and not list(RUN.glob(".*.partial"))
    train("--resume run")
    assert checkpoint.load(LAST)["step"] == 96


def test_a_non_finite_loss_never_reaches_a_checkpoint(monkeypatch, refusal):
    after_step(monkeypatch, 32, lambda run: monkeypatch.setattr(ppo, "critic_loss", lambda v, *_: v.sum() * torch.nan))
    assert "not finite" in refusal(f"train {TOY} --total-timesteps 96 --checkpoint-interval 32 --run-dir run")
    assert [(saved["step"], checkpoint.finite(saved)) for saved in map(checkpoint.load, RUN.rglob("*.pt"))] == [
        (32, True)
    ] * 2


def test_a_recurring_fault_saves_and_stops(monkeypatch):
    monkeypatch.setattr(pool, "MAX_STRIKES", 3)
    with pytest.raises(PpomuxError, match="last words"):
        train(f"{TOY} --num-envs 1 --env-kwargs trouble=crash at=20 length=99 --run-dir run")
    assert checkpoint.load(LAST)["step"] == 48 and read_curves(RUN)["faults/total"][-1].value == 2


def test_bad_checkpoints(refusal):
    train(f"{TOY} --total-timesteps 32 --run-dir run")
    data = LAST.read_bytes()
    Path("cut.pt").write_bytes(data[: len(data) // 2])
    Path("flipped.pt").write_bytes(data[:500] + bytes([data[500] ^ 1]) + data[501:])
    Path("text.pt").write_text("hello")
    torch.save({"weights": torch.zeros(1)}, "foreign.pt")
    torch.save(torch.nn.Linear(1, 1), "pickled.pt")
    torch.save(checkpoint.load(LAST) | {"format_version": 99}, "newer.pt")
    for line, cause in {
        "eval cut.pt": "truncated",
        "eval flipped.pt": "damaged",
        "export text.pt": "not a ppomux checkpoint",
        "train --init-from foreign.pt": "not a ppomux checkpoint",
        "eval pickled.pt": "not a ppomux checkpoint",
        "play newer.pt": "format version 99",
        "train --resume nowhere": "No such file",
        "train --resume run --env-id T1Walk-v0": "not of T1Walk-v0",
        "train --resume run --hidden 9": "began with --hidden 8",
        "train-hybrid --resume run": "trained by algos/ppo_continuous.py",
        "train --init-from run --env-id T1Stand-v0 --num-envs 1": "but T1Stand-v0 has",
        "eval run --env-id Pendulum-v1 --episodes 1": "but Pendulum-v1 has",
    }.items():
        assert cause in refusal(line)
    assert LAST.read_bytes() == data


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--env-id T1Wlak-v0", "did you mean T1Walk-v0"),
        ("--env-id nowhere:X-v0", "no module named 'nowhere'"),
        ("--num-envs 0", "--num-envs must be a whole number of at least 1"),
        ("--num-envs 9000 --envs-per-server 9000", "too many for 1 servers"),
        ("--num-envs 30000 --server official", "more memory"),
        ("--env-id T1Route-v0 --env-kwargs speed=fast", "bad --env-kwargs for Route"),
        ("--hidden 64 0", "--hidden must be a whole number of at least 1"),
        ("--gamma 1.5", "--gamma must be from 0 to 1"),
        ("--learning-rate nan", "--learning-rate must be"),
        ("--num-envs 2 --num-steps 4 --num-minibatches 9", "more than a rollout's 8 steps"),
        ("--connect localhost", "bad address"),
        ("--connect 127.0.0.1:PORT", "cannot reach"),
        ("--memory-limit lots", "bad size"),
        ("--cpus 9999", "cores available"),
        ("--device tpu", "unknown --device"),
        ("--device cuda:99", "needs GPU 99"),
        ("--env-kwargs speed", "bad --env-kwargs"),
        ("--env-kwargs speed=2", "unexpected keyword argument 'speed'"),
        ("--action-repeat 2", "for Gymnasium envs"),
        ("--env-id Pendulum-v1 --server official", "for robot tasks"),
        ("--env-id Pendulum-v1 --num-envs 1 --env-kwargs h=1", "unexpected keyword argument 'h'"),
        ("--env-id CartPole-v1 --num-envs 1", "algos/ppo_hybrid.py"),
    ],
)
def test_bad_flags_get_one_line_and_leave_nothing(flags, cause, refusal):
    assert cause in refusal(f"train {flags.replace('PORT', str(free_port()))}")
    assert not list(Path().glob("runs/*"))


@pytest.mark.parametrize(
    ("version", "name"),
    [(1, "continuous"), (1, "hybrid"), *itertools.product([2, 3], ["continuous", "hybrid", "recurrent"])],
)
def test_every_format_still_opens(version, name, ppomux):
    command = "train" if name == "continuous" else f"train-{name}"
    shutil.copytree(ROOT / f"tests/fixtures/format-{version}" / name, "run")
    assert json.loads(ppomux("eval run --episodes 1 --json"))["mean_length"] > 1
    ppomux(f"{command} --resume run --total-timesteps 96")
    assert [point.step for point in read_curves(RUN)["charts/SPS"]] == [32, 64, 96]
    assert len((RUN / "evaluations.csv").read_text().splitlines()) == 3


def test_track_mirrors_the_curves_offline(monkeypatch, tmp_path):
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": tmp_path,
        "CONFIG_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    train(f"{TOY} --total-timesteps 64 --track --run-dir run")
    (record,) = RUN.glob("wandb/offline-run-*/*.wandb")
    assert record.read_bytes().count(b"losses/value_loss") >= 2


def test_a_failed_run_is_reported_as_failed(monkeypatch, refusal):
    codes = []
    run = types.SimpleNamespace(log=print, summary={}, finish=lambda exit_code: codes.append(exit_code))
    monkeypatch.setattr("ppomux.algos.support.board._start_wandb", lambda *_: run)
    after_step(monkeypatch, 64, stop)
    train(f"{TOY} --track")
    monkeypatch.setattr(ppo, "critic_loss", lambda values, *_: values.sum() * torch.nan)
    assert "not finite" in refusal(f"train {TOY} --track") and codes == [0, 1]


def test_an_evaluation_that_a_stop_cut_short_is_made_up_for(monkeypatch, ppomux):
    evaluate, calls = evaluation.evaluate, []
    with monkeypatch.context() as patch:
        patch.setattr(evaluation, "evaluate", lambda *a: stop(None) if calls else calls.append(1) or evaluate(*a))
        train(f"{TOY} --total-timesteps 96 --eval-interval 64 --eval-episodes 1 --run-dir run")
    assert "run/last.pt, step 96" in ppomux("export run --out p.npz")
    for _ in range(2):
        train("--resume run")
    assert [row.split(",")[0] for row in (RUN / "evaluations.csv").read_text().splitlines()] == ["step", "64", "96"]
    assert checkpoint.load(RUN / "best.pt")["step"] == 96


def test_a_full_disk_is_named_before_any_server_starts(monkeypatch, refusal):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    monkeypatch.setattr("ppomux.envs.recipe.make", None)
    assert "cannot write run/args.json: No space left" in refusal(f"train {TOY} --run-dir run") and not RUN.exists()


@pytest.mark.parametrize("flags", ["--num-steps 1e13", "--hidden 1e13"])
def test_running_out_of_memory(flags, refusal):
    assert "out of memory" in refusal(f"train {TOY} {flags}")
