"""The Booster T1 as an agent sees it: its motors, its sensors, and what follows from them."""

from typing import Any

import numpy as np

from ppomux.net.errors import PpomuxError

CYCLE = 0.02  # seconds
SUBSTEPS = 4  # physics steps in a cycle

_LIMBS = {"h": 2, "la": 4, "ra": 4, "t": 1, "ll": 6, "rl": 6}  # head, arms, waist, legs
MOTORS = tuple(f"{limb}e{n + 1}" for limb, count in _LIMBS.items() for n in range(count))
JOINT_SENSORS = tuple(f"q_{limb}j{n + 1}" for limb, count in _LIMBS.items() for n in range(count))
JOINTS = len(MOTORS)
HEAD = slice(0, 2)  # yaw, pitch
WAIST = 10
LEGS = slice(11, 23)  # left then right: hip pitch, hip roll, hip yaw, knee, ankle pitch, ankle roll

# A percept's numbers in wire order: quaternion, position, gyro, accelerometer, then each joint's angle and speed.
TORSO_VALUES = 13
SENSOR_VALUES = TORSO_VALUES + 2 * JOINTS
WIRE_TO_SI = np.concatenate([np.ones(7), np.full(3, np.pi / 180), np.ones(3), np.full(2 * JOINTS, np.pi / 180)])
# A task with a ball gets what vision reports of it too, and then its true position and velocity.
SIGHT, TRUTH = slice(SENSOR_VALUES, SENSOR_VALUES + 3), slice(SENSOR_VALUES + 3, SENSOR_VALUES + 9)
BALL_TO_SI = np.array([1, np.pi / 180, np.pi / 180, *[1] * 6])
# In a shared world, what vision reports of each robot's markers follows, and then which robots and ball it touches.
MARKERS = ("head", "lfoot", "rfoot")
FIELD_OF_VIEW = 60  # degrees from the camera's axis, both ways
_HIPS = np.array([[0.106], [-0.106]])  # to the left of their middle

# Each row of the rotation matrix is a quadratic form of the quaternion (w, x, y, z). One product with this table
# gives the five entries that tasks need, several times faster than a general rotation class on small batches.
_FORMS = np.zeros((4, 4, 6))
_FORMS[0, 2, 0], _FORMS[1, 3, 0] = 2, -2  # gravity x
_FORMS[0, 1, 1], _FORMS[2, 3, 1] = -2, -2  # gravity y
_FORMS[..., 2] = np.diag([-1, 1, 1, -1])  # gravity z
_FORMS[..., 3] = np.diag([1, 1, -1, -1])  # the torso's x axis along the field's x
_FORMS[0, 3, 4], _FORMS[1, 2, 4] = 2, 2  # ... and along the field's y
_FORMS[..., 5] = np.eye(4)  # the quaternion's squared length


def wrap(angle: np.ndarray) -> np.ndarray:
    """The same angle, between −π and π."""
    return (angle + np.pi) % (2 * np.pi) - np.pi


def turned(x: Any, y: Any, angle: Any) -> tuple[np.ndarray, np.ndarray]:
    """The vector (x, y), turned by an angle from x towards y."""
    cos, sin = np.cos(angle), np.sin(angle)
    return cos * x - sin * y, sin * x + cos * y


def to_si(ball: bool, robots: int = 1) -> np.ndarray:
    """The factor from the wire's unit, for each value of a percept in such a world."""
    if robots == 1:
        return np.concatenate([WIRE_TO_SI, BALL_TO_SI]) if ball else WIRE_TO_SI
    return np.concatenate([WIRE_TO_SI, BALL_TO_SI, np.tile(BALL_TO_SI[:3], robots * len(MARKERS)), np.ones(robots + 1)])


def ankles(legs: np.ndarray) -> np.ndarray:
    """`Percept.ankles`, for any rows of 12 leg angles."""
    legs = legs.reshape(-1, 2, 6).T[:4].copy()  # NumPy is quicker on rows that lie together
    sin, cos = np.sin(legs), np.cos(legs)
    x, z = -0.014 - 0.28 * sin[3], -0.215854 - 0.28 * cos[3]  # shank and thigh, in the thigh's frame
    x, y = x * cos[2], x * sin[2]  # hip yaw
    y, z = y * cos[1] - z * sin[1], y * sin[1] + z * cos[1] - 0.02  # hip roll
    x, z = x * cos[0] + z * sin[0], z * cos[0] - x * sin[0]  # hip pitch
    return np.concatenate([x[None], (y + _HIPS)[None], z[None]]).T


class Percept:
    """What a batch of robots sense, one row each, in metres, radians and seconds."""

    def __init__(self, values: np.ndarray, noisy: np.ndarray | None = None, others: np.ndarray | None = None) -> None:
        """`noisy` is the same values with a task's noise. `others` is `robots`, if the values do not hold that."""
        self.values, self._noisy, self._others = values, noisy, others
        self.quaternion = values[:, 0:4]  # w, x, y, z
        self.position = values[:, 4:7]  # of the torso, on the field
        self.height = values[:, 6]
        self.gyro = values[:, 7:10]  # in the torso's frame: x forward, y left, z up
        self.acceleration = values[:, 10:13]
        self.angles = values[:, 13:SENSOR_VALUES:2]
        self.speeds = values[:, 14:SENSOR_VALUES:2]
        self._turned: np.ndarray | None = None

    def __getitem__(self, rows: np.ndarray) -> "Percept":
        return Percept(
            self.values[rows], *(None if part is None else part[rows] for part in (self._noisy, self._others))
        )

    def sensed(self) -> "Percept":
        """What an agent has of it: the values with their noise, and nothing that only a simulator knows."""
        if self._noisy is None and self.values.shape[1] <= SIGHT.stop:
            return self
        values = self.values if self._noisy is None else self._noisy
        return Percept(values[:, : SIGHT.stop], others=values[:, self.others_at(values.shape[1])])

    @staticmethod
    def others_at(width: int) -> slice:
        """The columns of what vision reports of the robots."""
        per_robot = 3 * len(MARKERS)
        return slice(TRUTH.stop, TRUTH.stop + max(0, width - TRUTH.stop) // (per_robot + 1) * per_robot)

    def _rotation(self) -> np.ndarray:
        if self._turned is None:
            products = (self.quaternion[:, :, None] * self.quaternion[:, None, :]).reshape(-1, 16)
            forms = products @ _FORMS.reshape(16, 6)
            self._turned = (
                forms / forms[:, 5:]
            )  # the wire cuts digits off, so the quaternion is not quite of length one
        return self._turned

    @property
    def gravity(self) -> np.ndarray:
        """The unit vector that points down, in the torso's frame."""
        return self._rotation()[:, :3]

    @property
    def heading(self) -> np.ndarray:
        """The angle from the field's x axis to the torso's."""
        rotation = self._rotation()
        return np.arctan2(rotation[:, 4], rotation[:, 3])

    @property
    def ball(self) -> np.ndarray:
        """Its distance, azimuth and elevation from the camera. Zeros if it is not seen, as in every second cycle."""
        if self.values.shape[1] < SIGHT.stop:
            raise PpomuxError("only a task with has_ball = True sees a ball, and its controller needs sees_ball = True")
        return self.values[:, SIGHT]

    @property
    def sees_ball(self) -> np.ndarray:
        return self.ball[:, 0] > 0

    @property
    def true_ball(self) -> np.ndarray:
        """Its position and velocity on the field, [robots, 6]. No agent has them in a match."""
        if self.values.shape[1] < TRUTH.stop:
            raise PpomuxError("true_ball is for the rewards and the critic of a task with has_ball, never for observe")
        return self.values[:, TRUTH]

    @property
    def robots(self) -> np.ndarray:
        """Like `ball`, for the head and the two feet of each robot in its world: [robots, robots in a world, 3, 3]."""
        others = self.values[:, self.others_at(self.values.shape[1])] if self._others is None else self._others
        if not others.shape[1]:
            raise PpomuxError("only a task with several robots sees any, and its controller does not")
        return others.reshape(len(others), -1, len(MARKERS), 3)

    @property
    def touches(self) -> np.ndarray:
        """Whether it touches each robot of its world at the cycle's end, and last the ball. No agent knows that."""
        if self.values.shape[1] <= TRUTH.stop:
            raise PpomuxError(
                "touches is for the rewards and the critic of a task with several robots, never for observe"
            )
        return self.values[:, self.others_at(self.values.shape[1]).stop :] > 0

    def seen_ball(self) -> np.ndarray:
        """Where on the field vision puts the ball, [robots, 3]. It means something only where `sees_ball`."""
        return self.position + self.from_torso(self.ball)

    def from_torso(self, seen: np.ndarray) -> np.ndarray:
        """From the torso to an object that vision reports, along the field's axes. This reads no position."""
        distance, azimuth, elevation = seen[:, 0], seen[:, 1], seen[:, 2]
        level, z = turned(distance + 0.005, 0 * distance, elevation)  # the wire cuts the distance down to centimetres
        x, y = turned(level, 0 * level, azimuth)
        z, x = turned(z + 0.12, x + 0.05, self.angles[:, 1])  # from the camera to the neck, and on to the torso
        x, y = turned(x, y, self.angles[:, 0])
        offset = np.stack([x + 0.0625, y, z + 0.30485], axis=1)
        unit = self.quaternion / np.linalg.norm(self.quaternion, axis=1, keepdims=True)
        across = 2 * np.cross(unit[:, 1:], offset)
        return offset + unit[:, :1] * across + np.cross(unit[:, 1:], across)

    def up_to(self, values: int) -> "Percept":
        """The percept without what follows so many values."""
        return self if self.values.shape[1] <= values and self._others is None else Percept(self.values[:, :values])

    def ankles(self) -> np.ndarray:
        """Where the ankles are in the torso's frame, from the middle of the hips: [robot, left or right, xyz]."""
        return ankles(self.angles[:, LEGS])
