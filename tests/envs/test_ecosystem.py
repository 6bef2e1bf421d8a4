"""The vector env among Gymnasium's and Stable-Baselines3's tools, and with envs that have their own ways."""

import os
import signal
import subprocess
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from stable_baselines3.common.vec_env import DummyVecEnv

import ppomux
from ppomux.envs.remote import wire
from ppomux.envs.remote.driver import RemoteDriver
from ppomux.sb3 import SB3VecEnv
from tests.helpers import PPOMUX, Client, docs_code, running, served

PARROT = "tests.oddities:Parrot-v0"


def test_calls_and_attributes():
    kwargs = {"pair": (1, 2), "grid": np.eye(2, dtype=np.float32), "table": {3: [None, np.inf]}}
    with ppomux.make(PARROT, 2, env_kwargs=kwargs) as env:
        assert data_equivalence(env.get_attr("arguments"), (kwargs, kwargs), exact=True)
        assert env.get_attr("action_space") == (env.single_action_space,) * 2
        assert env.call("combine", (1,), second=(2,)) == ((1, 2), (1, 2))
        with pytest.raises(AttributeError, match="no attribute 'nothing'"):
            env.get_attr("nothing")
        with pytest.raises(ppomux.SimulatorError, match="own bug"):
            env.call("fail")
        with pytest.raises(ppomux.SimulatorError, match="holds a Generator"):
            env.get_attr("np_random")
        env.set_attr("reward", [2.0, 3.0])
        env.reset()
        os.kill(env.server_pids[0], signal.SIGKILL)
        rewards = [env.step(np.zeros((2, 1)))[1].tolist() for _ in range(3)]
        assert env.faults and rewards[-1] == [2, 3]  # the new server's env has the setting too


def test_a_server_started_by_hand_takes_calls_only_if_told_to():
    with served("--env-id", PARROT) as closed, served("--env-id", PARROT, "--allow-calls") as opened:
        with ppomux.make(PARROT, connect=opened) as env:
            assert env.get_attr("reward") == (1,)
        with ppomux.make(PARROT, connect=closed) as env, pytest.raises(ppomux.PpomuxError, match="--allow-calls"):
            env.get_attr("reward")
        client = Client(closed)
        client.ask(wire.GREETINGS[1])
        assert [client.ask(wire.GREETINGS[2]), client.read()[:1]] == [b"+", b"H"]
        assert client.ask(wire.QUESTION_HEAD.pack(wire.CALL, 0) + b"null").startswith(wire.REFUSAL)
        client.close()


def test_gym_make_gives_one_robot(fast_server):
    with gym.make("ppomux:T1Stand-v0", connect=fast_server, max_episode_steps=3) as env:
        check_env(env.unwrapped, skip_render_check=True, skip_close_check=True)
        with ppomux.make("T1Stand-v0", connect=fast_server) as reference:
            assert (env.reset(seed=4)[0] == reference.reset(seed=4)[0][0]).all()
        steps = [env.step(np.zeros(23, np.float32)) for _ in range(3)]
    assert [step[3] for step in steps] == [False, False, True] and steps[0][4]["reward_alive"] == 2


def test_stable_baselines3_sees_what_its_own_vector_env_would_give():
    ours = SB3VecEnv(ppomux.make("CartPole-v1", 2, env_kwargs={"max_episode_steps": 14}))
    theirs = DummyVecEnv([lambda: gym.make("CartPole-v1", max_episode_steps=14)] * 2)
    assert ours.seed(3) == theirs.seed(3) and (ours.reset() == theirs.reset()).all()
    kinds = set()
    for step in range(40):
        got, expected = (envs.step(np.array([1, step % 2])) for envs in (ours, theirs))
        assert data_equivalence(got, expected, exact=True)
        kinds |= {info["TimeLimit.truncated"] for info in got[3] if "terminal_observation" in info}
    assert kinds == {True, False} and ours.get_attr("gravity", 1) == [9.8] and not ours.has_attr("nothing")
    assert ours.has_attr("step") and ours.get_attr("get_wrapper_attr", 0)[0]("gravity") == 9.8  # a method is not called
    ours.step_async(np.array([0, 0]))
    assert ours.seed(3) == theirs.seed(3) and (ours.reset() == theirs.reset()).all()  # although a step was under way
    ours.close()


def test_the_docs_stable_baselines3_script_trains_on_the_fast_server():
    scope = {}
    exec(docs_code("api.md", "SB3VecEnv").replace("1_000_000", "1").replace("n_steps=256", "n_steps=16"), scope)
    assert scope["model"].num_timesteps == 320


def test_gymnasiums_human_rendering_takes_our_metadata():
    with ppomux.make("Arena-v0", render_mode="rgb_array") as env:
        assert gym.wrappers.vector.HumanRendering(env).render_mode == "human"


def test_every_close_runs_to_its_end_but_a_hanging_one_is_ended(monkeypatch, caplog):
    for per_server in (1, 2):
        ppomux.make("tests.oddities:Lingerer-v0", 2, env_kwargs={"seconds": 0.3}, envs_per_server=per_server).close()
    monkeypatch.setattr(RemoteDriver, "stop_grace", 0.5)
    ppomux.make("tests.oddities:Lingerer-v0", env_kwargs={"seconds": 600}).close()
    assert Path("farewells").read_text() == "bye\n" * 4 and "had not closed" in caplog.text


@pytest.mark.parametrize("env_id", [PARROT, "T1Stand-v0"])
def test_a_server_outlives_its_terminal(env_id):
    with running([*PPOMUX, "serve", "--env-id", env_id, "--port", 0], stderr=subprocess.STDOUT) as process:
        address = process.stdout.readline().split()[-1]
        process.stdout.close()
        stranger = Client(address)
        stranger.ask(b"good morning")
        stranger.close()
        with ppomux.make(env_id, connect=address) as env:
            assert env.reset()[0] in env.observation_space
