"""Tiny envs for the tests. Servers load them as `tests.toys:Name-v0`."""

import os
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import ppomux


class Counter(gym.Env):
    """Observes its step number and its last action, and pays 1 a step.

    `by_seed` gives the env that is reset with a certain seed other settings. `trouble` is what it does at step `at`.
    A reset takes `pause` seconds, and waits until the file `gate` exists.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, length=3, pay=1.0, trouble=None, at=0, once=None, child=False, by_seed=None, **others):
        self.length, self.pay, self.trouble, self.at, self.once = length, pay, trouble, at, once
        self.by_seed, self.closed, self.shade, self.gate = by_seed or {}, None, 0, None
        self.child = subprocess.Popen(["sleep", "600"]).pid if child else 0
        self.hoard, self.pause = [], 0
        vars(self).update(others)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        time.sleep(self.pause)
        while self.gate and not Path(self.gate).exists():
            time.sleep(0.01)
        vars(self).update(self.by_seed.get(str(seed), {}))
        self.t = 0
        return np.zeros(2, np.float32), {"child": self.child}

    def render(self):
        return np.full((8, 8, 3), self.shade)

    def step(self, action):
        self.t += 1
        value = self.misbehave() if self.t == self.at and self.first_time() else action[0]
        return np.array([self.t, value], np.float32), self.pay, self.t == self.length, False, {}

    def first_time(self):
        try:
            return not self.once or Path(self.once).touch(exist_ok=False) is None
        except FileExistsError:
            return False

    def misbehave(self):
        if self.trouble == "raise":
            raise KeyError("the toy's own bug")
        if self.trouble == "crash":
            print("the toy's last words")
            os._exit(7)
        if self.trouble == "hang":
            Path("hanging").touch()
            time.sleep(600)
        if self.trouble == "leak":
            self.hoard.append(b"x" * (300 << 20))
            return 0
        return np.nan

    def close(self):
        if self.closed:
            Path(self.closed).touch()


class Nested(gym.Env):
    """Has every kind of space, random episodes, and infos of several types."""

    observation_space = spaces.Dict(
        [
            ("z", spaces.Tuple([spaces.Discrete(4, start=-2), spaces.MultiBinary(3)])),
            ("a", spaces.Box(np.array([-1, -np.inf]), np.array([2.5, 3]), dtype=np.float64)),
            ("m", spaces.MultiDiscrete([[2, 3], [4, 5]])),
            ("p", spaces.Box(0, 255, (2, 2), np.uint8)),
        ]
    )
    action_space = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Dict(u=spaces.Box(-1, 1, (2, 2)))])

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {"given": (options or {}).get("given", 0), "word": "héllo"}

    def step(self, action):
        terminated, truncated = self.np_random.random(2) < 0.15
        reward = float(action[0] + action[1]["u"][0, 1])
        return self.observe(), reward, bool(terminated), bool(truncated), {"echo": action[1]["u"], "flag": True}


class Picky(gym.Env):
    """A one-step game that raises if an action is outside its space or its mask. It pays for naming the objective."""

    metadata = {"objectives": ["low", "high", "never"]}  # noqa: RUF012
    action_space = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(-1, 1, (1,))])

    def __init__(self, image=None):
        self.observation_space = spaces.Box(0, 255, image, np.uint8) if image else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        self.objective, self.mask = int(self.np_random.integers(2)), np.array([1, self.np_random.integers(2), 1])
        return self.observation_space.sample(), {"objective": self.objective, "action_mask": self.mask}

    def step(self, action):
        assert action in self.action_space and self.mask[action[0] + 1], action
        sign = 2 * self.objective - 1
        won = bool(action[0] == sign and action[1][0] * sign > 0)
        return (
            self.observation_space.sample(),
            float(won),
            True,
            False,
            {"objective": self.objective, "is_success": won},
        )


class Wordy(Counter):
    observation_space = spaces.Text(5)


class Sized(Counter):
    def __init__(self, size=1):
        super().__init__()
        self.action_space = spaces.Box(-1, 1, (size,))


class Valve(gym.Env):
    """Shows a random picture of the given shape, and pays for an action near 8 in a range from -2 to 30."""

    action_space = spaces.Box(-2, 30, (2,))

    def __init__(self, shape=(3,), note=None):
        self.observation_space = spaces.Box(0, 200, tuple(shape), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(np.zeros(2))[0], {}

    def step(self, action):
        picture = self.np_random.integers(0, 201, self.observation_space.shape, np.uint8)
        return picture, -float(np.abs(action - 8).sum()), self.np_random.random() < 0.2, False, {}


class Ends(Nested):
    """Its infos are numbers, which is what a native vector env's can be."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"first": 1}


def native(num_envs, mode):
    return gym.vector.SyncVectorEnv([Ends] * num_envs, autoreset_mode=mode)


def poles(num_envs, mode):
    return gym.make_vec("CartPole-v1", num_envs, "sync", {"autoreset_mode": mode})


gym.register("Modes-v0", vector_entry_point="tests.toys:native")
gym.register("Poles-v0", vector_entry_point="tests.toys:poles")


ppomux.set_defaults("Counter-v0", animate=False)


def damper(obs):
    """A teacher for Pendulum."""
    return -obs[:, 2:] / 8


for toy in (Counter, Nested, Picky, Wordy, Sized, Valve, Ends):
    gym.register(f"{toy.__name__}-v0", toy, disable_env_checker=True)
