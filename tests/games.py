"""Small PettingZoo games for the tests."""

import os
from typing import ClassVar

import numpy as np
import pettingzoo
from gymnasium import spaces

NAMES = ["red_0", "red_1", "blue_0", "blue_1"]
NUMBER, AGENT, EARNED, ECHO, LEGAL, ENTERED = range(6)  # what an agent of a drawn game observes


class Drawn:
    """Each game draws who is there, whose turn it is, who leaves, comes or returns, and everybody's rewards.

    An agent observes the truth about itself: the game's number, its own place, the reward since it entered, its last
    action, its one legal action, and how many entrances the game has had. Blue may observe a value more.
    """

    metadata: ClassVar = {"name": "drawn"}

    def __init__(self, mixed=False):
        self.possible_agents, self.mixed, self.rng = NAMES, mixed, np.random.default_rng(0)

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (6 + (self.mixed and "blue" in agent),), np.float64)

    def action_space(self, agent):
        return spaces.Discrete(5 + 2 * (self.mixed and "blue" in agent))

    def state(self):
        return np.array([self.number, len(self.entered)])

    def begin(self, seed):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.number, self.left = self.rng.integers(1 << 24), self.rng.integers(1, 12)
        self.agents, self.entered, self.earned, self.echo, self.legal, self.total = [], [], {}, {}, {}, {}
        for agent in self.rng.permutation(NAMES)[: self.rng.integers(1, 5)].tolist():
            self.enter(agent)

    def enter(self, agent):
        self.agents.append(agent)
        self.entered.append(agent)
        self.earned[agent], self.echo[agent], self.legal[agent] = 0, -1, self.rng.integers(5)

    def play(self, actions):
        """Return the rewards, the terminations and the truncations."""
        for agent, action in actions.items():
            assert action == self.legal[agent], "an illegal action"
            self.echo[agent], self.legal[agent] = action, self.rng.integers(5)
        self.left -= 1
        absent = [agent for agent in NAMES if agent not in self.agents]
        if absent and self.left and self.rng.random() < 0.3:
            self.enter(str(self.rng.choice(absent)))
        rewards = {agent: int(self.rng.integers(-9, 10)) for agent in self.agents}
        for agent, reward in rewards.items():
            self.earned[agent] += reward
            self.total[agent] = self.total.get(agent, 0) + reward
        stays = {agent: agent not in self.echo or self.echo[agent] < 0 or self.rng.random() > 0.2 for agent in rewards}
        return rewards, {agent: not stay for agent, stay in stays.items()}, dict.fromkeys(rewards, not self.left)

    def observe(self, agent):
        truth = self.number, NAMES.index(agent), self.earned[agent], self.echo[agent], self.legal[agent]
        return np.resize(np.array([*truth, len(self.entered)], float), self.observation_space(agent).shape)

    def info(self, agent):
        """`totals` has the truth about every agent, with NaN for one that has not been there."""
        mask = np.arange(self.action_space(agent).n) == self.legal[agent]
        return {"action_mask": mask, "totals": [self.total.get(a, 0 if a in self.entered else np.nan) for a in NAMES]}


class AtOnce(Drawn, pettingzoo.ParallelEnv):
    def reset(self, seed=None, options=None):
        self.begin(seed)
        return {a: self.observe(a) for a in self.agents}, {a: self.info(a) for a in self.agents}

    def step(self, actions):
        assert actions.keys() == set(self.agents)
        rewards, terminations, truncations = self.play(actions)
        self.agents = [a for a in self.agents if not (terminations[a] or truncations[a])]
        observations, infos = ({a: part(a) for a in rewards} for part in (self.observe, self.info))
        return observations, rewards, terminations, truncations, infos


class InTurns(Drawn, pettingzoo.AECEnv):
    def reset(self, seed=None, options=None):
        self.begin(seed)
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.pass_the_turn()

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
        else:
            self.rewards, self.terminations, self.truncations = self.play({agent: action})
            self._cumulative_rewards = {a: self._cumulative_rewards.get(a, 0) * (a != agent) for a in self.agents}
            self._accumulate_rewards()
        if self.agents:
            self.pass_the_turn()

    def pass_the_turn(self):
        self.agent_selection, self.infos = str(self.rng.choice(self.agents)), {a: self.info(a) for a in self.agents}
        self._deads_step_first()
        self._skip_agent_selection = None


class Guess(pettingzoo.ParallelEnv):
    """Both players observe the same nothing. Left should say 0.5 and right −0.5, and each step the nearer one gains.

    While the file `crash` exists in the working directory, the next step removes it and ends the process.
    """

    metadata: ClassVar = {"name": "guess", "render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, render_mode=None):
        self.possible_agents, self.render_mode = ["left", "right"], render_mode

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def state(self):
        return np.array([self.steps, 1, 2])

    def render(self):
        return np.full((16, 16, 3), 60 * self.steps, np.uint8)

    def reset(self, seed=None, options=None):
        self.agents, self.steps = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, np.zeros(1, np.float32)), {agent: {} for agent in self.agents}

    def step(self, actions):
        if os.path.exists("crash"):
            os.remove("crash")
            os._exit(1)
        self.steps += 1
        lead = float(abs(actions["right"][0] + 0.5) - abs(actions["left"][0] - 0.5))
        both, self.agents = self.agents, self.agents * (self.steps < 3)
        columns = np.zeros(1, np.float32), not self.agents, False, {}
        observations, terminations, truncations, infos = (dict.fromkeys(both, value) for value in columns)
        return observations, {"left": lead, "right": -lead}, terminations, truncations, infos


def perfect_guess(observation, info):
    return [0.5 if info["agent"] == "left" else -0.5]


def no_guess(observation):
    return [0]


def wild_guess(observation):
    return "left"


class Counting:
    """An opponent for Guess that fails unless it has a memory of its own in each game."""

    def __init__(self):
        self.steps = 0

    def __call__(self, observation):
        self.steps += 1
        assert self.steps <= 3
        return [self.steps / 10]


pettingzoo.register("parallel", "tests/guess-v0", Guess)
