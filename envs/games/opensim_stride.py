"""A scripted stride and a mirror for OpenSimRun-v1, as the T1's walk has them. It is that env's default wrapper."""

from typing import Any

import gymnasium as gym
import numpy as np

from ppomux.envs.games.opensim_run import STEP

HOLD, STEP_TICKS = 4, 60  # ticks of 10 ms in a decision, and in one leg's swing
ALIVE = 0.5  # m/s: what standing is worth

# How a wish to flex the hip, straighten the knee and lift the toes, or the opposite, excites a leg's muscles:
# hamstrings, biceps femoris, gluteus, psoas, rectus femoris, vasti, gastrocnemius, soleus and tibialis.
PULL = np.array([[0, 0, 0, 1, 0.3, 0, 0, 0, 0], [0, 0, 0, 0, 0.2, 1, 0, 0, 0], [0, 0, 0, 0, 0, 0, 0, 0, 1]])
PUSH = np.array([[0.7, 0, 1, 0, 0, 0, 0, 0, 0], [0.2, 1, 0, 0, 0, 0, 0.1, 0, 0], [0, 0, 0, 0, 0, 0, 0.5, 1, 0]])
# The least excitation. A slacker muscle chatters when stretched, which makes the integrator several times slower.
TONE = np.array([0.05, 0.05, 0.15, 0.05, 0.05, 0.05, 0.05, 0.05, 0.05])
STIFFNESS, DAMPING = np.array([[2.7, 1.3, 1.5], [5.5, 2.8, 2.6]]), np.array([[0.42, 0.09, 0.03], [0.5, 0.22, 0.03]])


class Stride(gym.Wrapper):
    """The policy corrects the swinging and the standing leg's three joints, every 40 ms, whichever leg that is.

    Its reward is for progress and for staying up. The challenge's own score is the metric `metres`.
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
            self._raw, reward, terminated, truncated, info = self.env.step(np.clip(excitations, TONE, 1).ravel())
            self._tick += 1
            total += float(reward) + ALIVE * STEP
            if terminated or truncated:
                break
        return self._observe(), total, terminated, truncated, info

    def _legs(self) -> list[int]:
        """Turns an order of right and left into one of swinging and standing, and back."""
        return [1, 0] if self._tick // STEP_TICKS % 2 else [0, 1]

    def _phase(self) -> float:
        return np.pi * (self._tick % STEP_TICKS) / STEP_TICKS

    def _script(self) -> np.ndarray:
        """Springs at the joints. The swinging thigh reaches further at speed, and the standing hip holds the trunk.

        The numbers come from a search with CMA-ES on a simplified copy of the model.
        """
        raw, legs, phase = self._raw, self._legs(), self._phase()
        tilt, tilting, speed = raw[[0, 3, 20]]
        trailing, past = raw[18] - raw[[34, 32]][legs]  # how far the centre of mass is ahead of each ankle
        angles, speeds = (raw[at : at + 6].reshape(2, 3)[legs] for at in (6, 12))
        angles[:, 0] = angles[0, 0] + tilt, -tilt
        speeds[:, 0] = speeds[0, 0] + tilting, -tilting
        lift = np.sqrt(np.sin(min(1.2 * phase, np.pi)))
        push_off = max(trailing, 0) * (1 - phase / np.pi)
        swinging = (0.24 + 0.13 * speed + 0.52 * past + 0.69 * lift, -0.6 - 1.28 * lift, 0.69 - 3.3 * push_off)
        standing = (0.35 - 0.19 * speed, -0.67, 0.67 - 0.46 * speed - 0.9 * past)
        return STIFFNESS * ((swinging, standing) - angles) - DAMPING * speeds

    def _observe(self) -> np.ndarray:
        raw, legs, phase = self._raw, self._legs(), self._phase()
        places = raw[22:36].reshape(7, 2) - (raw[1], 0)  # head, pelvis, torso, then left before right
        feet = places[[[4, 6], [3, 5]]][legs]
        distance, height, radius = raw[38:]
        obstacle = np.array([distance - 1.5, height, radius]) * (distance < 1.5)
        joints = [part.reshape(2, 3)[legs] for part in (raw[6:12], raw[12:18], self._wishes)]
        trunk = [raw[0], *raw[2:6], raw[18] - raw[1], *raw[20:22], np.sin(phase), np.cos(phase)]
        return np.concatenate([trunk, np.ravel(joints), feet.ravel(), obstacle], dtype=np.float32)
