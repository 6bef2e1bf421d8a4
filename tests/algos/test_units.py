"""Units do not matter: neither an observation's scale, offset and declared bounds, nor a reward's scale and offset."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import ppomux
from ppomux.algos import ppo_continuous as ppo
from ppomux.algos import ppo_hybrid
from tests.helpers import ALGORITHMS, COSTLY, blank_rollout
from tests.toys import Counter

QUICK = {"num_envs": 8, "num_steps": 32, "num_minibatches": 2, "update_epochs": 4, "hidden": 16, "lockstep": True}
QUICK |= {"total_timesteps": 3072, "learning_rate": 0.01, "gamma": 0.5, "cpus": 1, "eval_interval": 0}
POWERS = st.integers(-7, 7).map(lambda power: 10.0**power)
OFFSETS = st.sampled_from([0, -1e6, 30, 1e6])  # as multiples of the scale


@functools.cache
def error(algorithm, length, scale=1, shift=0, room=1, gain=1, bonus=0):
    units = {"scale": scale, "shift": shift, "room": room, "gain": gain, "bonus": bonus, "length": length}
    result = ppomux.train(algorithm=algorithm, env_id="tests.oddities:Gauge-v0", env_kwargs=units, **QUICK)
    needles = np.linspace(-0.9, 0.9, 19)[:, None]
    return np.abs(ppomux.load(result.folder)(scale * (shift + needles)) - needles / 2).mean()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@COSTLY
@given(scale=POWERS, shift=OFFSETS, room=st.sampled_from([1, 1e6, np.inf]), gain=POWERS, bonus=OFFSETS)
@example(scale=1e-8, shift=1e6, room=np.inf, gain=1e-8, bonus=-1e6)
@example(scale=1e5, shift=0, room=1e6, gain=1e8, bonus=1000)
def test_every_algorithm_learns_the_same_in_any_units(algorithm, scale, shift, room, gain, bonus):
    length = 1 if bonus else 4
    plain = error(algorithm, length)
    assert plain < 0.12  # it starts at 0.24
    assert error(algorithm, length, scale, shift, room, gain, bonus) < plain + 0.02


def test_pictures_are_measured_and_not_judged_by_their_bounds():
    space, outputs = gym.spaces.Box(-1e6, 1e6, (2, 6, 6)), []
    pictures = torch.rand(64, 2, 6, 6, generator=torch.manual_seed(0))
    for shown in (pictures, 1e-6 * pictures, 1e4 * pictures - 3e4):
        torch.manual_seed(0)
        encoder = ppo_hybrid.Agent(space, gym.spaces.Discrete(2), {}, ppo_hybrid.Args()).experts[0].encoder
        encoder.measure(shown)
        outputs.append(encoder(shown))
    assert outputs[0].std(0).mean() > 0.05
    torch.testing.assert_close(outputs[1:], outputs[:1] * 2, rtol=0, atol=1e-4)


@pytest.mark.parametrize("steady", [0.0, 0.1, -7e8])
def test_a_value_that_never_varied_has_no_say_when_it_does(steady):
    agent = ppo.Agent(Counter.observation_space, Counter.action_space, {}, ppo.Args())
    rollout = blank_rollout(agent, 50)
    rollout.obs[:, 0, 0], rollout.obs[..., 1], rollout.valid[:] = np.arange(51), steady, True
    for _ in range(3):
        ppo.prepare(agent, rollout, ppo.Args())
    same, changed, other = agent(torch.tensor([[3, steady], [3, 1.001 * steady + 1e-3], [9, steady]]))
    assert (changed - same).abs() < 1e-4 * (other - same).abs()


def test_a_rare_large_reward_keeps_its_size():
    rollout = blank_rollout(ppo.Agent(Counter.observation_space, Counter.action_space, {}, ppo.Args()), 2000)
    rollout.rewards[:2, 0], rollout.valid[:], rollout.terminated[:] = (1000, 500), True, True
    scaled = ppo.scale_rewards(rollout, ppo.Normalizer(), gamma=0)[:, 0]
    assert (scaled[0] - scaled[2]) / (scaled[1] - scaled[2]) == pytest.approx(2) and scaled[1] > 10


def test_a_sparse_reward_is_found_although_observations_are_standardised():
    """With a plain critic, this seed learns to keep still before it has ever reached the goal."""
    flags = {"env_id": "Acrobot-v1", "seed": 3, "lockstep": True, "cpus": 1, "eval_interval": 0}
    assert ppomux.train(algorithm="ppo_hybrid", total_timesteps=40_000, **flags).train_return > -450
