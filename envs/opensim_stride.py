"""A scripted stride and a mirror for OpenSimRun-v1, as the T1's walk has them. It is that env's default wrapper."""

from typing import Any

import gymnasium as gym
import numpy as np

from ppomux.envs.opensim_run import STEP

HOLD, STEP_TICKS = 4, 48  # ticks of 10 ms in a decision, and in one leg's swing
TOP_SPEED, ALIVE = 1.5, 0.5  # m/s: the most that is paid for, and what standing is worth

# How a wish to flex the hip, straighten the knee and lift the toes, or the opposite, excites a leg's muscles:
# hamstrings, biceps femoris, gluteus, psoas, rectus femoris, vasti, gastrocnemius, soleus and tibialis.
PULL = np.array([[0, 0, 0, 1, 0.3, 0, 0, 0, 0], [0, 0, 0, 0, 0.2, 1, 0, 0, 0], [0, 0, 0, 0, 0, 0, 0, 0, 1]])
PUSH = np.array([[0.7, 0, 1, 0, 0, 0, 0, 0, 0], [0.2, 1, 0, 0, 0, 0, 0.1, 0, 0], [0, 0, 0, 0, 0, 0, 0.5, 1, 0]])
STIFFNESS, DAMPING = np.array([[3.0, 2.0, 1.5], [3.0, 2.0, 1.0]]), np.array([[0.2, 0.08, 0.03], [0.4, 0.1, 0.03]])


class Stride(gym.Wrapper):
    """The policy corrects the swinging and the standing leg's three joints, every 40 ms, whichever leg that is.

    Its reward is for steady progress. The challenge's own score is the metric `metres`.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.metadata = env.metadata | {"render_fps": 1 / (HOLD * STEP)}
        self.action_space = gym.spaces.Box(-2, 2, (6,), np.float32)
        self._raw, self._tick, self._wishes = np.zeros(41), 0, np.zeros((2, 3))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self._observe().shape, np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        self._raw, info = self.env.reset(seed=seed, options=options)
        self._tick, self._wishes = 0, np.zeros((2, 3))
        return self._observe(), info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        total = 0.0
        for _ in range(HOLD):
            wishes = np.clip(self._script() + 0.5 * np.reshape(action, (2, 3)), -1, 1)[self._legs()]
            self._wishes += 0.3 * (wishes - self._wishes)  # about as the muscles' unseen activations follow
            excitations = np.maximum(wishes, 0) @ PULL + np.maximum(-wishes, 0) @ PUSH
            self._raw, reward, terminated, truncated, info = self.env.step(np.clip(excitations.ravel(), 0.02, 1))
            self._tick += 1
            total += min(float(reward), TOP_SPEED * STEP) + ALIVE * STEP
            if terminated or truncated:
                break
        return self._observe(), total, terminated, truncated, info

    def _legs(self) -> list[int]:
        """Turns an order of right and left into one of swinging and standing, and back."""
        return [1, 0] if self._tick // STEP_TICKS % 2 else [0, 1]

    def _phase(self) -> float:
        return np.pi * (self._tick % STEP_TICKS) / STEP_TICKS

    def _script(self) -> np.ndarray:
        """Springs. The swinging thigh reaches further at speed, and the standing hip keeps the trunk upright."""
        tilt, _, _, tilting, speed, _ = self._raw[:6]
        angles, speeds = (self._raw[at : at + 6].reshape(2, 3)[self._legs()] for at in (6, 12))
        angles[0, 0] += tilt
        angles[1, 0], speeds[1, 0] = -tilt, -tilting
        lift = np.sin(min(1.25 * self._phase(), np.pi))
        wanted = np.array([[-0.15 + 0.5 * min(speed, 1.2) + 0.5 * lift, -0.15 - lift, 0.1], [0.2, -0.1, 0.12]])
        return STIFFNESS * (wanted - angles) - DAMPING * speeds

    def _observe(self) -> np.ndarray:
        raw, legs, phase = self._raw, self._legs(), self._phase()
        places = raw[22:36].reshape(7, 2) - (raw[1], 0)  # head, pelvis, torso, then left before right
        feet = places[[[4, 6], [3, 5]]][legs]
        distance, height, radius = raw[38:]
        obstacle = np.array([distance - 1.5, height, radius]) * (distance < 1.5)
        joints = [part.reshape(2, 3)[legs] for part in (raw[6:12], raw[12:18], self._wishes)]
        trunk = [raw[0], *raw[2:6], raw[18] - raw[1], *raw[20:22], np.sin(phase), np.cos(phase)]
        return np.concatenate([trunk, np.ravel(joints), feet.ravel(), obstacle], dtype=np.float32)
