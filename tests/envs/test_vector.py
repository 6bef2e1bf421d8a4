"""Gymnasium's contract, and the send/recv face."""

import contextlib
import gc
import os
import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError, ResetNeeded
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.wrappers import vector as wrappers

from ppomux import envs
from tests.helpers import COUNTER, ENVIRONMENT, ROOT, alive


@pytest.mark.parametrize("env_id", ["tests.toys:Nested-v0", "Hopper-v5", "CartPole-v1", "Arena-v0"])
def test_same_trajectories_as_sync_vector_env(env_id):
    reference = gym.make_vec(env_id, 3, vectorization_mode="sync")
    with envs.make(env_id, 3, envs_per_server=2) as ours:
        assert (ours.observation_space, ours.action_space) == (reference.observation_space, reference.action_space)
        assert data_equivalence(ours.reset(seed=5), reference.reset(seed=5), exact=True)
        ours.action_space.seed(0)
        endings = 0
        for step in range(120):
            actions = ours.action_space.sample()
            got, expected = ours.step(actions), reference.step(actions)
            assert data_equivalence(got[:4], expected[:4], exact=True)
            assert got[4].keys() == expected[4].keys()
            assert all(np.allclose(got[4][k], v) for k, v in expected[4].items() if v.dtype != object)
            endings += (got[2] | got[3]).sum()
            if step % 50 == 49:
                options = {"reset_mask": np.array([True, False, step > 50]), "given": step}
                assert data_equivalence(ours.reset(options=options), reference.reset(options=dict(options)))
                assert "reset_mask" in options
    assert endings


def test_make_vec_under_gymnasiums_wrappers():
    base = gym.make_vec("ppomux:T1Stand-v0", num_envs=20, max_episode_steps=5)
    env = wrappers.NormalizeReward(wrappers.NormalizeObservation(wrappers.ClipAction(base)))
    env = wrappers.RecordEpisodeStatistics(env)
    env.reset(seed=0)
    steps = [env.step(np.zeros((20, 23), np.float32)) for _ in range(6)]
    pids = base.server_pids
    env.close()
    assert steps[4][3].all() and steps[4][4]["episode"]["l"].tolist() == [5] * 20
    assert not steps[5][1].any() and not steps[5][3].any()
    assert pids and not any(map(alive, pids))


def test_returned_arrays_are_never_reused(fast_server):
    with envs.make("T1Stand-v0", 2, connect=fast_server) as env:
        env.reset(seed=0)
        first = env.step(np.ones((2, 23)))
        copies = [array.copy() for array in (*first[:4], *first[4].values())]
        env.step(-np.ones((2, 23)))
    assert data_equivalence([*first[:4], *first[4].values()], copies, exact=True)
    assert first[0] in env.observation_space


def test_calls_out_of_order(fast_server):
    env, actions = envs.make("T1Stand-v0", 2, connect=fast_server), np.zeros((2, 23))
    with pytest.raises(ResetNeeded):
        env.step(actions)
    with pytest.raises(NoAsyncCallError):
        env.recv()
    env.async_reset()
    for call in (env.reset, lambda: env.step(actions), lambda: env.send(actions[:1], [1])):
        with pytest.raises(AlreadyPendingCallError):
            call()
    assert env.recv(2)[4]["env_id"].tolist() == [0, 1]
    for bad_actions, ids in ((actions[:, :5], None), (actions * np.nan, None), (actions, [0, 0]), (actions, [0, 2])):
        with pytest.raises(ValueError):
            env.send(bad_actions, ids)
    env.send(actions[:1], [1])
    assert env.recv(2)[4]["env_id"].tolist() == [1]
    env.close()
    with pytest.raises(ClosedEnvironmentError):
        env.reset()


def test_descriptors_above_1024(fast_server):
    with contextlib.ExitStack() as stack:
        stack.enter_context(envs.make("T1Stand-v0", 1, connect=fast_server))  # raises the limit on open files
        files = [stack.enter_context(open(os.devnull)) for _ in range(1100)]
        env = stack.enter_context(envs.make("T1Stand-v0", 4))
        env.reset()
        assert files[-1].fileno() > 1024 and (env.step(np.zeros((4, 23)))[1] > 1.9).all()


def test_a_forgotten_env_stops_its_servers_and_closes_their_envs():
    env = envs.make(COUNTER, 1, env_kwargs={"closed": "closed"})
    (pid,) = env.server_pids
    del env
    gc.collect()
    assert not alive(pid) and Path("closed").exists()


def test_cheap_envs_share_a_process_unless_told_not_to():
    with envs.make(COUNTER, 3, envs_per_server=3) as shared, envs.make(COUNTER, 3, envs_per_server=1) as apart:
        assert (len(shared.server_pids), len(apart.server_pids)) == (1, 3)


def test_action_repeat_sums_rewards_and_stops_at_an_ending():
    with envs.make(COUNTER, env_kwargs={"length": 5}, action_repeat=3) as env:
        env.reset()
        steps = [env.step(np.zeros((1, 1))) for _ in range(2)]
    assert [(obs[0, 0], reward[0], ended[0]) for obs, reward, ended, *_ in steps] == [(3, 3, False), (5, 2, True)]


def test_imports_run_one_way():
    for folder, above in (("net", "envs|algos|commands"), ("envs", "algos|commands"), ("algos", "commands")):
        for file in (ROOT / folder).rglob("*.py"):
            assert not re.search(rf"(from|import) ppomux(\.({above})| import|$)", file.read_text(), re.M), file
    code = "import sys, ppomux; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], env=ENVIRONMENT, text=True).split()
    assert not {"torch", "mujoco", "ppomux.algos", "envs"} & set(modules)
