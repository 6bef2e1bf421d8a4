"""`ppomux.train`, `ppomux.load` and config files."""

import json
import os
import shutil
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import ppomux as package
from ppomux.algos import ppo_continuous as ppo
from ppomux.algos.support import checkpoint
from ppomux.algos.support.launch import parse
from ppomux.algos.support.run import Run
from ppomux.envs.literals import parse_pairs
from ppomux.envs.registry import tuned_defaults
from tests.helpers import COUNTER, PRETRAINED, ROOT, load_agent

TINY = {"num_envs": 2, "num_steps": 16, "num_minibatches": 2, "update_epochs": 2, "total_timesteps": 32}
TOY = TINY | {"env_id": COUNTER, "eval_interval": 0, "hidden": 8}


def flags(line):
    return parse(ppo.Args, line.split())


def test_train_equals_the_command(ppomux):
    result = package.train(env_id="T1Stand-v0", lockstep=True, eval_episodes=1, run_dir=Path("a"), **TINY)
    typed = " ".join(f"--{name} {value}" for name, value in TINY.items())
    ppomux(f"train --env-id T1Stand-v0 --lockstep --eval-episodes 1 --run-dir b {typed}")
    a, b = (checkpoint.load(Path(name, "last.pt")) for name in "ab")
    assert a["args"] == b["args"] | {"run_dir": "a"} and a["args"]["gamma"] == 0.98
    torch.testing.assert_close(a["agent"], b["agent"], rtol=0, atol=0)
    assert (result.folder, result.step, result.metrics) == (Path("a"), 32, {"fell": 1})
    assert result.eval_return == result.best_return == b["best_return"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"gamma": 1.5}, "--gamma must be from 0 to 1"),
        ({"gama": 0.9}, "did you mean gamma"),
        ({"num_envs": 2.5}, "--num-envs must be a whole number of at least 1, got 2.5"),
        ({"server": "slow"}, "bad --server"),
        ({"env_kwargs": {"a": object()}}, "holds a object"),
        ({"algorithm": "ppo"}, "--algorithm takes a .py file"),
    ],
)
def test_train_checks_its_flags(given, cause):
    with pytest.raises(package.PpomuxError, match=cause):
        package.train(**given)


def test_values_as_python_has_them_are_saved_and_load():
    given = {"learning_rate": np.float32(0.5), "seed": np.int64(3), "hidden": np.array([4, 4]), "run_dir": Path("run")}
    ppo.main(ppo.Args(**TOY | given, env_kwargs={"length": np.int64(2)}))
    saved = torch.load("run/last.pt", weights_only=True)
    assert [saved["args"][name] for name in given] == [0.5, 3, (4, 4), "run"] and saved["recent_episodes"][0] == (2, 2)


def test_a_released_checkpoint_with_numpy_numbers_in_it_loads():
    saved = checkpoint.load(ROOT / "tests/fixtures/release-0.1/numpy-number.pt")
    assert type(saved["args"]["gamma"]) is float and saved["args"]["gamma"] == 0.9


def test_defaults_that_are_set_for_one_id_add_up():
    package.set_defaults("Valve-v0", gamma=0.5)
    package.set_defaults("tests.toys:Valve-v0", hidden=[4, 4])
    assert tuned_defaults("tests.toys:Valve-v0") == {"gamma": 0.5, "hidden": [4, 4]}
    assert flags("--env-id tests.toys:Valve-v0").hidden == (4, 4)


def test_ctrl_c_saves_the_run_and_ends_a_sweep(monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    report = Run.report
    monkeypatch.setattr(Run, "report", lambda *a: (report(*a), os.kill(os.getpid(), signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        package.train(**TOY | {"total_timesteps": 1e6}, run_dir="run")
    assert checkpoint.load(Path("run/last.pt"))["step"] == 32


def test_a_config_lies_between_the_tuned_defaults_and_the_flags():
    text = 'env-id = "T1Stand-v0"\nnum_steps = 32\nhidden = [8, 8]\ntotal_timesteps = 1e6\n[env_kwargs]\na = [1]\nb = 2'
    Path("c.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    args = flags("--config c.toml --num-steps 64 --env-kwargs b=3")
    assert (args.gamma, args.hidden, args.total_timesteps, args.num_steps) == (0.98, (8, 8), 1_000_000, 64)
    assert args.env_options()["env_kwargs"] == {"a": [1], "b": 3}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("gama = 1", "'gama' in c.toml: did you mean gamma"),
        ("gamma = 0,9", "line 1"),
        ('seed = "x"', "--seed must be a whole number"),
        ("", "no flags"),
        ("memory = 8", "is for algos/ppo_recurrent.py"),
    ],
)
def test_a_bad_config_is_named(text, cause, refusal):
    Path("c.toml").write_text(text)
    assert cause in refusal("train --config c.toml") and "No such file" in refusal("train --config none.toml")


def test_a_runs_args_json_repeats_it_in_a_new_folder():
    package.train(**TOY, lockstep=True, run_dir="run", env_kwargs="length=4")
    again = package.train(config="run/args.json")
    first, second = (checkpoint.load(folder / "last.pt") for folder in (Path("run"), again.folder))
    assert again.folder.parent == Path("runs") and again.train_return == 4
    torch.testing.assert_close(first["agent"], second["agent"], rtol=0, atol=0)
    assert flags(f"--config {ROOT}/tests/fixtures/format-1/continuous/args.json").hidden == (4,)


def test_flags_as_people_type_them(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    args = flags("--total-timesteps 2.5e6 --num_envs=1_0 --run-dir=~/x --desired-kl None --no-clip-vloss")
    assert (args.total_timesteps, args.num_envs, args.run_dir) == (2_500_000, 10, "/home/me/x")
    assert args.desired_kl is None and not args.clip_vloss
    with pytest.raises(SystemExit):
        flags("--num-envs 2.5")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("(10,300)", (10, 300)), ("[1, 2.5]", [1, 2.5]), ('{"a": [true, null]}', {"a": [True, None]})],
        *[("FALSE", False), ("None", None), ("-.5", -0.5), ("1e3", 1000.0), ("-inf", -np.inf), ("'1,2'", "1,2")],
        *[(text, text) for text in ("hard", "none", "007", "a b, c", "maps/a.xml", "2026-01-02", "3#x", "C:\\x", "")],
    ],
)
def test_typed_values(text, value):
    assert repr(parse_pairs([f"key={text}"], "--env-kwargs")["key"]) == repr(value)


@pytest.mark.parametrize("item", ["a=1,b=2", "a=x,b=y", "a=0,5", "a=[1,2", "a=[x]", "a", "[1]", "a=" + "(" * 999])
def test_ambiguous_values_are_refused(item):
    with pytest.raises(package.PpomuxError, match="bad --env-kwargs"):
        parse_pairs([item], "--env-kwargs")


def test_init_from_keeps_the_inputs_scale_and_takes_a_new_noise():
    package.train(**TOY, norm_obs=False, run_dir="run")
    frozen = TOY | {"learning_rate": 0, "noise_fade": 0}
    kept, changed = (
        checkpoint.load(package.train(**frozen, init_from="run", **noise).folder / "last.pt")["agent"]
        for noise in ({}, {"init_log_std": ppo.Args.init_log_std})
    )
    assert kept["obs_normalizer.count"] == 0 and kept["log_std"] != changed["log_std"] == ppo.Args.init_log_std
    for flag in ({"init_log_std": 1}, {"scale_actions": False}):
        with pytest.raises(package.PpomuxError, match="began with"):
            package.train(resume="run", **flag)


def test_load_takes_one_raw_observation_or_a_batch():
    policy, obs = package.load(PRETRAINED / "t1_walk.pt"), np.random.default_rng(0).normal(size=(3, 54))
    expected = load_agent(PRETRAINED / "t1_walk.pt")(torch.tensor(obs)).detach().numpy()
    assert policy(obs) == pytest.approx(expected) and policy(list(obs[1])) == pytest.approx(expected[1], abs=1e-5)
    with pytest.raises(package.PpomuxError, match=r"shape \(53,\)"):
        policy(obs[0, 1:])


def test_a_loaded_hybrid_policy_plays_a_plain_gymnasium_env():
    policy, env = package.load(ROOT / "tests/fixtures/format-1/hybrid"), gym.make("Arena-v0")
    obs, info = env.reset(seed=0)
    for fire in (0, 1):
        action = policy(obs, info | {"action_mask": {"fire": np.arange(2) == fire}})
        assert action in env.action_space and action["fire"] == fire
    with pytest.raises(package.PpomuxError, match="objective"):
        policy(obs)


@pytest.mark.parametrize("name", ["wide-bounds", "picture", "grey"])
def test_a_format_1_run_goes_on_with_the_network_and_the_flags_that_it_had(name):
    shutil.copytree(ROOT / "tests/fixtures/format-1" / name, "run")
    before, obs = package.load("run/last.pt"), np.load(ROOT / "tests/fixtures/release-0.1/policies.npz")[f"{name}/obs"]
    package.train(resume="run", total_timesteps=96, learning_rate=0, eval_interval=0)
    args = json.loads(Path("run/args.json").read_text())
    assert package.load("run/last.pt").step == 96 and np.array_equal(package.load("run/last.pt")(obs), before(obs))
    assert (args["clip_vloss"], args["desired_kl"]) == (False, None)
    assert name != "wide-bounds" or parse_pairs(args["env_kwargs"], "") == {"note": "1,2"}
