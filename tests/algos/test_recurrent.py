import json

import numpy as np
import onnxruntime
import pytest
import torch

import ppomux as package
from ppomux.algos import ppo_recurrent as ppo
from ppomux.algos.support.episodes import Episodes
from tests.helpers import COUNTER

RECALL = "tests.oddities:Recall-v0"


def test_sequences_hold_every_valid_row_once_and_stay_within_an_episode():
    valid = np.array([[1, 1, 1, 1, 0, 1], [0, 0, 1, 1, 0, 0]], bool).T
    rows, real = ppo.cut(valid, 3)
    assert [row[keep].tolist() for row, keep in zip(rows, real, strict=True)] == [[0, 2, 4], [6], [10], [5, 7]]
    assert len(ppo.cut(valid & False, 3)[0]) == 0
    assert ppo.cut(valid, 640)[0].shape == (3, 4)  # no longer than the longest


def test_memory_follows_each_env_through_resets_faults_and_rollouts_and_the_first_ratio_is_1():
    by_seed = {"1": {"length": 7}, "2": {"trouble": "nan", "at": 4, "once": "done"}}
    with package.make(COUNTER, 3, envs_per_server=1, env_kwargs={"length": 30, "by_seed": by_seed}) as env:
        args = ppo.Args(memory=8, sequence_length=5, norm_obs=False, norm_reward=False, init_log_std=-1)
        torch.manual_seed(0)
        agent = ppo.Agent(env.single_observation_space, env.single_action_space, {}, args)
        agent.actor.head[-1].weight.data *= 100  # so that the memory matters
        recv = env.recv
        env.recv = lambda *_, **__: recv(1)  # without waiting, so that the envs drift apart
        rollout, history = ppo.Rollout(12, agent, *env.reset(seed=0)), []
        for _ in range(2):
            ppo.collect(env, agent, rollout, Episodes(3), lockstep=False)
            batch = ppo.prepare(agent, rollout, args)
            history.append([rollout.inputs[name][:-1].copy() for name in ("obs", "state")])
            parts = ppo.ppo_loss(agent, batch, args)[1]
            assert abs(parts["old_approx_kl"]) < 1e-6 and parts["approx_kl"] < 1e-7 and parts["clipfrac"] == 0
            values = agent.critic(batch["critic_obs"], batch["critic_state"])[0][..., 0]
            torch.testing.assert_close(values[batch["real"]], batch["values"][batch["real"]])
            assert ppo.ppo_loss(agent, batch | {"state": batch["state"] * 0}, args)[1]["approx_kl"] > 1e-5
        assert env.faults == 1

    obs, states = (torch.from_numpy(np.concatenate(column)) for column in zip(*history, strict=True))
    for env in range(3):  # each one alone, in order
        for t in range(24):
            if obs[t, env, 0] == 0:  # the toy's step number
                state = agent.initial_state(1)
            if t == 0 or obs[t, env, 0] != obs[t - 1, env, 0]:  # the row after a fault repeats its observation
                torch.testing.assert_close(states[t, env], state[0].detach())
            state = agent.actor.step(agent.obs_normalizer(obs[t, env, None]), state)[1]


def test_it_learns_to_remember_and_every_command_keeps_the_memory(ppomux, refusal):
    flags = {"num_envs": 8, "num_steps": 30, "memory": 8, "hidden": 16, "learning_rate": 0.01, "lockstep": True}
    package.train(algorithm="ppo_recurrent", env_id=RECALL, total_timesteps=2400, run_dir="run", gamma=0.5, **flags)
    assert package.train(resume="run", total_timesteps=4800).eval_return == 5  # without memory it would be 3
    assert json.loads(ppomux("eval run --episodes 30 --json"))["min_return"] == 5
    assert "export it as .onnx" in refusal("export run --out p.npz")

    ppomux("export run --out p.onnx")
    session, policy = onnxruntime.InferenceSession("p.onnx"), package.load("run")
    obs, state = np.array([[-1, 1], [1, 1], [1, 1]], np.float32), np.zeros((3, 16), np.float32)
    for _ in range(4):
        action, state = session.run(None, {"obs": obs, "action_mask": np.ones((3, 2), bool), "state": state})
        assert action[:, 0].tolist() == policy(obs).tolist() == [0, 1, 1]
        obs = obs * 0
    policy.reset(np.array([False, False, True]))
    assert policy(np.array([[0, 0], [0, 0], [-1, 1]])).tolist() == [0, 1, 0]


@pytest.mark.parametrize("env_id", ["T1Stand-v0", "tests.toys:Picky-v0"])
def test_continuous_and_mixed_actions_train(env_id):
    flags = {"num_envs": 2, "num_steps": 16, "total_timesteps": 64, "num_minibatches": 2, "eval_episodes": 1}
    assert np.isfinite(package.train(algorithm="ppo_recurrent", env_id=env_id, **flags).eval_return)


@pytest.mark.parametrize("algorithm", ["ppo_recurrent", "ppo_continuous"])
def test_a_single_network_sees_the_objective(algorithm):
    flags = {"num_envs": 8, "num_steps": 30, "hidden": 16, "learning_rate": 0.01, "lockstep": True, "gamma": 0}
    result = package.train(algorithm=algorithm, env_id="tests.oddities:Errand-v0", total_timesteps=2400, **flags)
    assert result.eval_return > 4.5  # without seeing it, 0
    assert [package.load(result.folder)([0.5, 0.5], {"objective": n})[0] > 0 for n in (0, 1)] == [False, True]
