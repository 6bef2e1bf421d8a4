"""Ordinary envs with one unusual trait each. Servers load them as `tests.oddities:Name-v0`."""

import fcntl
import random
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete


class Base(gym.Env):
    """Episodes of five steps. `info` goes out with every step, and `obs` and `reward` replace the usual ones."""

    observation_space = Box(-np.inf, np.inf, (2,))
    action_space = Box(-1, 1, (1,))

    def __init__(self, info=None, obs=(0.5, 0.5), reward=1.0):
        self.extra, self.obs, self.reward = info or {}, obs, reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), self.info()

    def step(self, action):
        reward = self.pay(action)
        return self.observe(), reward, False, False, self.info()

    def observe(self):
        return np.array(self.obs)

    def pay(self, action):
        return self.reward

    def info(self):
        return dict(self.extra)


class Corner(Base):
    """The last pixel of a picture says which action pays."""

    action_space = Discrete(2)

    def __init__(self, shape, top=255, ground=0):
        super().__init__()
        self.observation_space, self.top, self.ground = Box(0, top, shape, np.uint8), top, ground

    def observe(self):
        self.lit = int(self.np_random.integers(2))
        picture = self.np_random.integers(self.ground // 2, self.ground + 1, self.observation_space.shape, np.uint8)
        picture[-1, -1] = self.lit * self.top
        return picture

    def pay(self, action):
        return float(action == self.lit)


class Thermostat(Base):
    """Pays for a setting near a third of its range, and raises on an illegal one."""

    def __init__(self, low, high, dtype="float32"):
        super().__init__()
        self.action_space, self.goal, self.span = Box(low, high, (1,), dtype), low + (high - low) / 3, high - low

    def pay(self, action):
        assert action in self.action_space, action
        return -abs(float(action[0]) - self.goal) / self.span


class Gambler(Base):
    """Draws from the global generators, even while it is made."""

    def __init__(self):
        super().__init__(obs=(random.random(), np.random.random()))

    def pay(self, action):
        return random.random() * action[0] + np.random.random()


class Fenced(Base):
    """Raises on an illegal action. `form` is how it says which are legal."""

    action_space = Dict(gear=Discrete(2), keys=MultiDiscrete([2, 3]))
    FORMS = {  # noqa: RUF012
        "flat": [0, 1, 1, 0, 0, 0, 1],
        "list": [np.array([0, 1]), np.array([1, 0]), np.array([0, 0, 1])],
        "nested": {"keys": (np.array([1, 0]), np.array([0, 0, 1])), "gear": np.array([False, True])},
        "short": [1, 1, 1],
        "shuffled": [[1, 1, 1], [1, 1], [1, 1]],
        "stuck": [0, 0, 1, 1, 1, 1, 1],
        "logits": [0, -np.inf, 0, 0, 0, 0, 0],
        "text": "all",
    }

    def __init__(self, form):
        super().__init__({"action_mask": self.FORMS[form]} if form in self.FORMS else {})
        self.form = form
        if form == "method":
            self.action_masks = lambda: np.array(self.FORMS["flat"], bool)
        if form == "observation":
            self.observation_space = Dict(action_mask=Box(0, 1, (7,), np.int8))

    def observe(self):
        return {"action_mask": self.FORMS["flat"]} if self.form == "observation" else super().observe()

    def pay(self, action):
        assert (action["gear"], *action["keys"]) == (1, 0, 2), action
        return 1.0


class Sensor(Base):
    def __init__(self, obs, low=0, high=np.inf, dtype="float32", shape=(2,)):
        super().__init__(obs=np.broadcast_to(obs, shape))
        self.observation_space = Box(low, high, shape, dtype)


class Hermit(Base):
    """Pays only while no other instance has been reset in its process."""

    latest = None

    def reset(self, **arguments):
        Hermit.latest = self
        return super().reset(**arguments)

    def pay(self, action):
        return float(Hermit.latest is self)


class Tenant(Base):
    """No two instances can have the same room."""

    def __init__(self, room=0):
        super().__init__()
        self.key = Path(f"room-{room}").open("w")  # noqa: SIM115
        fcntl.flock(self.key, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def close(self):
        self.key.close()


class Lingerer(Base):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def close(self):
        time.sleep(self.seconds)
        with Path("farewells").open("a") as file:
            file.write("bye\n")


class Parrot(Base):
    """Keeps its arguments, in a file too."""

    def __init__(self, **arguments):
        super().__init__()
        self.arguments = arguments
        Path("arguments").write_text(repr(arguments))

    def combine(self, first, second=0):
        return first + second

    def fail(self):
        raise KeyError("the parrot's own bug")


class Oracle(Base):
    """Pays a secret number, which it tells the critic alone. `fib` is added to what it tells."""

    def __init__(self, fib=0.0, silent_after=None):
        super().__init__()
        self.fib, self.silent_after, self.asked = fib, silent_after, 0

    def info(self):
        self.secret, self.asked = self.np_random.normal(), self.asked + 1
        return {} if self.asked == self.silent_after else {"critic_inputs": [self.secret + self.fib, 7.0]}

    def pay(self, action):
        return self.secret


class Recall(Base):
    """Shows a sign at the start only, and pays in every step for naming it."""

    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = int(self.np_random.integers(2))
        return np.array([2 * self.sign - 1, 1.0]), {}

    def observe(self):
        return np.zeros(2)

    def pay(self, action):
        return float(action == self.sign)


class Gauge(Base):
    """Pays for half a needle's position. `shift` and `room` are multiples of `scale`, and `bonus` of `gain`."""

    def __init__(self, scale, shift, room, gain, bonus, length):
        super().__init__()
        self.scale, self.shift, self.gain, self.bonus, self.length, self.t = scale, shift, gain, bonus, length, 0
        self.observation_space = Box(scale * (shift - room), scale * (shift + room), (1,), np.float64)

    def observe(self):
        self.needle = self.np_random.uniform(-1, 1)
        return np.array([self.scale * (self.shift + self.needle)])

    def step(self, action):
        reward, self.t = self.gain * (self.bonus - abs(float(action[0]) - self.needle / 2)), self.t + 1
        return self.observe(), reward, self.t % self.length == 0, False, {}


class Errand(Base):
    """Only the objective says which way pays."""

    metadata = {"objectives": ["left", "right"]}  # noqa: RUF012

    def info(self):
        self.objective = int(self.np_random.integers(2))
        return {"objective": self.objective}

    def pay(self, action):
        return action[0] * (2 * self.objective - 1)


class Fidget(Base):
    """Always looks the same, and pays for each action but a repeated one."""

    action_space, last = Discrete(9), None

    def pay(self, action):
        self.last, before = action, self.last
        return float(before is not None and action != before)


class Amplifier(Base):
    """Multiplies its action by 10 in place, and pays the result."""

    def pay(self, action):
        action *= 10
        return action[0]


class Pupil(Base):
    """Pays the share of training that is done."""

    training_progress = -1.0

    def pay(self, action):
        return self.training_progress


class Numbered(Base):
    observation_space = Dict({2: Box(0, 1, (1,)), 10: Box(0, 1, (1,))})

    def observe(self):
        return {2: [0.5], 10: [0.25]}


class ByLives(gym.Wrapper):
    """As for Atari, an episode is one life, here of two steps, and rewards are clipped."""

    game_over = True

    def reset(self, **arguments):
        if self.game_over:
            self.obs = self.env.reset(**arguments)[0]
        return self.obs, {}

    def step(self, action):
        self.obs, reward, self.game_over, _, info = self.env.step(action)
        return self.obs, min(reward, 1), self.obs[0] % 2 == 0, False, info


for oddity in (Base, *Base.__subclasses__()):
    gym.register(f"{oddity.__name__}-v0", oddity, max_episode_steps=5, disable_env_checker=True)
gym.register("Endless-v0", Base, disable_env_checker=True)
