"""The walk's controller: all that lies between the sensors and the policy, and between the policy and the motors.

Two things make it quick to learn. A gait clock lifts each foot in turn and swings the legs in step with the command,
so the policy only has to correct a rough stride. And the policy always steps with its left leg: while the right one
swings, it sees and acts in a mirror. So every step teaches both legs, and the gait is symmetric by construction.
"""

from typing import Any, ClassVar, NamedTuple

import numpy as np

from ppomux.envs.robocup.controller import LEG_JOINTS, PLANAR, SPIN, VECTOR, Controller, unchanged
from ppomux.envs.robocup.t1 import CYCLE, LEGS, Percept, wrap

SMOOTHING = 0.12  # per cycle, for the mean velocity: enough to hide most of the sway within a step

# A command is a forward and a sideways speed in m/s, and a turning rate in rad/s.
COMMAND_LOW, COMMAND_HIGH = np.array([-0.6, -0.4, -1.0]), np.array([1.6, 0.4, 1.0])
COMMAND_RAMP = np.array([0.04, 0.04, 0.08])  # the most that the followed command changes in a cycle


def leg(pitch: float = 0, roll: float = 0, yaw: float = 0, knee: float = 0, toe: float = 0, edge: float = 0) -> list:
    """One leg's angles: the hip's three, the knee, and the ankle's pitch and roll."""
    return [pitch, roll, yaw, knee, toe, edge]


# The scripted stride, for the swinging leg and then the standing one, is sin φ · LIFT + cos φ · (travel @ STRIDE), as
# the phase φ runs from 0 to π in a step. The ankle always undoes the hip, so that the sole stays level.
LIFT = np.array(leg(pitch=-0.25, knee=0.5, toe=-0.25) + leg())
_SWING = np.array([leg(pitch=1, toe=-1), leg(roll=-1, edge=1), leg(yaw=-0.5)])
STRIDE = np.hstack([_SWING, -_SWING])


class Gait(NamedTuple):
    started: Any  # 0 until the first percept
    clock: Any  # cycles into a pair of steps; the left leg swings first
    command: Any  # it ramps towards the wanted one
    position: Any
    heading: Any
    velocity: Any  # forward, sideways, up
    motion: Any  # forward, sideways, turn
    mean_velocity: Any  # the motion, smoothed
    action: Any  # the last one, for the real left and right leg


class WalkController(Controller[Gait]):
    step_cycles = 12  # from one foot's lift-off to the other's
    lift, ramp = LIFT, COMMAND_RAMP
    state_widths = Gait(
        started=1, clock=1, command=3, position=3, heading=1, velocity=3, motion=3, mean_velocity=3, action=12
    )
    observation: ClassVar = {
        "gravity": VECTOR,
        "gyro": SPIN,
        "velocity": VECTOR,
        "mean_velocity": PLANAR,
        "command": PLANAR,
        "clock": unchanged(2),
        "height": unchanged(1),
        "leg_angles": LEG_JOINTS,
        "leg_speeds": LEG_JOINTS,
        "last_action": LEG_JOINTS,
    }
    action_size, action_limit, action_scale = 12, 4.0, 0.25
    # Head, left and right arm, waist, and the two legs.
    nominal_pose = np.array([0, 0, 0, -1.4, 0, -0.4, 0, 1.4, 0, 0.4, 0, *leg(pitch=-0.25, knee=0.5, toe=-0.25) * 2])
    kp = np.array([*[10.0] * 2, *[25] * 8, 100, *leg(150, 150, 70, 150, 50, 40) * 2])
    kd = np.array([*[0.5] * 2, *[0.6] * 8, 3, *leg(5, 5, 2, 5, 1.5, 1.5) * 2])

    def sense(self, state: Gait, percept: Percept, command: np.ndarray) -> Gait:
        # No sensor gives a velocity, so it is the change of pose, turned into the robot's heading.
        heading, per_second = percept.heading[:, None], state.started / CYCLE
        moved = (percept.position - state.position) * per_second
        x, y, up = moved[:, 0:1], moved[:, 1:2], moved[:, 2:3]
        cos, sin = np.cos(heading), np.sin(heading)
        forward, sideways = cos * x + sin * y, cos * y - sin * x
        motion = np.concatenate([forward, sideways, wrap(heading - state.heading) * per_second], axis=1)
        ramp = np.minimum(np.maximum(command - state.command, -self.ramp), self.ramp)
        return state._replace(
            started=np.ones((len(heading), 1)),
            clock=(state.clock + state.started) % (2 * self.step_cycles),
            command=state.command + state.started * ramp,
            position=percept.position,
            heading=heading,
            velocity=np.concatenate([forward, sideways, up], axis=1),
            motion=motion,
            mean_velocity=state.mean_velocity + SMOOTHING * (motion - state.mean_velocity),
        )

    def terms(self, state: Gait, percept: Percept) -> dict[str, np.ndarray]:
        """The terms of the observation, before the mirror. A subclass may add its own."""
        phase, _ = self.phase(state.clock)
        return {
            "gravity": percept.gravity,
            "gyro": percept.gyro,
            "velocity": state.velocity,
            "mean_velocity": state.mean_velocity,
            "command": state.command,
            "clock": np.concatenate([np.sin(phase), np.cos(phase)], axis=1),
            "height": percept.height[:, None],
            "leg_angles": percept.angles[:, LEGS],
            "leg_speeds": percept.speeds[:, LEGS],
            "last_action": state.action,
        }

    def observe(self, state: Gait, percept: Percept) -> np.ndarray:
        return self.mirror(self.join(**self.terms(state, percept)), state.clock >= self.step_cycles)

    def act(self, state: Gait, action: np.ndarray) -> tuple[Gait, np.ndarray]:
        phase, right_swings = self.phase(state.clock)
        travel = PLANAR(state.command, right_swings) * (self.step_cycles * CYCLE)  # in one step
        stride = np.sin(phase) * self.lift + np.cos(phase) * (travel @ STRIDE)
        legs = LEG_JOINTS(stride + self.action_scale * action, right_swings)
        upper_body = np.zeros((len(action), LEGS.start))
        targets = self.nominal_pose + np.concatenate([upper_body, legs], axis=1)
        return state._replace(action=LEG_JOINTS(action, right_swings)), targets

    def phase(self, clock: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """φ in the middle of this cycle, and whether the step is the right leg's."""
        return (clock % self.step_cycles + 0.5) * (np.pi / self.step_cycles), clock >= self.step_cycles

    def describe(self) -> dict[str, Any]:
        gait = {
            "step_cycles": self.step_cycles,
            "smoothing": SMOOTHING,
            "command_ramp": self.ramp,
            "command_low": COMMAND_LOW,
            "command_high": COMMAND_HIGH,
            "lift": self.lift,
            "stride": self.step_cycles * CYCLE * STRIDE,
            "observation_mirror_order": self.mirror.order,
            "observation_mirror_signs": self.mirror.signs,
            "action_mirror_order": LEG_JOINTS.order,
            "action_mirror_signs": LEG_JOINTS.signs,
        }
        return {"gait": gait}
