"""T1Walk-v0: follow a commanded forward, sideways and turning speed.

Two things make it quick to learn. A gait clock lifts each foot in turn and swings the legs in step with the command,
so the policy only has to correct a rough stride. And the policy always steps with its left leg: while the right one
swings, it sees and acts in a mirror. So every step teaches both legs, and the gait is symmetric by construction.
"""

from typing import Any, ClassVar

import numpy as np

from ppomux.envs.robocup.t1 import CYCLE, LEGS, Percept
from ppomux.envs.robocup.task import Task

STEP_CYCLES = 12  # from one foot's lift-off to the other's
SMOOTHING = 0.12  # per cycle, for the mean velocity: enough to hide most of the sway within a step
COMMAND_LOW, COMMAND_HIGH = np.array([-0.6, -0.4, -1.0]), np.array([1.6, 0.4, 1.0])  # m/s, m/s, rad/s
MODERATE_LOW, MODERATE_HIGH = (-0.4, -0.3, -0.8), (1.0, 0.3, 0.8)  # the range of `ppomux eval`'s table
COMMAND_RAMP = np.array([0.04, 0.04, 0.08])  # the most that the followed command changes in a cycle
COMMAND_STEPS = 150  # between two random commands
SETTLE_STEPS = 100  # left out of the measured speeds

# The scripted stride, for the swinging leg and then the standing one: sin φ · LIFT + cos φ · (command @ STRIDE).
LIFT = 0.25 * np.array([-1, 0, 0, 2, -1, 0, 0, 0, 0, 0, 0, 0])
_SWING = STEP_CYCLES * CYCLE * np.array([[1, 0, 0, 0, -1, 0], [0, -1, 0, 0, 0, 1], [0, 0, -0.5, 0, 0, 0]])
STRIDE = np.hstack([_SWING, -_SWING])
_PHASE = (np.arange(2 * STEP_CYCLES) % STEP_CYCLES + 0.5) * np.pi / STEP_CYCLES
_CLOCK = np.stack([np.sin(_PHASE), np.cos(_PHASE)], axis=1)
# How much higher the left foot should be than the right. A foot follows its command two and a half cycles late.
_FOOT_LEAD = 0.06 * np.sin((np.arange(2 * STEP_CYCLES) - 2) * np.pi / STEP_CYCLES)

# In the mirror the legs change places, and whatever points sideways, rolls or turns changes sign.
LEG_ORDER, LEG_SIGNS = np.r_[6:12, 0:6], np.array([1, -1, -1, 1, 1, -1] * 2)
COMMAND_SIGNS = np.array([1, -1, -1])
MIRROR_ORDER = np.r_[0:18, 18 + LEG_ORDER, 30 + LEG_ORDER, 42 + LEG_ORDER]
MIRROR_SIGNS = np.r_[1, -1, 1, -1, 1, -1, 1, -1, 1, COMMAND_SIGNS, COMMAND_SIGNS, 1, 1, 1, np.tile(LEG_SIGNS, 3)]


class Walk(Task):
    """`reset(options={"command": (forward, sideways, turn)})` fixes an episode's command; otherwise it is random."""

    defaults: ClassVar = {
        "total_timesteps": 2_500_000,
        "num_envs": 20,
        "num_steps": 128,
        "num_minibatches": 5,
        "update_epochs": 5,
        "learning_rate": 8e-4,
        "gamma": 0.97,
        "gae_lambda": 0.92,
        "init_log_std": -1.0,
        "hidden": (256, 128),
    }
    weights: ClassVar = {
        "alive": 0.5,
        "forward": 2.0,
        "sideways": 1.5,
        "turn": 1.0,
        "stepping": 0.7,
        "tilt": -5.0,
        "height": -20.0,
        "rocking": -0.05,
        "sole_tilt": -0.7,
        "hip_yaw": -1.0,
        "action_change": -0.15,
        "feet_close": -5.0,
    }
    observation_layout: ClassVar = {
        "gravity": 3,
        "gyro": 3,
        "velocity": 3,
        "mean_velocity": 3,
        "command": 3,
        "clock": 2,
        "height": 1,
        "leg_angles": 12,
        "leg_speeds": 12,
        "last_action": 12,
    }
    action_size = 12
    action_limit = 4.0
    action_scale = 0.25
    nominal_pose = np.array([0, 0, 0, -1.4, 0, -0.4, 0, 1.4, 0, 0.4, 0, *[-0.25, 0, 0, 0.5, -0.25, 0] * 2])
    kp = np.array([*[10.0] * 2, *[25] * 8, 100, *[150, 150, 70, 150, 50, 40] * 2])
    kd = np.array([*[0.5] * 2, *[0.6] * 8, 3, *[5, 5, 2, 5, 1.5, 1.5] * 2])

    def __init__(self, num_envs: int, moderate: bool = False) -> None:
        super().__init__(num_envs)
        self.moderate = moderate
        self.wanted = np.zeros((num_envs, 3))  # forward, sideways, turn
        self.command = np.zeros((num_envs, 3))  # ramps towards `wanted`
        self.fixed = np.zeros(num_envs, bool)
        self.clock = np.zeros(num_envs, np.int64)  # cycles into the gait; the left leg swings first
        self.position = np.zeros((num_envs, 3))
        self.velocity = np.zeros((num_envs, 3))  # forward, sideways, up
        self.mean_velocity = np.zeros((num_envs, 3))  # forward, sideways, turn
        self.action = np.zeros((num_envs, 12))  # for the real left and right leg
        self.action_change = np.zeros(num_envs)
        self.heading = np.zeros(num_envs)
        self.travel = np.zeros((num_envs, 3))  # the sum of forward, sideways and turning speeds since settling
        self.settled_at = np.zeros((num_envs, 3))

    def reset_targets(self, rng: np.random.Generator) -> np.ndarray:
        return np.minimum(np.arange(1, 17) / 10, 1)[:, None] * self.nominal_pose

    def begin(self, env: int, percept: Percept, options: dict[str, Any]) -> None:
        for state in (self.command, self.velocity, self.mean_velocity, self.action, self.travel):
            state[env] = 0
        self.position[env], self.heading[env] = percept.position[0], percept.heading[0]
        self.clock[env] = STEP_CYCLES * self.rngs[env].integers(2)
        self.fixed[env] = "command" in options
        self.wanted[env] = options["command"] if self.fixed[env] else self._random_command(env)

    def steer(self, ids: np.ndarray, percept: Percept) -> None:
        """Set `wanted`. It runs after every step."""
        for env in ids[self.steps[ids] % COMMAND_STEPS == 0]:
            if not self.fixed[env]:
                self.wanted[env] = self._random_command(env)

    def targets(self, ids: np.ndarray, actions: np.ndarray) -> np.ndarray:
        clock, command = self.clock[ids], self.command[ids]
        mirrored, wave = (clock >= STEP_CYCLES)[:, None], _CLOCK[clock]
        stride = np.where(mirrored, command * COMMAND_SIGNS, command) @ STRIDE
        offsets = self.action_scale * actions + wave[:, :1] * LIFT + wave[:, 1:] * stride
        actions, offsets = _mirror(np.array([actions, offsets]), mirrored, LEG_ORDER, LEG_SIGNS)
        self.action_change[ids] = _squares(actions - self.action[ids]) / 12
        self.action[ids] = actions
        targets = np.repeat(self.nominal_pose[None], len(ids), axis=0)
        targets[:, LEGS] += offsets
        return targets

    def advance(self, ids: np.ndarray, percept: Percept) -> tuple[dict[str, np.ndarray], np.ndarray]:
        clock, command, gravity = self.clock[ids], self.command[ids], percept.gravity
        tracking = np.exp(np.abs(self._track_motion(ids, percept) - command) / (-0.5, -0.25, -0.6))
        legs, ankles = percept.angles[:, LEGS].reshape(-1, 2, 6), percept.ankles()
        between_feet = ankles[:, 0] - ankles[:, 1]
        sole_pitch = legs[..., 0] + legs[..., 3] + legs[..., 4] + gravity[:, :1]
        sole_roll = legs[..., 1] + legs[..., 5] - gravity[:, 1:2]
        terms = {
            "alive": np.ones(len(ids)),
            "forward": tracking[:, 0],
            "sideways": tracking[:, 1],
            "turn": tracking[:, 2],
            "stepping": np.exp((np.vecdot(between_feet, gravity) + _FOOT_LEAD[clock]) ** 2 / -0.0015),
            "tilt": _squares(gravity[:, :2]),
            "height": (percept.height - 0.65) ** 2,
            "rocking": _squares(percept.gyro[:, :2]),
            "sole_tilt": _squares(sole_pitch) + _squares(sole_roll),
            "hip_yaw": _squares(legs[..., 2]),
            "action_change": self.action_change[ids],
            "feet_close": np.maximum(0.14 - between_feet[:, 1], 0),
        }
        self.clock[ids] = (clock + 1) % (2 * STEP_CYCLES)
        self.steer(ids, percept)
        self.command[ids] = command + np.minimum(np.maximum(self.wanted[ids] - command, -COMMAND_RAMP), COMMAND_RAMP)
        return terms, _fallen(percept)

    def reward(self, total: np.ndarray, terminated: np.ndarray) -> np.ndarray:
        return np.maximum(total, 0) * CYCLE  # never negative, so falling is never a way out

    def observe(self, ids: np.ndarray, percept: Percept) -> np.ndarray:
        clock = self.clock[ids]
        parts = [
            percept.gravity,
            percept.gyro,
            self.velocity[ids],
            self.mean_velocity[ids],
            self.command[ids],
            _CLOCK[clock],
            percept.height[:, None],
            percept.angles[:, LEGS],
            percept.speeds[:, LEGS],
            self.action[ids],
        ]
        return _mirror(np.concatenate(parts, axis=1), (clock >= STEP_CYCLES)[:, None], MIRROR_ORDER, MIRROR_SIGNS)

    def metrics(self, env: int, terminated: bool) -> dict[str, float]:
        metrics = super().metrics(env, terminated)
        if self.fixed[env] and (steps := self.steps[env] - SETTLE_STEPS) > 0:
            metrics |= dict(zip(("forward", "sideways", "turn"), self.travel[env] / steps, strict=True))
            metrics["drift"] = np.hypot(*(self.position[env] - self.settled_at[env])[:2]) / (steps * CYCLE)
        return metrics

    def describe(self) -> dict[str, Any]:
        tables = {
            "command_ramp": COMMAND_RAMP,
            "command_low": COMMAND_LOW,
            "command_high": COMMAND_HIGH,
            "lift": LIFT,
            "stride": STRIDE,
            "observation_mirror_order": MIRROR_ORDER,
            "observation_mirror_signs": MIRROR_SIGNS,
            "action_mirror_order": LEG_ORDER,
            "action_mirror_signs": LEG_SIGNS,
        }
        gait = {name: table.tolist() for name, table in tables.items()}
        return super().describe() | {"gait": {"step_cycles": STEP_CYCLES, "smoothing": SMOOTHING, **gait}}

    def _track_motion(self, ids: np.ndarray, percept: Percept) -> np.ndarray:
        """Derive velocities from the change of pose, as no sensor gives them. Return the new mean velocity."""
        heading, mean = percept.heading, self.mean_velocity[ids]
        velocity = (percept.position - self.position[ids]) / CYCLE
        plane = (velocity[:, 0] + 1j * velocity[:, 1]) * np.exp(-1j * heading)  # turned into the robot's heading
        velocity[:, 0], velocity[:, 1] = plane.real, plane.imag
        motion = velocity.copy()
        motion[:, 2] = ((heading - self.heading[ids] + np.pi) % (2 * np.pi) - np.pi) / CYCLE
        mean += SMOOTHING * (motion - mean)
        self.position[ids], self.heading[ids] = percept.position, heading
        self.velocity[ids], self.mean_velocity[ids] = velocity, mean
        if self.fixed.any():
            self.travel[ids] += motion
            settling = ids[self.steps[ids] == SETTLE_STEPS]
            self.travel[settling], self.settled_at[settling] = 0, self.position[settling]
        return mean

    def _random_command(self, env: int) -> np.ndarray:
        rng = self.rngs[env]
        low, high = (MODERATE_LOW, MODERATE_HIGH) if self.moderate else (COMMAND_LOW, COMMAND_HIGH)
        command = rng.uniform(low, high) * (rng.random(3) > (0.25, 0.4, 0.4))
        if not self.moderate:
            command[1:] *= np.clip(1.25 - 0.7 * command[0], 0.25, 1)  # no sharp turns at a run
        return command


def _fallen(percept: Percept) -> np.ndarray:
    return (percept.height < 0.45) | (percept.gravity[:, 2] > -np.sqrt(0.5))  # low, or tilted past 45°


def _mirror(values: np.ndarray, mirrored: np.ndarray, order: np.ndarray, signs: np.ndarray) -> np.ndarray:
    return np.where(mirrored, values.take(order, axis=-1) * signs, values)


def _squares(rows: np.ndarray) -> np.ndarray:
    return np.vecdot(rows, rows)
