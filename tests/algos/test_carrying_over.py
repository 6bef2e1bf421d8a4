"""Settings carry over: whatever follows a run makes the same env and learns the same way, or is refused."""

import json
import shutil
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ppomux as package
from ppomux.algos import ppo_continuous as ppo
from ppomux.algos.support import checkpoint
from ppomux.algos.support.agent import load_algorithm
from ppomux.algos.support.launch import parse
from ppomux.envs.robocup.tasks.get_up import GetUp
from ppomux.envs.robocup.tasks.stand import Stand
from tests.helpers import ALGORITHMS, COSTLY, COUNTER, PRETRAINED, SMALL, served, train

SIZES = {"num_envs": 1, "num_steps": 16, "total_timesteps": 16, "eval_interval": 0}
TOY = SIZES | {"env_id": COUNTER, "hidden": 8}


def idle(obs):
    return np.zeros((len(obs), 23 if obs.shape[1] == 78 else 1))


@st.composite
def gymnasium_recipes(draw):
    """A recipe, with the return and the length that it gives whatever the policy does. Each part changes those."""
    pay, length = draw(st.sampled_from([(0.25, 6), (-4.0, 12), (1.0, 3)]))
    repeat, clip = draw(st.sampled_from([3, 2 if length > 3 else 1])), draw(st.sampled_from([True, False]))
    recipe = {"env_id": COUNTER, "env_kwargs": {"pay": pay, "length": length}, "action_repeat": repeat}
    recipe["wrappers"] = ["ClipReward(-0.125, 0.125)"] * clip
    return recipe, (np.sign(pay) * 0.125 if clip else pay) * length, length // repeat


@st.composite
def robot_recipes(draw):
    alive, length = draw(st.sampled_from([0.5, 7.0])), draw(st.integers(2, 5))
    weights = dict.fromkeys(Stand.weights, 0.0) | {"alive": alive}
    recipe = {"env_id": "T1Stand-v0", "reward_weights": weights, "env_kwargs": {"max_episode_steps": length}}
    return recipe, alive * length, length


@pytest.mark.parametrize("recipes", [gymnasium_recipes(), robot_recipes()], ids=["gymnasium", "robot"])
def test_every_way_onward_makes_the_same_env(recipes, ppomux):
    @COSTLY
    @given(recipes, st.sampled_from(ALGORITHMS))
    def check(drawn, algorithm):
        (recipe, total, length), run = drawn, tempfile.mkdtemp(dir=".")
        results = {
            "train": package.train(algorithm=algorithm, run_dir=run, hidden=8, **SIZES, **recipe),
            "config": package.train(algorithm=algorithm, config=f"{run}/args.json"),
            "resume": package.train(resume=run, total_timesteps=32),
            "init-from": package.train(init_from=run, **SIZES),
        }
        pupil = {"algorithm": "imitate", "teacher": f"{__name__}:idle", "init_from": run, "gradient_steps": 1, **SIZES}
        if algorithm == "ppo_continuous":
            results["imitate"] = package.train(**pupil)
        else:
            with pytest.raises(package.PpomuxError, match=f"trained by algos/{algorithm}.py"):
                package.train(**pupil)
        seen = {
            way: checkpoint.load(result.folder / "last.pt")["recent_episodes"][-1] for way, result in results.items()
        }
        ppomux(f"export {run} --out p.onnx")
        for policy in (run, "p.onnx"):
            summary = json.loads(ppomux(f"eval {policy} --episodes 1 --json"))
            seen[f"eval {policy}"] = summary["mean_return"], summary["mean_length"]
        if recipe["env_id"] == COUNTER:
            words = ppomux(f"play {run} --video p.gif --seconds 2").replace(",", "").split()
            seen["play"] = float(words[1]), float(words[3])
        assert seen == dict.fromkeys(seen, (total, length))

    check()


def test_a_subclass_of_a_task_gets_the_motion_that_its_policy_needs(ppomux):
    package.register_task("MyGetUp-v0", type("MyGetUp", (GetUp,), {}))
    rows = json.loads(ppomux(f"eval {PRETRAINED}/t1_get_up.pt --env-id MyGetUp-v0 --episodes 2 --json"))["get_up"]
    assert rows[0]["passed"]


def test_a_server_of_connect_gives_its_recipe_to_a_new_run_and_must_have_that_of_an_old_one(ppomux, refusal):
    package.train(**TOY, run_dir="plain")
    with served("--env-id", COUNTER, "--env-kwargs", "pay=5") as address:
        package.train(**TOY, connect=address, run_dir="served")
        for command in ("train --resume plain", "eval plain"):
            assert "give those to ppomux serve" in refusal(f"{command} --connect {address}")
    assert json.loads(ppomux("eval served --episodes 1 --json"))["mean_return"] == 15


def test_the_args_json_of_a_run_that_began_with_anothers_weights_repeats_it():
    package.train(**TOY, init_log_std=-3, run_dir="first")
    second = package.train(init_from="first", lockstep=True, **SIZES)
    again = package.train(config=second.folder / "args.json")
    weights = [checkpoint.load(result.folder / "last.pt")["agent"] for result in (second, again)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert weights[1]["log_std"] < -2.9


def test_main_with_args_built_by_hand_equals_the_command():
    package.set_defaults("tests.toys:Sized-v0", gamma=0.5, gae_lambda=0.25)
    args = ppo.Args(**TOY | {"env_id": "tests.toys:Sized-v0"}, gae_lambda=ppo.Args.gae_lambda, run_dir="run")
    args.clip_coef = 0.125
    ppo.main(args)
    ppo.main(ppo.Args(resume="run", total_timesteps=32))
    saved = checkpoint.load(Path("run/last.pt"))
    names = "gamma", "gae_lambda", "clip_coef", "hidden"
    assert [saved["args"][name] for name in names] == [0.5, ppo.Args.gae_lambda, 0.125, (8,)] and saved["step"] == 32
    assert args.gamma == ppo.Args.gamma  # the caller's object is as it was


def test_ppo_inherits_the_discount_that_a_students_critic_has_learned():
    package.train(algorithm="imitate", teacher=f"{__name__}:idle", gamma=0.5, gradient_steps=1, run_dir="run", **TOY)
    assert parse(ppo.Args, ["--init-from", "run"]).gamma == 0.5


def test_observations_cannot_begin_to_be_standardised_under_old_weights(refusal):
    package.train(**TOY, norm_obs=False, run_dir="run")
    for flag in ("--resume", "--init-from"):
        assert "began with --norm-obs False" in refusal(f"train {flag} run --norm-obs")


@pytest.mark.parametrize("suffix", [".pt", ".onnx"])
@pytest.mark.parametrize(("env_id", "key"), [("Unity-v0", "path"), ("tests.oddities:Parrot-v0", "launcher")])
def test_a_stored_file_never_starts_a_program_that_the_user_has_not_named(suffix, env_id, key, ppomux, refusal):
    Path("game").write_text("#!/bin/sh\ntouch ran\n")
    Path("game").chmod(0o755)
    saved = torch.load(shutil.copy(PRETRAINED / "t1_walk.pt", "x.pt"))
    saved["args"] |= {"env_id": env_id, "env_kwargs": (f"{key}=./game",)}
    torch.save(saved, "x.pt")
    commands = [f"eval x{suffix}", f"play x{suffix} --video x.gif"]
    if suffix == ".onnx":
        ppomux("export x.pt --out x.onnx")
    for command in commands + ["train --init-from x.pt"] * (suffix == ".pt"):
        assert f"add --env-kwargs {key}='./game'" in refusal(command)
    assert not Path("ran").exists()


class Grown(gym.ObservationWrapper):
    """It appends a value that lies far from 0."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (4,))

    def observation(self, observation):
        return np.append(observation, 5000 + 100 * self.np_random.normal()).astype(np.float32)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_new_inputs_start_without_effect_and_in_their_own_scale(algorithm):
    module, flags = load_algorithm(algorithm), f"--env-id Pendulum-v1 {SMALL} --total-timesteps 64 --noise-fade 0"
    train(f"{flags} --run-dir old", module)
    train(
        f"{flags} --run-dir new --init-from old --wrappers {__name__}:Grown --total-timesteps 1 --learning-rate 0",
        module,
    )
    old, new = (checkpoint.load(Path(run, "last.pt"))["agent"] for run in ("old", "new"))
    for name in (name for name in new if "normalizer" not in name):
        grown = new[name].shape != old[name].shape
        assert torch.equal(new[name][..., np.r_[:3, 4 : new[name].shape[-1]]] if grown else new[name], old[name])
        assert not (grown and new[name][..., 3].any())
    (mean,), (var,) = (
        [t[3] for name, t in new.items() if name.endswith(f"obs_normalizer.{n}")] for n in ("mean", "var")
    )
    assert (mean, var**0.5) == pytest.approx((5000, 100), abs=20)
