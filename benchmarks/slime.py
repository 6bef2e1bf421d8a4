"""Slime Volleyball as a PettingZoo game of five lives, and its built-in player. It needs the package slimevb.

`Slime-v0` is the package's env. Its physics differ from the original game's, for which the built-in player was
trained, so that player is weak there. `SlimeClassic-v0` is the original game.

A player observes itself and the ball, which is what the built-in player uses. A policy that also watches its opponent
learns to read its own style, and is then misled by any other.
"""

from typing import Any, ClassVar

import numpy as np
import pettingzoo
from gymnasium import spaces
from slime_volleyball.baseline_policy import BaselinePolicy
from slime_volleyball.core import constants
from slime_volleyball.core.game import SlimeVolleyGame
from slime_volleyball.slimevolley_env import SlimeVolleyEnv

LIVES, LONGEST = 5, 3000
SEEN = 8  # of the game's twelve values


class Slime(pettingzoo.ParallelEnv):
    """A point is worth 1 to its winner and −1 to the other. Each player sees the court from its own side."""

    metadata: ClassVar = {"name": "slime", "render_fps": 30}

    def __init__(self) -> None:
        self.possible_agents = ["agent_left", "agent_right"]
        self._game = SlimeVolleyEnv()
        self._game.max_lives = LIVES
        self._spaces = spaces.Box(-np.inf, np.inf, (SEEN,)), spaces.Discrete(len(SlimeVolleyEnv.action_table))

    def observation_space(self, agent: str) -> spaces.Space:
        return self._spaces[0]

    def action_space(self, agent: str) -> spaces.Space:
        return self._spaces[1]

    def reset(self, seed: int | None = None, options: dict | None = None) -> Any:
        self.agents = list(self.possible_agents)
        observations, _ = self._game.reset(seed=seed)
        return _seen(observations), {agent: {} for agent in self.agents}

    def step(self, actions: dict) -> Any:
        observations, rewards, terminations, truncations, _ = self._game.step(actions)
        infos: dict = {agent: {} for agent in self.agents}
        if terminations.pop("__all__") | truncations.pop("__all__"):
            self.agents = []
        return _seen(observations), rewards, terminations, truncations, infos


def _seen(observations: dict) -> dict[str, np.ndarray]:
    return {agent: its["obs"][:SEEN] for agent, its in observations.items()}


class Classic(Slime):
    """The package's older engine, in which a slime's motion passes on to the ball, with the original's constants."""

    def __init__(self) -> None:
        super().__init__()
        constants.PLAYER_SPEED_X, constants.PLAYER_SPEED_Y, constants.GRAVITY = 17.5, 13.5, -29.4
        constants.MAXLIVES, self._rng = LIVES, np.random.default_rng()

    def reset(self, seed: int | None = None, options: dict | None = None) -> Any:
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self._court, self._steps, self.agents = SlimeVolleyGame(self._rng), 0, list(self.possible_agents)
        self._slimes = {agent: getattr(self._court, agent) for agent in self.agents}
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions: dict) -> Any:
        agents = self.agents
        for agent, slime in self._slimes.items():
            slime.set_action(SlimeVolleyEnv.action_table[actions[agent]])
        point, self._steps = self._court.step(), self._steps + 1
        ends = not all(slime.life for slime in self._slimes.values()), self._steps >= LONGEST
        self.agents = [] if any(ends) else agents
        rewards = dict(zip(agents, (-point, point), strict=True))
        return self._observe(), rewards, *(dict.fromkeys(agents, end) for end in ends), {agent: {} for agent in agents}

    def _observe(self) -> dict[str, np.ndarray]:
        return {agent: slime.get_observation()[:SEEN] for agent, slime in self._slimes.items()}


class BuiltIn:
    """It remembers, so it is a class. Forward and backward together cancel out."""

    def __init__(self) -> None:
        self._policy = BaselinePolicy()

    def __call__(self, observation: np.ndarray) -> int:
        forward, backward, jump = self._policy.predict(np.append(observation, np.zeros(4)))
        return SlimeVolleyEnv.action_table.index([int(forward > backward), int(backward > forward), jump])


pettingzoo.register("parallel", "Slime-v0", Slime)
pettingzoo.register("parallel", "SlimeClassic-v0", Classic)
