"""Slime Volleyball as a PettingZoo game of five lives, and its built-in player. It needs the package slimevb."""

from typing import Any, ClassVar

import numpy as np
import pettingzoo
from gymnasium import spaces
from slime_volleyball.baseline_policy import BaselinePolicy
from slime_volleyball.slimevolley_env import SlimeVolleyEnv


class Slime(pettingzoo.ParallelEnv):
    """A point is worth 1 to its winner and −1 to the other. Each player sees the court from its own side."""

    metadata: ClassVar = {"name": "slime", "render_fps": 30}

    def __init__(self) -> None:
        self.possible_agents = ["agent_left", "agent_right"]
        self._game = SlimeVolleyEnv()
        self._game.max_lives = 5
        self._spaces = spaces.Box(-np.inf, np.inf, (12,)), spaces.Discrete(len(SlimeVolleyEnv.action_table))

    def observation_space(self, agent: str) -> spaces.Space:
        return self._spaces[0]

    def action_space(self, agent: str) -> spaces.Space:
        return self._spaces[1]

    def reset(self, seed: int | None = None, options: dict | None = None) -> Any:
        self.agents = list(self.possible_agents)
        observations, _ = self._game.reset(seed=seed)
        return {agent: seen["obs"] for agent, seen in observations.items()}, {agent: {} for agent in self.agents}

    def step(self, actions: dict) -> Any:
        observations, rewards, terminations, truncations, _ = self._game.step(actions)
        infos: dict = {agent: {} for agent in self.agents}
        if terminations.pop("__all__") | truncations.pop("__all__"):
            self.agents = []
        return {agent: seen["obs"] for agent, seen in observations.items()}, rewards, terminations, truncations, infos


class BuiltIn:
    """It remembers, so it is a class. Forward and backward together cancel out."""

    def __init__(self) -> None:
        self._policy = BaselinePolicy()

    def __call__(self, observation: np.ndarray) -> int:
        forward, backward, jump = self._policy.predict(observation)
        return SlimeVolleyEnv.action_table.index([int(forward > backward), int(backward > forward), jump])


pettingzoo.register("parallel", "Slime-v0", Slime)
