"""A program written against release 0.1. It uses every name that its docs/api.md made public, and is never updated."""

from pathlib import Path

import gymnasium as gym
import numpy as np

import envs
from algos import ppo_hybrid
from algos.ppo_continuous import Args, main
from envs import (
    Percept,
    PpomuxError,
    ServerError,
    SimulatorError,
    SocketVectorEnv,
    Task,
    Walk,
    make,
    register_task,
    set_defaults,
)


class Crouch(Task):
    """The example of that release's docs/tasks.md."""

    defaults = {"total_timesteps": 500_000, "num_envs": 20, "init_log_std": -1.5}  # noqa: RUF012
    weights = {"alive": 1.0, "height_error": -5.0}  # noqa: RUF012
    observation_layout = {"gravity": 3, "gyro": 3, "angles": 23, "speeds": 23}  # noqa: RUF012
    action_size, action_limit, action_scale = 12, 4.0, 0.25
    kp, kd, nominal_pose = Walk.kp, Walk.kd, Walk.nominal_pose

    def __init__(self, num_envs, height=0.55):
        super().__init__(num_envs)
        self.height = height

    def reset_targets(self, rng):
        return np.linspace(0.1, 1, 15)[:, None] * self.nominal_pose

    def begin(self, env, percept, options):
        assert isinstance(percept, Percept) and percept.ankles().shape == (1, 2, 3)
        parts = (percept.acceleration, percept.position, percept.quaternion, percept.heading[None])
        assert [part.shape[1] for part in parts] == [3, 3, 4, 1]

    def targets(self, ids, actions):
        return self.nominal_pose + np.pad(self.action_scale * actions, ((0, 0), (11, 0)))

    def advance(self, ids, percept):
        terms = {"alive": np.ones(len(ids)), "height_error": np.abs(percept.height - self.height)}
        return terms, percept.height < 0.35

    def observe(self, ids, percept):
        return np.hstack([percept.gravity, percept.gyro, percept.angles, percept.speeds])


class Circle(Walk):
    """A walk with commands, an action scale, a reward term and an observation of its own."""

    weights = Walk.weights | {"bonus": 2.0}
    observation_layout = Walk.observation_layout | {"wanted": 3}
    action_scale = 0.5

    def __init__(self, num_envs):
        super().__init__(num_envs)

    def steer(self, ids, percept):
        self.wanted[ids] = 0.3, 0, 0.5

    def targets(self, ids, actions):
        moved = super().targets(ids, actions + 1)
        targets = super().targets(ids, actions)
        assert np.allclose(np.abs(moved - targets)[:, 11:], 0.5)
        return targets

    def advance(self, ids, percept):
        terms, fallen = super().advance(ids, percept)
        return terms | {"bonus": np.ones(len(ids))}, fallen

    def observe(self, ids, percept):
        return np.hstack([super().observe(ids, percept), self.wanted[ids]])

    def reward(self, total, terminated):
        return super().reward(total, terminated) + 100

    def metrics(self, env, terminated):
        return super().metrics(env, terminated) | {"steps": self.steps[env], "draw": self.rngs[env].random()}

    def describe(self):
        return super().describe() | {"radius": 0.6}


register_task("T1Crouch-v0", Crouch)
register_task("T1Circle-v0", Circle)
set_defaults("CartPole-v1", gamma=0.98)

if __name__ == "__main__":
    env = gym.make_vec("envs:T1Stand-v0", num_envs=2, server="fast", max_episode_steps=5)
    env.reset(seed=0)
    assert isinstance(env, SocketVectorEnv) and env.step(env.action_space.sample())[0].shape == (2, 78)
    assert env.faults == 0 and env.server_pids
    env.close()

    options = {"envs_per_server": 2, "action_repeat": 2, "step_timeout": 30, "server_memory_limit": 1 << 31}
    with envs.make("CartPole-v1", 2, env_kwargs={}, connect=None, render_mode=None, log_dir="logs", **options) as env:
        env.async_reset(seed=0)
        obs, *_, info = env.recv(at_least=2, patience=None)
        env.send((obs[:, 2] > 0).astype(int), info["env_id"])
        assert env.recv(2)[1].tolist() == [2, 2]
        env.reset(options={"reset_mask": np.array([True, False])})

    with make("T1Circle-v0", env_kwargs={"max_episode_steps": 2}) as env:
        env.reset(seed=0, options={"command": (1, 0, 0)})
        obs, rewards, _, truncated, info = [env.step(np.zeros((1, 12))) for _ in range(2)][-1]
        assert np.allclose(obs[0, [12, 54, 55, 56]], [0.08, 0.3, 0, 0.5]) and rewards[0] > 100 and truncated[0]
        assert info["reward_bonus"][0] == 2 and info["metric_steps"][0] == 2

    assert issubclass(ServerError, PpomuxError) and issubclass(SimulatorError, PpomuxError)

    small = {"num_envs": 2, "num_steps": 16, "num_minibatches": 2, "total_timesteps": 32, "eval_interval": 0}
    main(Args(env_id="T1Crouch-v0", env_kwargs=("height=0.5",), hidden=(8,), run_dir="crouch", **small))
    ppo_hybrid.main(ppo_hybrid.Args(env_id="CartPole-v1", ent_coef=(0.02,), run_dir="pole", **small))
    assert Path("crouch/last.pt").exists() and Path("pole/last.pt").exists()
    print("The program has run.")
