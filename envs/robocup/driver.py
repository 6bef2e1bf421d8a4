"""Runs a `Task` over the `rcssservermj` protocol."""

import ctypes.util
import math
import os
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Box

from ppomux.envs.driver import CRITIC_INPUTS, Driver, Info, Results, cannot_draw
from ppomux.envs.robocup import binary, codec
from ppomux.envs.robocup.checks import checked, weighted_terms
from ppomux.envs.robocup.exchange import Exchange
from ppomux.envs.robocup.scene import Change
from ppomux.envs.robocup.t1 import CYCLE, JOINTS, SIGHT
from ppomux.envs.robocup.task import Task
from ppomux.envs.values import plain
from ppomux.net.errors import PpomuxError
from ppomux.net.pool import UNASKED

if TYPE_CHECKING:
    from ppomux.envs.robocup.camera import Camera

# Robots start in their own half, well clear of the ball at the origin and of the goal.
BEAM_LOW, BEAM_HIGH = (-16.0, -8.0, -math.pi), (-8.0, 8.0, math.pi)
MAX_RESET_CYCLES = 250  # a reset is sent in one piece, and the fast server takes only so many messages at once


class RobotDriver(Driver):
    # A stock server dies if `init` comes before its first physics step, yet it accepts connections before then.
    greeting_delay = 1.0
    max_frame = codec.MAX_FRAME
    timeout = 10.0
    stop_grace = 2.0

    def __init__(
        self, task: Task, reward_weights: Mapping[str, float] | None = None, *, draft: bool = False, fast: bool = False
    ) -> None:
        """`reward_weights` override the task's own, whatever it does with those. `fast`: we start fast servers."""
        self.task = task
        self.observation_space, self.action_space = task.observation_space, task.action_space
        for name, size in (("observation", sum(task.observation_layout.values())), ("action", task.action_size)):
            if not isinstance(space := getattr(task, f"{name}_space"), Box) or (
                name == "action" and space.shape != (size,)
            ):
                raise PpomuxError(
                    f"{type(task).__name__}.{name}_space must be a Box of {size} values, as a robot task's is"
                )
        self.description = {"render_fps": 1 / CYCLE, **self._describe()}
        self.max_episode_steps = task.max_episode_steps
        self._weights = dict(reward_weights or {})
        if unknown := self._weights.keys() - task.weights.keys():
            raise PpomuxError(f"there is no reward term {min(unknown)!r}: choose from {', '.join(task.weights)}")
        num_envs = len(task.steps)
        if draft and task.draft_physics is None:
            raise PpomuxError("--physics draft needs a task that says what it can do without, in `draft_physics`")
        self.exchange, self._fast = Exchange(task, draft=draft), fast
        self._rigid = np.array(task.draft_physics.rigid if draft and task.draft_physics else (), int)
        self._welded_at = np.broadcast_to(task.nominal_pose, JOINTS)[self._rigid]
        self._changes: dict[int, Change] = {}  # that go out with each env's next step
        self._options: list[Info] = [{}] * num_envs
        self._limits = np.zeros(num_envs, np.int64)  # steps, where a reset's options replace the task's limit
        self._camera: Camera | None = None

    def greeting(self, env: int) -> bytes:
        return codec.INIT

    def takes_trunks(self, answer: bytes | None) -> bool:
        return self._fast if answer is None else binary.OFFER in answer

    def hint(self, reason: str) -> str:
        if reason == UNASKED:
            return " (it runs in real time: start it with --no-realtime, so that it waits for the trainer)"
        return " (is it a RoboCup server? An official one takes only one env)"

    def welcome(self, env: int, answer: bytes) -> None:
        self.exchange.welcome(env, answer)

    def reset_messages(self, env: int, seed: int | None, options: Info | None) -> Sequence[bytes]:
        task = self.task
        if seed is not None:
            task.rngs[env] = np.random.default_rng([seed, env])  # so that runs with seeds 0 and 1 share nothing
        self._options[env] = dict(options or {})
        self._limits[env] = self._options[env].pop("max_episode_steps", 0)
        self._changes.pop(env, None)
        beam = task.rngs[env].uniform(BEAM_LOW, BEAM_HIGH)
        start = task.start_scene(env, beam.copy(), self._options[env])
        targets = task.reset_targets(task.rngs[env])
        if not max(task.beam_cycles, start is not None) < len(targets) <= MAX_RESET_CYCLES:
            raise PpomuxError(f"a task's reset must outlast its beam and take at most {MAX_RESET_CYCLES} cycles")
        return self.exchange.reset(env, beam, start, checked(task, "reset_targets", targets, (len(targets), JOINTS)))

    def step_messages(self, ids: np.ndarray, actions: Any) -> Sequence[bytes]:
        task, actions = self.task, np.asarray(actions, np.float64)
        if actions.shape != (len(ids), task.action_size):
            raise ValueError(f"expected actions of shape {(len(ids), task.action_size)}, got {actions.shape}")
        if math.isnan(actions.sum()):
            raise ValueError("the actions contain NaN")
        targets = checked(task, "targets", task.targets(ids, _clip(actions, task.action_limit)), (len(ids), JOINTS))
        if len(self._rigid) and (targets.take(self._rigid, axis=1) != self._welded_at).any():
            raise PpomuxError(f"{type(task).__name__} moves a joint that its draft holds rigid: use --physics exact")
        return self.exchange.steps(ids, targets, self._changes)

    def read_reset(self, env: int, answers: Sequence[bytes]) -> None:
        self.exchange.read_reset(env, answers)
        self.task.steps[env] = 0
        self.task.begin(env, self.exchange.percept([env]), self._options[env])

    def read_step(self, env: int, answer: bytes) -> None:
        self.exchange.read_step(env, answer)

    def results(self, ids: np.ndarray, stepped: np.ndarray) -> Results:
        task, count = self.task, len(ids)
        percept = self.exchange.percept(ids)
        rewards, terminated, truncated = np.zeros(count), np.zeros(count, bool), np.zeros(count, bool)
        info: Info = {}
        if moved := int(np.count_nonzero(stepped)):
            rows, their_percept = (slice(None), percept) if moved == count else (stepped, percept[stepped])
            movers = ids[rows]
            task.steps[movers] += 1
            terms, terminated[rows] = task.advance(movers, their_percept)
            self._changes |= task.change_scene(movers, their_percept)
            weights = task.weights | self._weights
            weighted = np.zeros((len(weights), count))
            weighted[:, rows] = weighted_terms(task, terms, weights, moved)
            rewards[rows] = task.reward(weighted.sum(0)[rows], terminated[rows])
            checked(task, "reward", rewards, (count,))
            limits = np.where(self._limits[movers], self._limits[movers], task.max_episode_steps)
            truncated[rows] = (task.steps[movers] >= limits) | task.should_truncate(movers, their_percept)
            for name, term, present in zip(weights, weighted, stepped[None].repeat(len(weights), 0), strict=True):
                info[f"reward_{name}"], info[f"_reward_{name}"] = term, present
            for row in (terminated | truncated).nonzero()[0]:
                for name, value in task.metrics(int(ids[row]), bool(terminated[row])).items():
                    info.setdefault(f"metric_{name}", np.zeros(count))[row] = value
                    info.setdefault(f"_metric_{name}", np.zeros(count, bool))[row] = True
        if (extra := task.critic_inputs(ids, percept)) is not None:
            info[CRITIC_INPUTS] = checked(task, "critic_inputs", np.array(extra), (count, np.shape(extra)[-1]))
            info[f"_{CRITIC_INPUTS}"] = np.ones(count, bool)
        observations = task.observe(ids, percept.up_to(SIGHT.stop))  # without the ball's true state
        observations = _clip(observations, task.observation_limit).astype(np.float32, copy=False)
        checked(task, "observe", observations, (count, *task.observation_space.shape))
        return observations, rewards, terminated, truncated, info

    def render_message(self) -> None:
        return None

    def render(self, env: int, answer: bytes | None) -> np.ndarray:
        if self._camera is None:
            choose_graphics()
            try:
                from ppomux.envs.robocup.camera import Camera  # only now: it imports MuJoCo and opens OpenGL

                self._camera = Camera(self.task.has_ball)
            except Exception as error:  # each of MuJoCo's back ends fails in its own way
                raise PpomuxError(cannot_draw(error)) from None
        return self._camera.picture(self.exchange.percept([env]))

    def set_progress(self, share: float) -> None:
        self.task.training_progress = share
        self.description |= self._describe()  # the task may have changed its gains since

    def _describe(self) -> dict[str, Any]:
        return plain(self.task.describe(), f"{type(self.task).__name__}.describe()")

    def close(self) -> None:
        if self._camera:
            self._camera.close()


def choose_graphics() -> None:
    """Have MuJoCo draw without a display. It reads this choice as it is imported."""
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "osmesa" if ctypes.util.find_library("OSMesa") else "egl")


def _clip(values: np.ndarray, limit: float) -> np.ndarray:
    return np.minimum(np.maximum(values, -limit), limit)  # np.clip's own overhead is larger than this
