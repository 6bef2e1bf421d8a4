"""Runs a `Task` over the `rcssservermj` protocol."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from ppomux.envs import seats
from ppomux.envs.driver import CRITIC_INPUTS, PLAIN_START, Arrival, Driver, Info, Results, Start
from ppomux.envs.robocup import binary
from ppomux.envs.robocup.binary import MAX_RESET_CYCLES
from ppomux.envs.robocup.camera import Camera
from ppomux.envs.robocup.checks import checked, weighted_terms
from ppomux.envs.robocup.exchange import Exchange
from ppomux.envs.robocup.scene import Change
from ppomux.envs.robocup.t1 import CYCLE, JOINTS, Percept
from ppomux.envs.robocup.task import Task
from ppomux.envs.values import plain
from ppomux.net.errors import PpomuxError
from ppomux.net.pool import UNASKED, Link

# Robots start in their own half, well clear of the ball at the origin and of the goal.
BEAM_LOW, BEAM_HIGH = (-16.0, -8.0, -math.pi), (-8.0, 8.0, math.pi)


class RobotDriver(Driver):
    # A stock server dies if `init` comes before its first physics step, yet it accepts connections before then.
    greeting_delay = 1.0
    can_draw = True
    max_frame = binary.MAX_FRAME
    timeout = 10.0
    stop_grace = 2.0

    def __init__(
        self, task: Task, reward_weights: Mapping[str, float] | None = None, *, draft: bool = False, fast: bool = False
    ) -> None:
        """`reward_weights` override the task's own, whatever it does with those. `fast`: we start fast servers."""
        self.task = task
        self.observation_space, self.action_space = task.observation_space, task.action_space
        if not isinstance(task.observation_space, Box):
            raise PpomuxError(f"{type(task).__name__}.observation_space must be a Box")
        if not isinstance(task.action_space, Box) or task.action_space.shape != (task.action_size,):
            raise PpomuxError(f"{type(task).__name__}.action_space must be a Box of {task.action_size} values")
        self.description = {"render_fps": 1 / CYCLE, **self._describe()}
        self.max_episode_steps = task.max_episode_steps
        self._weights = dict(reward_weights or {})
        if unknown := self._weights.keys() - task.weights.keys():
            raise PpomuxError(f"there is no reward term {min(unknown)!r}: choose from {', '.join(task.weights)}")
        num_envs = len(task.steps)
        if draft and task.draft_physics is None:
            raise PpomuxError("--physics draft needs a task that says what it can do without, in `draft_physics`")
        self.exchange, self.seats_per_server = Exchange(task, draft=draft), self.seats_per_server * fast
        self._rigid = np.array(task.draft_physics.rigid if draft and task.draft_physics else (), int)
        self._welded_at = np.broadcast_to(task.nominal_pose, JOINTS)[self._rigid]
        self._changes: dict[int, Change] = {}  # that go out with each env's next step
        self._beginning: dict[int, Info] = {}  # the options of each env that is being reset
        self._limits = np.zeros(num_envs, np.int64)  # steps, where a reset's options replace the task's limit
        self._camera: Camera | None = None

    def greeting(self, link: Link) -> bytes:
        return self.exchange.greeting(link)

    def offers_seats(self, answer: bytes) -> bool:
        return binary.OFFER in answer

    def hint(self, reason: str) -> str:
        if reason == UNASKED:
            return " (it runs in real time: start it with --no-realtime, so that it waits for the trainer)"
        return " (is it a RoboCup server? An official one takes only one env)"

    def welcome(self, link: Link, answer: bytes) -> None:
        self.exchange.welcome(link, answer)

    def reset_messages(self, link: Link, envs: np.ndarray, starts: Sequence[Start]) -> list[bytes]:
        return [
            text for env, start in zip(envs.tolist(), starts, strict=True) for text in self._reset(link, env, *start)
        ]

    def _reset(self, link: Link, env: int, seed: int | None, given: Info | None) -> list[bytes]:
        self._seed([env], seed)
        return self.exchange.reset(link, env, *self._plan(env, given))

    def _seed(self, robots: Any, seed: int | None) -> None:
        if seed is None:
            return
        for robot in robots:
            self.task.rngs[robot] = np.random.default_rng([seed, robot])  # runs with seeds 0 and 1 must share nothing
            self.exchange.forget_draws(robot)

    def _plan(self, env: int, given: Info | None) -> tuple[np.ndarray, Change | None, np.ndarray]:
        """A robot's beam, its start, and the targets of its reset."""
        task, options = self.task, dict(given or {})
        limit = options.pop("max_episode_steps", 0)
        if env < len(self._limits):  # a frozen robot has no episode of its own
            self._beginning[env], self._limits[env] = options, limit
        self._changes.pop(env, None)
        beam = task.rngs[env].uniform(BEAM_LOW, BEAM_HIGH)
        start = task.start_scene(env, beam.copy(), options)
        targets = task.reset_targets(task.rngs[env])
        if not max(task.beam_cycles, start is not None) < len(targets) <= MAX_RESET_CYCLES:
            raise PpomuxError(f"a task's reset must outlast its beam and take at most {MAX_RESET_CYCLES} cycles")
        return beam, start, checked(task, "reset_targets", targets, (len(targets), JOINTS))

    def encode(self, ids: np.ndarray, actions: Any, restart: np.ndarray | None) -> np.ndarray:
        """The joint targets."""
        task, actions = self.task, np.asarray(actions, np.float64)
        if actions.shape != (len(ids), task.action_size):
            raise ValueError(f"expected actions of shape {(len(ids), task.action_size)}, got {actions.shape}")
        if restart is not None:
            targets, going = np.zeros((len(ids), JOINTS)), (~restart).nonzero()[0]
            if len(going):
                targets[going] = self.encode(ids[going], actions[going], None)
            return targets
        if np.count_nonzero(np.isnan(actions)):
            raise ValueError("the actions contain NaN")
        targets = checked(task, "targets", task.targets(ids, _clip(actions, task.action_limit)), (len(ids), JOINTS))
        if len(self._rigid) and np.count_nonzero(targets.take(self._rigid, axis=1) != self._welded_at):
            raise PpomuxError(f"{type(task).__name__} moves a joint that its draft holds rigid: use --physics exact")
        return targets

    def step_messages(self, link: Link, envs: np.ndarray, rows: np.ndarray, restart: np.ndarray | None) -> list[bytes]:
        if restart is None:
            return [self.exchange.step(link, envs, rows, self._changes)]
        going, ended = ~restart, envs[restart]
        steps = self.step_messages(link, envs[going], rows[going], None) if len(ended) < len(envs) else []
        return steps + self.reset_messages(link, ended, [PLAIN_START] * len(ended))

    def read(self, link: Link, answer: bytes) -> Arrival | None:
        arrival = self._read(link, answer)
        if arrival and self._beginning:
            for env in seats.listed(arrival.envs, len(self._limits)):
                if env in self._beginning and env not in arrival.spoiled:
                    self.task.steps[env] = 0
                    self.task.begin(env, self.exchange.percept([env]), self._beginning.pop(env))
        return arrival

    def _read(self, link: Link, answer: bytes) -> Arrival | None:
        return self.exchange.read(link, answer)

    def results(self, ids: np.ndarray, stepped: np.ndarray) -> Results:
        task, count = self.task, len(ids)
        percept = self.exchange.percept(ids)
        if (moved := np.count_nonzero(stepped)) == count:
            rewards, terminated, truncated, info = self._advance(ids, percept)
        else:  # the others have just been reset, or have lost their server
            rewards, terminated, truncated, info = np.zeros(count), np.zeros(count, bool), np.zeros(count, bool), {}
            if moved:
                rows = stepped.nonzero()[0]
                rewards[rows], terminated[rows], truncated[rows], theirs = self._advance(ids[rows], percept[rows])
                for key, column in theirs.items():
                    info[key] = np.zeros(count, column.dtype)
                    info[key][rows] = column
        if (extra := task.critic_inputs(ids, percept)) is not None:
            info[CRITIC_INPUTS] = checked(task, "critic_inputs", np.array(extra), (count, np.shape(extra)[-1]))
            info[f"_{CRITIC_INPUTS}"] = np.ones(count, bool)
        observations = task.observe(ids, percept.sensed())
        observations = _clip(observations, task.observation_limit).astype(np.float32, copy=False)
        checked(task, "observe", observations, (count, *task.observation_space.shape))
        return observations, rewards, terminated, truncated, info

    def _advance(self, ids: np.ndarray, percept: Percept) -> tuple[np.ndarray, np.ndarray, np.ndarray, Info]:
        """The rewards, endings and info of robots that have taken a step."""
        task, count = self.task, len(ids)
        task.steps[ids] += 1
        terms, ending = task.advance(ids, percept)
        terminated = np.full(count, ending, bool)
        self._changes |= task.change_scene(ids, percept)
        weights = task.weights | self._weights
        weighted = weighted_terms(task, terms, weights, count)
        rewards = checked(task, "reward", np.full(count, task.reward(weighted.sum(0), terminated), float), (count,))
        limits = self._limits[ids]
        truncated = task.steps[ids] >= np.where(limits, limits, task.max_episode_steps)
        truncated |= np.asarray(task.should_truncate(ids, percept), bool)
        if task.learners > 1:  # one robot's ending ends its world
            truncated |= (terminated | truncated).reshape(-1, task.learners).any(1).repeat(task.learners) & ~terminated
        info = dict(zip(_term_keys(*weights), [*weighted, *np.ones(weighted.shape, bool)], strict=True))
        for row in (terminated | truncated).nonzero()[0]:
            for name, value in task.metrics(int(ids[row]), bool(terminated[row])).items():
                info.setdefault(f"metric_{name}", np.zeros(count))[row] = value
                info.setdefault(f"_metric_{name}", np.zeros(count, bool))[row] = True
        return rewards, terminated, truncated, info

    def render_message(self, link: Link, env: int) -> None:
        return None

    def render(self, env: int, answer: bytes | None) -> np.ndarray:
        self._camera = self._camera or Camera(self.task.has_ball, len(self.task.robots))
        robots = self.task.worlds[env // self.task.learners]
        return self._camera.picture(self.exchange.percept([env, *robots[robots != env]]))

    def set_progress(self, share: float) -> None:
        self.task.training_progress = share
        self.description |= self._describe()  # the task may have changed its gains since

    def _describe(self) -> dict[str, Any]:
        return plain(self.task.describe(), f"{type(self.task).__name__}.describe()")

    def close(self) -> None:
        if self._camera:
            self._camera.close()


@functools.lru_cache
def _term_keys(*names: str) -> list[str]:
    """The info keys of some reward terms, and then those of their masks."""
    return [f"{mark}reward_{name}" for mark in ("", "_") for name in names]


def _clip(values: np.ndarray, limit: float) -> np.ndarray:
    """Always a new array. np.clip's own overhead is larger than this."""
    return np.array(values) if limit == np.inf else np.minimum(np.maximum(values, -limit), limit)
