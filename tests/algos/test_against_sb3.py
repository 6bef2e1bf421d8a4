"""On one batch, our advantages and losses equal those of Stable-Baselines3."""

import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.logger import Logger

from ppomux.algos import ppo_continuous as ppo
from tests.helpers import blank_rollout
from tests.toys import Counter

STEPS, ENDING = 32, 11


@pytest.mark.parametrize("terminated", [True, False])
def test_advantages_and_losses(terminated):
    args = ppo.Args(hidden=(8,), norm_reward=False, norm_obs=False, norm_adv=False, ent_coef=0.01, clip_vloss=False)
    shape = {"net_arch": [8], "activation_fn": torch.nn.ELU}
    theirs = PPO("MlpPolicy", Counter(), n_steps=STEPS, batch_size=STEPS, n_epochs=1, seed=0, policy_kwargs=shape)
    theirs.rollout_buffer.gamma, theirs.rollout_buffer.gae_lambda = args.gamma, args.gae_lambda
    theirs.normalize_advantage, theirs.ent_coef = False, args.ent_coef  # theirs is per minibatch, ours per rollout
    agent = ppo.Agent(Counter.observation_space, Counter.action_space, {}, args)
    policy, nets = theirs.policy, theirs.policy.mlp_extractor
    agent.actor = torch.nn.Sequential(nets.policy_net, policy.action_net)
    agent.critic, agent.log_std = torch.nn.Sequential(nets.value_net, policy.value_net), policy.log_std

    rollout, rng = blank_rollout(agent, STEPS + 1), np.random.default_rng(0)
    for array in (rollout.obs, rollout.actions, rollout.rewards):
        array[:] = rng.normal(size=array.shape)
    rollout.valid[:], rollout.valid[ENDING + 1], rollout.terminated[ENDING] = True, False, terminated
    batch = ppo.prepare(agent, rollout, args)

    # They have no row for a reset, and add a time limit's bootstrap to the reward.
    buffer, obs = theirs.rollout_buffer, torch.from_numpy(rollout.obs)
    with torch.no_grad():
        for t in np.flatnonzero(rollout.valid):
            value, log_prob, _ = policy.evaluate_actions(obs[t], torch.from_numpy(rollout.actions[t]))
            bootstrap = args.gamma * policy.predict_values(obs[t + 1]).item() * (t == ENDING and not terminated)
            buffer.add(
                rollout.obs[t], rollout.actions[t], rollout.rewards[t] + bootstrap, [t == ENDING + 2], value, log_prob
            )
        buffer.compute_returns_and_advantage(policy.predict_values(obs[-1]), np.array([False]))
        assert batch["advantages"].numpy() == pytest.approx(buffer.advantages[:, 0], abs=1e-5)
        assert batch["returns"].numpy() == pytest.approx(buffer.returns[:, 0], abs=1e-5)
        for parameter in policy.parameters():  # move the policy, so that the clipping has work to do
            parameter += 0.2 * torch.randn_like(parameter)
        _, ours = ppo.ppo_loss(agent, batch, args)

    theirs.set_logger(Logger(None, []))
    theirs.train()
    logged = {name.removeprefix("train/"): value for name, value in theirs.logger.name_to_value.items()}
    expected = {
        "policy_loss": logged["policy_gradient_loss"],
        "value_loss": logged["value_loss"] / 2,  # like CleanRL, we halve the squared error
        "entropy": -logged["entropy_loss"],
        "approx_kl": logged["approx_kl"],
        "clipfrac": logged["clip_fraction"],
    }
    assert {name: ours[name].item() for name in expected} == pytest.approx(expected, abs=1e-5)
    assert 0 < ours["clipfrac"] < 1
