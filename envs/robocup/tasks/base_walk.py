"""T1BaseWalk-v0: our walk's commands and table, with the observation and action of the league's Python base code.

Its plain export replaces that code's walk.onnx. With soft motors and no clock it is slow to learn from nothing, so it
is meant for `ppomux imitate` of a team's walk, and PPO from there.
"""

from typing import Any, ClassVar

import numpy as np

from ppomux.envs.robocup.controller import unchanged
from ppomux.envs.robocup.t1 import JOINTS, LEGS, Percept
from ppomux.envs.robocup.tasks.stand import SIGNS
from ppomux.envs.robocup.tasks.walk import Walk, squares
from ppomux.envs.robocup.tasks.walk_controller import Gait, WalkController

# In the base code's signs: head, left and right arm, waist, left and right leg.
POSE = np.array([0, 0, 0, 1.4, 0, -0.4, 0, -1.4, 0, 0.4, 0, -0.4, 0, 0, 0.8, -0.4, 0, 0.4, 0, 0, -0.8, 0.4, 0])


class BaseWalkController(WalkController):
    """It keeps from our walk only the measuring of the robot's speeds, which the reward needs."""

    state_widths = WalkController.state_widths._replace(action=JOINTS)
    observation: ClassVar = {  # nothing is mirrored here
        "joint_angle_speed_action": unchanged(3 * JOINTS),
        "gyro": unchanged(3),
        "command": unchanged(3),
        "gravity": unchanged(3),
    }
    action_size, action_limit, action_scale = JOINTS, 10.0, 0.5
    nominal_pose, kp, kd = SIGNS * POSE, np.full(JOINTS, 25.0), np.full(JOINTS, 0.6)

    def sense(self, state: Gait, percept: Percept, command: np.ndarray) -> Gait:
        return super().sense(state, percept, command)._replace(command=command)  # the base code does not ramp it

    def observe(self, state: Gait, percept: Percept) -> np.ndarray:
        joints = [(SIGNS * percept.angles - POSE) / 4.6, SIGNS * percept.speeds / 110, state.action / 10]
        return self.join(
            joint_angle_speed_action=np.stack(joints, axis=2).reshape(-1, 3 * JOINTS),
            gyro=np.clip(percept.gyro / 50, -1, 1),
            command=state.command,
            gravity=percept.gravity,
        )

    def act(self, state: Gait, action: np.ndarray) -> tuple[Gait, np.ndarray]:
        return state._replace(action=action), self.nominal_pose + self.action_scale * SIGNS * action

    def describe(self) -> dict[str, Any]:
        return {"joint_signs": SIGNS}


class BaseWalk(Walk):
    controller_class = BaseWalkController
    observation_limit = 10.0
    draft_physics = None  # a team's walk suits the exact model, and fine-tuning should keep it so
    has_lessons = False
    defaults: ClassVar = {  # calmer than the walk's, which would spoil a policy that works
        "total_timesteps": 2_500_000,
        "num_envs": 40,
        "update_epochs": 5,
        "optimizer": "adam",
        "learning_rate": 5e-4,
        "desired_kl": 0.04,
        "gamma": 0.985,
        "gae_lambda": 0.92,
        "vf_clip_coef": 0.5,
        "noise_fade": 0.0,
        "ent_coef": 0.0,
        "final_ent_scale": 1.0,
        "weight_decay": 0.0,
        "hidden": (256, 128),
        "critic_norm": True,
        "init_log_std": -1.6,
        "eval_interval": 500_000,
    }
    weights = Walk.weights | {"action_change": -0.5, "upper_body": -0.5, "off_pace": -1.0}

    def reset_targets(self, rng: np.random.Generator) -> np.ndarray:
        """The base code walks right after a beam. Its motors are too soft to stand and wait."""
        return np.tile(self.nominal_pose, (2, 1))

    def advance(self, ids: np.ndarray, percept: Percept) -> tuple[dict[str, np.ndarray], np.ndarray]:
        asked = self.command[ids, 0]
        terms, fallen = super().advance(ids, percept)
        # Without this, slowing down is the easiest way not to fall, and a team's walk would lose its speed.
        terms["off_pace"] = np.abs(self.mean_velocity[ids, 0] - asked)
        ankles = percept.ankles()
        lifted = np.abs(np.vecdot(ankles[:, 0] - ankles[:, 1], percept.gravity))
        terms["stepping"] = np.minimum(lifted / 0.04, 1)  # one foot up, in any rhythm, since the policy has no clock
        return terms | {"upper_body": squares((percept.angles - self.nominal_pose)[:, : LEGS.start])}, fallen

    def critic_inputs(self, ids: np.ndarray, percept: Percept) -> np.ndarray:
        """The reward is mostly for speeds, which this observation lacks."""
        gait = self.state_of(ids)
        return np.hstack([gait.velocity, gait.mean_velocity, percept.height[:, None]])
