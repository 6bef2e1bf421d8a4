"""A robot task as one ordinary Gymnasium env, which is what `gym.make` gives."""

import sys
from typing import Any

import gymnasium as gym
import numpy as np

from ppomux.envs.batches import row_of_info
from ppomux.envs.factory import make_robots
from ppomux.envs.robocup.t1 import CYCLE
from ppomux.net.errors import PpomuxError


class RobotEnv(gym.Env):
    """It has a server of its own. The time limit is left to the `TimeLimit` that `gym.make` puts around it."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1 / CYCLE}  # noqa: RUF012

    def __init__(self, **kwargs: Any) -> None:
        self._envs = make_robots(1, **kwargs)
        if self._envs.num_envs > 1:
            self._envs.close()
            raise PpomuxError(f"{kwargs['task']} has several learners in a world: use gym.make_vec or ppomux.make")
        self.observation_space, self.action_space = self._envs.single_observation_space, self._envs.single_action_space
        self.render_mode = self._envs.render_mode

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        observations, info = self._envs.reset(seed=seed, options={"max_episode_steps": sys.maxsize} | (options or {}))
        return observations[0], row_of_info(info, 0)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        observations, rewards, terminated, truncated, info = self._envs.step(np.asarray(action)[None])
        return observations[0], float(rewards[0]), bool(terminated[0]), bool(truncated[0]), row_of_info(info, 0)

    def render(self) -> Any:
        pictures = self._envs.render()
        return pictures and pictures[0]

    def close(self) -> None:
        self._envs.close()
