"""An env that only sleeps, for times with a heavy tail: log-normal, with a median of 2 ms and a mean of 6 ms."""

import time

import gymnasium as gym
import numpy as np


class Sleepy(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (4,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return np.zeros(4, np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        time.sleep(0.002 * self.np_random.lognormal(sigma=1.5))
        return action, float(action[0]), False, False, {}


gym.register("Sleepy-v0", "benchmarks.sleepy:Sleepy", max_episode_steps=200)
