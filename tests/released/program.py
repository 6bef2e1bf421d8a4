"""A program written against release 0.2. It uses every name that its docs/api.md made public, and is never updated."""

import logging
import struct
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np

import ppomux
from ppomux import (
    Change,
    Controller,
    Draft,
    Mirror,
    Percept,
    Policy,
    PpomuxError,
    Result,
    ServerError,
    SideChannel,
    SimulatorError,
    Skill,
    SocketVectorEnv,
    Task,
    Trial,
    Trials,
    Walk,
    make,
    register_task,
    set_defaults,
)
from ppomux.algos import imitate, ppo_continuous, ppo_hybrid, ppo_recurrent
from ppomux.sb3 import SB3VecEnv


class Crouch(Task):
    """The example of docs/tasks.md."""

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


class Memory(NamedTuple):
    lean: np.ndarray


class BowController(Controller):
    state_widths = Memory(lean=1)
    observation = {"gravity": Mirror([1, -1, 1]), "gyro": Mirror([-1, 1, -1]), "lean": Mirror([1])}  # noqa: RUF012
    action_size, action_limit, action_scale = 6, 4.0, 0.25
    kp, kd, nominal_pose = Walk.kp, Walk.kd, Walk.nominal_pose

    def sense(self, state, percept, command):
        return Memory(lean=0.95 * state.lean + 0.05 * command[:, :1])

    def observe(self, state, percept):
        return self.join(gravity=percept.gravity, gyro=percept.gyro, lean=state.lean)

    def act(self, state, action):
        offsets = np.concatenate([np.zeros((len(action), 11)), action, action], axis=1)
        return state, self.nominal_pose + self.action_scale * offsets


class Bow(Skill):
    """A skill with a draft, trials, a ball and a push."""

    controller_class, has_ball, max_episode_steps = BowController, True, 6
    weights = {"alive": 1.0, "ball": 1.0}  # noqa: RUF012
    draft_physics = Draft(rigid=tuple(range(11)), colliders=("left_foot", "right_foot"), substeps=2)
    eval_trials = Trials("bow", [Trial("bow", "any", lambda episodes: ("seen", True), {"command": (0.3, 0, 0)}, 2)])

    def reset_targets(self, rng):
        return np.linspace(0.1, 1, 15)[:, None] * self.nominal_pose

    def start_scene(self, env, beam, options):
        return Change.upright(0, 0, 0) | Change(ball_position=(2, 0, 0.11), payload=1.0)

    def change_scene(self, ids, percept):
        return {env: Change(push=(0, 0.1, 0)) for env in ids[self.steps[ids] == 2]}

    def critic_inputs(self, ids, percept):
        return np.hstack([percept.ball, percept.seen_ball(), percept.sees_ball[:, None]])

    def advance(self, ids, percept):
        self.sense(ids, percept)
        return {"alive": np.ones(len(ids)), "ball": percept.true_ball[:, 0]}, percept.height < 0.45

    def should_truncate(self, ids, percept):
        return self.training_progress > 2


class Scores(SideChannel):
    channel_id = "621f0a70-4f87-11ea-a6bf-784f4387d1f7"

    def receive(self, payload):
        self.record("goals", struct.unpack("<i", payload)[0], "sum")
        self.send(payload)


def teacher(obs):
    return -obs[:, 2:] / 8


register_task("T1Crouch-v0", Crouch)
register_task("T1Circle-v0", Circle)
register_task("T1Bow-v0", Bow)
set_defaults("CartPole-v1", gamma=0.98)
set_defaults("CartPole-v1", num_steps=16)


def vector_envs():
    env = gym.make_vec("ppomux:T1Stand-v0", num_envs=2, server="fast", max_episode_steps=5)
    env.reset(seed=0)
    assert isinstance(env, SocketVectorEnv) and env.step(env.action_space.sample())[0].shape == (2, 78)
    assert env.faults == 0 and env.server_pids
    env.close()

    options = {"envs_per_server": 2, "action_repeat": 2, "step_timeout": 30, "server_memory_limit": 1 << 31}
    options |= {"wrappers": ["ClipReward(0, 0.5)"], "env_index": "max_episode_steps=50", "connect": None}
    with make("CartPole-v1", 2, env_kwargs={}, render_mode=None, log_dir="logs", **options) as env:
        env.set_attr("gravity", 5.0)
        assert env.get_attr("gravity") == env.call("get_wrapper_attr", "gravity") == (5.0, 5.0)
        env.async_reset(seed=0)
        obs, *_, info = env.recv(at_least=2, patience=None)
        env.send((obs[:, 2] > 0).astype(int), info["env_id"])
        assert env.recv(2)[1].tolist() == [1, 1]
        env.reset(options={"reset_mask": np.array([True, False])})
        assert SB3VecEnv(env).reset().shape == (2, 4)

    with make("T1Circle-v0", env_kwargs={"max_episode_steps": 2}, reward_weights={"bonus": 3}) as env:
        env.reset(seed=0, options={"command": (1, 0, 0)})
        obs, rewards, _, truncated, info = [env.step(np.zeros((1, 12))) for _ in range(2)][-1]
        assert np.allclose(obs[0, [12, 54, 55, 56]], [0.08, 0.3, 0, 0.5]) and rewards[0] > 100 and truncated[0]
        assert info["reward_bonus"][0] == 3 and info["metric_steps"][0] == 2

    with make("T1Bow-v0", physics="draft") as env:
        env.reset(seed=0)
        assert abs(env.step(np.zeros((1, 6)))[1][0] - 3) < 0.01


def trainings():
    small = {"num_envs": 2, "total_timesteps": 32, "hidden": (8,), "envs_per_server": 2}
    result = ppomux.train(algorithm="ppo_recurrent", env_id="CartPole-v1", eval_episodes=2, **small)
    assert isinstance(result, Result) and result.step == 32 and result.metrics == {}
    assert result.eval_return == result.best_return > 5 and (result.train_return is None or result.train_return > 5)
    policy = ppomux.load(result.folder, algorithm="ppo_recurrent")
    obs, info = gym.make("CartPole-v1").reset(seed=0)
    assert isinstance(policy, Policy) and policy(obs, info) in (0, 1) and policy(np.stack([obs, obs])).shape == (2,)
    policy.reset([0])
    policy.reset()

    small |= {"num_steps": 16, "eval_interval": 0}
    for name, algorithm, flags in [
        ("crouch", ppo_continuous, {"env_id": "T1Crouch-v0", "env_kwargs": ("height=0.5",)}),
        ("pole", ppo_hybrid, {"env_id": "CartPole-v1", "ent_coef": (0.02,)}),
        ("bow", ppo_recurrent, {"env_id": "T1Bow-v0"}),
        ("pupil", imitate, {"env_id": "Pendulum-v1", "teacher": "__main__:teacher", "gradient_steps": 1}),
    ]:
        algorithm.main(algorithm.Args(run_dir=name, **flags, **small))
        assert Path(name, "last.pt").exists()


if __name__ == "__main__":
    logging.getLogger("ppomux").setLevel(logging.ERROR)
    assert issubclass(ServerError, PpomuxError) and issubclass(SimulatorError, PpomuxError)
    Scores().receive(bytes(4))
    vector_envs()
    trainings()
    print("The program has run.")
