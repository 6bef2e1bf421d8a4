"""Runs a `Task` over the `rcssservermj` protocol."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ppomux.envs.driver import Driver, Info, Results
from ppomux.envs.robocup import codec
from ppomux.envs.robocup.t1 import CYCLE, SENSOR_VALUES, WIRE_TO_SI, Percept
from ppomux.envs.robocup.task import Task
from ppomux.net.errors import PpomuxError, ProtocolError

if TYPE_CHECKING:
    from ppomux.envs.robocup.camera import Camera

# Robots start in the left half, well clear of the ball at the origin and of the goal.
BEAM_LOW, BEAM_HIGH = (-16.0, -8.0, -math.pi), (-8.0, 8.0, math.pi)
MAX_RESET_CYCLES = 250  # a reset is sent in one piece, and the fast server takes only so many messages at once


class RobotDriver(Driver):
    greeting = codec.INIT
    # A stock server dies if `init` comes before its first physics step, yet it accepts connections before then.
    greeting_delay = 1.0
    refusal_hint = " (is it a RoboCup server? An official one takes only one env)"
    max_frame = codec.MAX_FRAME
    timeout = 10.0

    def __init__(self, task: Task) -> None:
        self.task = task
        self.observation_space, self.action_space = task.observation_space, task.action_space
        self.description = {"render_fps": 1 / CYCLE, **task.describe()}
        num_envs = len(task.steps)
        self._encode = codec.MotorEncoder(task.kp, task.kd)
        self._weights = np.array(list(task.weights.values()))[:, None]
        self._term_keys = [(f"reward_{name}", f"_reward_{name}") for name in task.weights]
        self._sensors = np.zeros((num_envs, SENSOR_VALUES))  # the last good percepts, in the wire's units
        self._beams = np.zeros((num_envs, 3))
        self._options: list[Info] = [{}] * num_envs
        self._camera: Camera | None = None

    def welcome(self, env: int, answer: bytes) -> None:
        codec.parse_percept(answer)

    def reset_messages(self, env: int, seed: int | None, options: Info | None) -> Sequence[bytes]:
        if seed is not None:
            self.task.rngs[env] = np.random.default_rng([seed, env])  # so that runs with seeds 0 and 1 share nothing
        rng = self.task.rngs[env]
        self._options[env] = options or {}
        self._beams[env] = rng.uniform(BEAM_LOW, BEAM_HIGH)
        messages = self._encode(self.task.reset_targets(rng))
        if not self.task.beam_cycles < len(messages) <= MAX_RESET_CYCLES:
            raise PpomuxError(f"a task's reset must outlast its beam and take at most {MAX_RESET_CYCLES} cycles")
        # Even the first message commands every motor: the official server leaves them uninitialised after a join.
        beam = codec.beam(*self._beams[env])
        messages[: self.task.beam_cycles] = [beam + message for message in messages[: self.task.beam_cycles]]
        return messages

    def step_messages(self, ids: np.ndarray, actions: Any) -> Sequence[bytes]:
        actions = np.asarray(actions, np.float64)
        if actions.shape != (len(ids), self.task.action_size):
            raise ValueError(f"expected actions of shape {(len(ids), self.task.action_size)}, got {actions.shape}")
        if math.isnan(actions.sum()):
            raise ValueError("the actions contain NaN")
        return self._encode(self.task.targets(ids, _clip(actions, self.task.action_limit)))

    def read(self, env: int, answer: bytes, *, reset: bool) -> None:
        values = codec.parse_percept(answer)
        if reset and math.dist(values[4:6], self._beams[env, :2]) > 1.0:
            raise ProtocolError("ignored the beam, which works only before kick-off")
        self._sensors[env] = values
        if reset:
            self.task.steps[env] = 0
            self.task.begin(env, self._percept([env]), self._options[env])

    def results(self, ids: np.ndarray, stepped: np.ndarray) -> Results:
        task, count = self.task, len(ids)
        percept = self._percept(ids)
        rewards, terminated, truncated = np.zeros(count), np.zeros(count, bool), np.zeros(count, bool)
        info: Info = {}
        if moved := np.count_nonzero(stepped):
            rows = slice(None) if moved == count else stepped
            movers = ids[rows]
            task.steps[movers] += 1
            terms, terminated[rows] = task.advance(movers, percept if moved == count else percept[stepped])
            weighted = np.zeros((len(task.weights), count))
            weighted[:, rows] = self._weights * np.array([terms[name] for name in task.weights])
            rewards[rows] = task.reward(weighted.sum(0)[rows], terminated[rows])
            truncated[rows] = task.steps[movers] >= task.max_episode_steps
            for (key, mask_key), term in zip(self._term_keys, weighted, strict=True):
                info[key], info[mask_key] = term, stepped.copy()
            for row in (terminated | truncated).nonzero()[0]:
                for name, value in task.metrics(int(ids[row]), bool(terminated[row])).items():
                    info.setdefault(f"metric_{name}", np.zeros(count))[row] = value
                    info.setdefault(f"_metric_{name}", np.zeros(count, bool))[row] = True
        observations = _clip(task.observe(ids, percept), task.observation_limit).astype(np.float32, copy=False)
        return observations, rewards, terminated, truncated, info

    def render_message(self) -> None:
        return None

    def render(self, env: int, answer: bytes | None) -> np.ndarray:
        if self._camera is None:
            from ppomux.envs.robocup.camera import Camera  # only now: it imports MuJoCo and opens OpenGL

            self._camera = Camera()
        return self._camera.picture(self._percept([env]))

    def close(self) -> None:
        if self._camera:
            self._camera.close()

    def _percept(self, ids: np.ndarray | list[int]) -> Percept:
        return Percept(self._sensors[ids] * WIRE_TO_SI)


def _clip(values: np.ndarray, limit: float) -> np.ndarray:
    return np.minimum(np.maximum(values, -limit), limit)  # np.clip's own overhead is larger than this
