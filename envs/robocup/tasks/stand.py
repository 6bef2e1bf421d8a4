"""T1Stand-v0: keep your balance. It is the task that RoboCup teams train with Stable-Baselines3, kept exactly."""

from typing import Any, ClassVar

import numpy as np

from ppomux.envs.robocup.draft import Draft
from ppomux.envs.robocup.t1 import JOINTS, WAIST, Percept
from ppomux.envs.robocup.task import Task

# The league's base code counts some joints the other way round.
SIGNS = np.array([1, -1, 1, -1, -1, 1, -1, -1, 1, 1, 1, 1, -1, -1, 1, 1, -1, -1, -1, -1, -1, -1, -1], float)


class Stand(Task):
    defaults: ClassVar = {
        "total_timesteps": 3_000_000,
        "num_envs": 20,
        "num_steps": 256,
        "num_minibatches": 5,
        "update_epochs": 5,
        "optimizer": "adam",
        "learning_rate": 1e-3,
        "desired_kl": 0.04,
        "weight_decay": 0.0,
        "vf_clip_coef": 0.2,
        "ent_coef": 0.0,
        "noise_fade": 0.0,
        "gamma": 0.98,
        "gae_lambda": 0.7,
        "init_log_std": -0.2,
        "hidden": (64, 64),
    }
    weights = {"alive": 2.0, "action_change": -0.01, "tilt": -0.3, "spin": -0.02, "height_change": -0.5}  # noqa: RUF012
    observation_layout: ClassVar = {"joint_angle_speed_action": 3 * JOINTS, "gyro": 3, "command": 3, "gravity": 3}
    observation_limit = 10.0
    action_size = JOINTS
    action_limit = 10.0
    action_scale = 0.3
    kp = np.full(JOINTS, 40.0)
    kd = np.full(JOINTS, 1.0)
    beam_cycles = 5
    max_episode_steps = 800
    draft_physics = Draft()

    def __init__(self, num_envs: int) -> None:
        super().__init__(num_envs)
        self.action = np.zeros((num_envs, JOINTS))
        self.action_change = np.zeros(num_envs)
        self.start_height = np.zeros(num_envs)

    def reset_targets(self, rng: np.random.Generator) -> np.ndarray:
        targets = np.zeros((37, JOINTS))  # 5 cycles of beaming, 20 at rest, 3 of noise, 8 that fade it, 1 at rest
        targets[25:28, WAIST:] = rng.uniform(-0.015, 0.015, (3, JOINTS - WAIST))
        targets[28:36] = np.linspace(7 / 8, 0, 8)[:, None] * targets[27]
        return targets

    def begin(self, env: int, percept: Percept, options: dict[str, Any]) -> None:
        self.action[env] = 0
        self.start_height[env] = percept.height[0]

    def targets(self, ids: np.ndarray, actions: np.ndarray) -> np.ndarray:
        self.action_change[ids] = _norm(actions - self.action[ids])
        self.action[ids] = actions
        return actions * (self.action_scale * SIGNS)

    def advance(self, ids: np.ndarray, percept: Percept) -> tuple[dict[str, np.ndarray], np.ndarray]:
        terms = {
            "alive": np.ones(len(ids)),
            "action_change": self.action_change[ids],
            "tilt": _norm(percept.gravity[:, :2]),
            "spin": _norm(percept.gyro),
            "height_change": np.abs(percept.height - self.start_height[ids]),
        }
        return terms, percept.height < 0.3

    def reward(self, total: np.ndarray, terminated: np.ndarray) -> np.ndarray:
        return np.where(terminated, -1.0, total)

    def observe(self, ids: np.ndarray, percept: Percept) -> np.ndarray:
        observation = np.zeros((len(ids), 78), np.float32)
        observation[:, 0:69:3] = percept.angles * (SIGNS / 4.6)
        observation[:, 1:69:3] = percept.speeds * (SIGNS / 110)
        observation[:, 2:69:3] = self.action[ids] / 10
        observation[:, 69:72] = percept.gyro / 50
        observation[:, 75:78] = percept.gravity  # 72:75 is the velocity command, which is zero here
        return observation

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"joint_signs": SIGNS.tolist()}


def _norm(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.vecdot(rows, rows))
