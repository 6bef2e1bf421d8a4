"""Training on users' envs: nothing silently wrong, and nothing lost."""

import ast
import json
import math
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import ppomux
from ppomux.algos import ppo_hybrid
from ppomux.algos.support import checkpoint
from ppomux.algos.support.curves import read_curves
from ppomux.algos.support.episodes import Episodes
from ppomux.algos.support.pictures import Pictures
from ppomux.algos.support.wiring import Wiring
from tests.helpers import SMALL, train

ONE_UPDATE = f"{SMALL} --total-timesteps 32"
QUICK = {"num_envs": 8, "num_steps": 30, "num_minibatches": 2, "update_epochs": 4, "lockstep": True, "cpus": 1}


def odd(name):
    return f"tests.oddities:{name}-v0"


def arguments():
    return ast.literal_eval(Path("arguments").read_text())


@pytest.mark.parametrize(
    "picture", [{"shape": (7, 7, 1), "top": 3}, {"shape": (26, 26), "ground": 128}, {"shape": (9, 9, 2, 3)}]
)
def test_the_last_pixel_of_any_picture_is_learned(picture):
    flags = QUICK | {"total_timesteps": 7200, "gamma": 0, "learning_rate": 2e-3}
    assert ppomux.train(algorithm="ppo_hybrid", env_id=odd("Corner"), env_kwargs=picture, **flags).eval_return > 4.5


@pytest.mark.parametrize(
    ("shape", "dtype", "channels_first"),
    [
        ((40, 30, 3), np.uint8, (3, 40, 30)),
        ((4, 84, 84), np.uint8, (4, 84, 84)),
        ((4, 20, 20, 3), np.uint8, (12, 20, 20)),
        ((8, 8, 12), np.float32, (12, 8, 8)),
        ((40, 40), np.uint8, (1, 40, 40)),
        ((40, 40), np.float32, (0, 0, 0)),
        ((128,), np.uint8, (0, 0, 0)),
    ],
)
def test_what_counts_as_a_picture(shape, dtype, channels_first):
    assert Pictures([Box(0, 1, shape, dtype)], Wiring()).shape == channels_first


@pytest.mark.parametrize("dial", [(5, 35), (-2000, 2000), (10, 40, "int32")])
def test_a_policy_finds_its_way_within_any_bounds(dial):
    kwargs = dict(zip(("low", "high", "dtype"), dial, strict=False))
    flags = QUICK | {"total_timesteps": 4800, "gamma": 0, "learning_rate": 3e-3}
    result = ppomux.train(env_id=odd("Thermostat"), env_kwargs=kwargs, **flags)
    assert result.eval_return > -0.4  # the middle gets -0.83, and the lower bound -1.67


def test_the_seed_reaches_the_global_generators():
    flags = f"--env-id {odd('Gambler')} {SMALL} --num-envs 6 --envs-per-server 3 --total-timesteps 288 --lockstep"
    a, b, c = (checkpoint.load(train(f"{flags} --seed {seed}").folder / "last.pt")["agent"] for seed in ("1", "1", "2"))
    assert all(torch.equal(a[key], b[key]) for key in a)
    assert not torch.equal(a["obs_normalizer.mean"], c["obs_normalizer.mean"]) and a["obs_normalizer.var"].min() > 1e-3


@pytest.mark.parametrize("form", ["list", "nested", "method", "observation"])
def test_a_mask_is_followed_in_any_form(form):
    assert train(f"--env-id {odd('Fenced')} --env-kwargs form={form} {ONE_UPDATE}", ppo_hybrid).train_return == 5


@pytest.mark.parametrize(
    ("command", "name", "kwargs", "cause"),
    [
        ("train-hybrid", "Fenced", "form=short", "has 3 entries, but there are 7 options"),
        ("train-hybrid", "Fenced", "form=shuffled", "does not fit"),
        ("train-hybrid", "Fenced", "form=stuck", "without a legal option"),
        ("train-hybrid", "Fenced", "form=logits", "1 for legal and 0 for illegal"),
        ("train-recurrent", "Fenced", "form=text", "has 1 entries"),
        ("train", "Base", "info={'action_mask':[1,0]}", "there are 0 options"),
        (
            "train",
            "Sensor",
            "obs=[1,0.25] high=255 dtype=uint8",
            "observation[1] is 0.25, which its space's dtype uint8",
        ),
        ("train", "Sensor", "obs=[300,1] high=255 dtype=uint8", "observation[0] is 300"),
        ("train", "Sensor", "obs=[1,inf]", "observation[1] is inf"),
        ("train", "Base", "obs=[1,2,3]", "observation has shape (3,), but its space asks for (2,)"),
        ("train", "Base", "obs=[1,1e20]", "observation[1] is 1e+20"),
        ("train", "Base", "reward=-1e20", "reward is -1e+20"),
        ("train", "Base", "reward=[1,2]", "the reward must be one number"),
        ("train", "Oracle", "silent_after=3", "must hold 2 numbers at every reset and step"),
        ("train-hybrid --spread-result", "Base", "info={'time_left':'soon'}", 'info["time_left"] must be a number'),
        ("train-hybrid --spread-result", "Base", "info={'is_success':'yes'}", 'info["is_success"] must be a number'),
        ("train-hybrid --spread-result", "Base", "", 'needs info["time_left"]'),
        ("train --wrappers NormalizeObservation", "Base", "", "NormalizeObservation keeps statistics"),
        ("train", "Sensor", "shape=[96,96,3] obs=0 high=255 dtype=uint8", "ppomux train-hybrid"),
        ("train --wrappers os:system('true')", "Base", "", "not a subclass of gymnasium.Wrapper"),
        ("train --wrappers Nothing", "Base", "", "unknown wrapper Nothing"),
        ("train --wrappers FrameStackObservation", "Base", "", "stack_size"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(command, name, kwargs, cause, refusal):
    assert cause in refusal(f"{command} --env-id {odd(name)} {ONE_UPDATE} --num-envs 1 --env-kwargs {kwargs}")


def test_text_and_nan_in_an_info_break_no_command(ppomux, refusal, caplog):
    kwargs = "info={'is_success':'yes','time_left':'soon','metric_lost':nan}"
    ppomux(f"train-hybrid --env-id {odd('Base')} {ONE_UPDATE} --env-kwargs {kwargs} --run-dir run")
    assert "successes are not counted" in caplog.text
    assert json.loads(ppomux("eval run --json --num-envs 1"), parse_constant=int)["metrics"] == {"lost": None}
    assert "every value of metrics/lost" in refusal("plot run --tag metrics/lost")


def test_unscaled_observations_are_not_clipped():
    result = train(f"--env-id {odd('Base')} {ONE_UPDATE} --no-norm-obs --learning-rate 0")
    policy = ppomux.load(result.folder)
    assert policy([20, 0]) != policy([30, 0])


def test_eval_houses_the_envs_as_the_run_did(ppomux):
    ppomux(f"train --env-id {odd('Hermit')} {ONE_UPDATE} --envs-per-server 1 --run-dir run")
    returns = [ppomux(f"eval run --num-envs 3 --episodes 3 --json {flag}") for flag in ("", "--envs-per-server 3")]
    assert [json.loads(text)["mean_return"] for text in returns] == [5, pytest.approx(5 / 3)]


def test_env_arguments_add_up_and_keep_their_types(ppomux):
    ppomux(f"train --env-kwargs a=(10,300) b=1 --env-id {odd('Parrot')} {ONE_UPDATE} --env-kwargs c=hard --run-dir run")
    assert arguments() == {"a": (10, 300), "b": 1, "c": "hard"}
    ppomux("train --resume run --env-kwargs b=false d=1e-3")
    assert arguments() == {"a": (10, 300), "b": False, "c": "hard", "d": 0.001}


def test_wrappers_are_kept_with_the_run(ppomux):
    wrappers = "--wrappers FrameStackObservation(stack_size=3) --wrappers gymnasium.wrappers:ClipReward(0,0.5)"
    ppomux(f"train --env-id {odd('Base')} {ONE_UPDATE} {wrappers} --run-dir run")
    assert json.loads(ppomux("eval run --episodes 1 --json"))["mean_return"] == 2.5
    assert checkpoint.spaces(checkpoint.load(Path("run/last.pt")))[0].shape == (3, 2)


def test_an_evaluation_ends_even_if_the_episodes_do_not(ppomux, caplog):
    flags = "--eval-interval 32 --eval-episodes 1 --eval-max-steps 70 --run-dir run"
    assert train(f"--env-id {odd('Endless')} {ONE_UPDATE} {flags}").eval_return == 70
    assert "1 of 1 episodes were cut at 70 steps" in caplog.text
    assert json.loads(ppomux(f"eval --env-id {odd('Endless')} --policy zero --episodes 1 --json"))["mean_length"] == 1e4


def test_instances_get_numbers_of_their_own_and_a_clash_shows_at_the_start():
    flags = f"--env-id {odd('Tenant')} {SMALL} --num-envs 1 --eval-interval 250000 --eval-episodes 2"
    with pytest.raises(ppomux.SimulatorError, match="--env-index"):
        train(flags)
    assert not list(Path("runs").iterdir())
    assert train(f"{flags} --total-timesteps 16 --env-index room=40").eval_return == 5
    assert sorted(path.name for path in Path().glob("room-*")) == ["room-0", "room-40", "room-41", "room-42"]


def test_infos_are_not_kept():
    episodes, yes = Episodes(1), np.ones(1, bool)
    tracemalloc.start()
    for _ in range(20):
        info = {"reward_map": np.ones((1, 1 << 17)), "_reward_map": yes, "reward_x": np.ones(1), "_reward_x": yes}
        episodes.record(np.array([0]), np.ones(1), yes, ~yes, info)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 2 << 20 and episodes.summarize()["rewards/x"] == 1


def test_no_more_pictures_become_floats_than_a_minibatch_has(monkeypatch):
    sizes, forward = [], ppo_hybrid.ImageEncoder.forward
    monkeypatch.setattr(ppo_hybrid.ImageEncoder, "forward", lambda *a: sizes.append(len(a[1])) or forward(*a))
    flags = "--num-steps 256 --num-minibatches 4 --total-timesteps 512 --env-kwargs shape=(9,9)"
    train(f"--env-id {odd('Corner')} {SMALL} {flags}", ppo_hybrid)
    assert 100 < max(sizes) <= 128


@pytest.mark.parametrize("algorithm", ["ppo_continuous", "ppo_hybrid", "ppo_recurrent"])
def test_the_critic_uses_its_own_inputs_and_they_cannot_reach_the_actor(algorithm):
    flags = QUICK | {"algorithm": algorithm, "env_id": odd("Oracle"), "gamma": 0, "eval_interval": 0}
    result = ppomux.train(**flags, total_timesteps=2400, learning_rate=0.01, desired_kl=None, clip_vloss=False)
    assert read_curves(result.folder)["losses/explained_variance"][-1].value > 0.8  # the observation explains nothing

    # With the weights held still, other inputs for the critic change no action, in a rollout or afterwards.
    module, actions = ppomux.algos.support.agent.load_algorithm(algorithm), []
    prepare = module.prepare
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "prepare", lambda *a: actions.append(a[1].actions.copy()) or prepare(*a))
        for fib in (0, 5):
            ppomux.train(
                **flags, init_from=result.folder, total_timesteps=480, learning_rate=0, env_kwargs={"fib": fib}
            )
    assert np.array_equal(actions[:2], actions[2:]) and np.std(actions) > 0
    saved = checkpoint.load(result.folder / "last.pt")
    for name, tensor in saved["agent"].items():
        if "critic" in name and tensor.is_floating_point():
            tensor.fill_(math.nan)
    torch.save(saved, "lobotomised.pt")
    assert ppomux.load("lobotomised.pt")([0.1, 0.2]) == ppomux.load(result.folder)([0.1, 0.2])
