"""Which weights a run folder means, and whether the figures about them are whole and true."""

import csv
import json
import shutil
from pathlib import Path

import imageio.v3 as imageio
import numpy as np
import pytest

import ppomux as package
from ppomux.algos.support import evaluation
from ppomux.algos.support.curves import read_curves
from ppomux.envs.trials import Episode
from tests.helpers import COUNTER

TOY = {"env_id": COUNTER, "num_envs": 2, "num_steps": 16, "hidden": 8, "eval_interval": 32, "eval_episodes": 8}


def scripted(monkeypatch, *evaluations):
    """The next evaluations give these returns."""
    results = iter(evaluations)
    monkeypatch.setattr(evaluation, "evaluate", lambda *_: [Episode(0, float(x), 1, {}) for x in next(results)])


def test_a_folder_means_earlier_weights_only_if_they_are_better_beyond_the_noise(monkeypatch):
    noise = np.random.default_rng(0).normal(size=(3, 8))
    for name, lead, step in (("lucky", 0.5, 96), ("better", 10, 32)):
        scripted(monkeypatch, *(noise - noise.mean(1, keepdims=True) + [[lead], [0], [0]]))
        result = package.train(**TOY, total_timesteps=96, run_dir=name)
        assert (package.load(name).step, package.load(f"{name}/best.pt").step) == (step, 32)
        assert result.best_return == pytest.approx(lead)


def test_a_best_from_before_a_change_of_reward_is_judged_again():
    package.train(**TOY, total_timesteps=32, env_kwargs={"pay": 100}, run_dir="run")
    result = package.train(resume="run", total_timesteps=64, env_kwargs={"pay": 1})
    assert package.load("run").step == package.load("run/best.pt").step == 64 and result.best_return == 3
    assert package.train(resume="run").eval_return == 3  # of a run that has finished


def test_a_best_from_a_history_that_a_rollback_has_left_is_set_aside(monkeypatch):
    scripted(monkeypatch, *np.repeat([[0], [9], [1], [2]], 8, axis=1))
    package.train(**TOY, total_timesteps=96, checkpoint_interval=32, run_dir="run")
    assert package.load("run").step == 64
    shutil.copy("run/checkpoints/step-000000000032.pt", "run/last.pt")
    assert package.load("run").step == 32
    package.train(resume="run", total_timesteps=64, eval_interval=0)
    assert package.load("run").step == package.load("run/best-1.pt").step == 64 and not Path("run/best.pt").exists()


def test_a_policy_that_needs_its_noise_can_have_it_and_says_so(ppomux, refusal):
    flags = "--num-envs 2 --num-steps 64 --total-timesteps 128 --learning-rate 0 --run-dir run"
    assert "--sample" in ppomux(f"train-hybrid --env-id tests.oddities:Fidget-v0 {flags}")
    assert "--sample" in ppomux("eval run --num-envs 1") and "--sample" not in ppomux("eval run --num-envs 1 --sample")
    assert json.loads(ppomux("eval run --sample --num-envs 1 --json"))["mean_return"] > 2
    obs = np.zeros((50, 2))
    assert (len(set(package.load("run")(obs))), len(set(package.load("run", sample=True)(obs)))) == (1, 9)
    assert "no noise to add" in refusal("eval run --policy zero --sample")


def test_the_whole_games_score_is_reported_under_wrappers_that_cut_and_clip_it(ppomux):
    wrappers = ["RecordEpisodeStatistics", "tests.oddities:ByLives"]
    flags = TOY | {"env_kwargs": {"pay": 7, "length": 6}, "wrappers": wrappers, "total_timesteps": 32}
    result = package.train(**flags, run_dir="run")
    assert (result.train_return, result.metrics["score"]) == (2, 42)
    assert read_curves(result.folder)["metrics/score"][-1].value == 42


def test_an_env_without_an_end_has_a_reward_curve(capsys):
    flags = TOY | {"env_id": "tests.oddities:Endless-v0", "eval_interval": 0, "env_kwargs": {"reward": 0.25}}
    curves = read_curves(package.train(**flags, total_timesteps=32).folder)
    assert curves["charts/reward_per_step"][0].value == 0.25 and "0.25 per step" in capsys.readouterr().out


def test_eval_counts_the_faults_whose_episodes_it_played_again(ppomux):
    command = f"eval --env-id {COUNTER} --policy zero --episodes 2 --num-envs 1 --env-kwargs trouble=nan at=2"
    summary = json.loads(ppomux(f"{command} once=first --json"))
    assert (summary["faults"], summary["min_return"]) == (1, 3) and "faults" in ppomux(f"{command} once=second")


@pytest.mark.parametrize(("shade", "byte"), [("0.95", 242), ("200.0", 200), ("1", 1)])
def test_a_video_has_the_shade_that_the_env_drew(shade, byte, ppomux):
    ppomux(f"play --env-id {COUNTER} --env-kwargs shade={shade} --policy zero --video v.gif --seconds 0.2")
    assert set(imageio.imread("v.gif", index=0)[..., :3].flat) == {byte}


def test_a_metric_hides_no_column_and_is_no_formula(ppomux):
    info = "info={'metric_return':-1,'metric_=1+1':2,'metric_fine':3}"
    ppomux(f"eval --env-id tests.oddities:Base-v0 --env-kwargs {info} --policy zero --episodes 1 --csv e.csv")
    (row,) = csv.DictReader(Path("e.csv").read_text().splitlines())
    expected = {"env": 0, "return": 5, "length": 5, "metric_return": -1, "metric_=1+1": 2, "fine": 3}
    assert {name: float(text) for name, text in row.items()} == expected
