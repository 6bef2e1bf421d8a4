"""The Booster T1 as an agent sees it: its motors, its sensors, and what follows from them."""

import numpy as np

from ppomux.net.errors import PpomuxError

CYCLE = 0.02  # seconds
SUBSTEPS = 4  # physics steps in a cycle

_LIMBS = {"h": 2, "la": 4, "ra": 4, "t": 1, "ll": 6, "rl": 6}  # head, arms, waist, legs
MOTORS = tuple(f"{limb}e{n + 1}" for limb, count in _LIMBS.items() for n in range(count))
JOINT_SENSORS = tuple(f"q_{limb}j{n + 1}" for limb, count in _LIMBS.items() for n in range(count))
JOINTS = len(MOTORS)
WAIST = 10
LEGS = slice(11, 23)  # left then right: hip pitch, hip roll, hip yaw, knee, ankle pitch, ankle roll

# A percept's numbers in wire order: quaternion, position, gyro, accelerometer, then each joint's angle and speed.
TORSO_VALUES = 13
SENSOR_VALUES = TORSO_VALUES + 2 * JOINTS
WIRE_TO_SI = np.concatenate([np.ones(7), np.full(3, np.pi / 180), np.ones(3), np.full(2 * JOINTS, np.pi / 180)])
# A task with a ball gets what vision reports of it too, and then its true position and velocity.
SIGHT, TRUTH = slice(SENSOR_VALUES, SENSOR_VALUES + 3), slice(SENSOR_VALUES + 3, SENSOR_VALUES + 9)
BALL_TO_SI = np.array([1, np.pi / 180, np.pi / 180, *[1] * 6])
FIELD_OF_VIEW = 60  # degrees from the camera's axis, both ways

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


def turned(x: np.ndarray, y: np.ndarray, angle: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The vector (x, y), turned by an angle from x towards y."""
    cos, sin = np.cos(angle), np.sin(angle)
    return cos * x - sin * y, sin * x + cos * y


class Percept:
    """What a batch of robots sense, one row each, in metres, radians and seconds."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values
        self.quaternion = values[:, 0:4]  # w, x, y, z
        self.position = values[:, 4:7]  # of the torso, on the field
        self.height = values[:, 6]
        self.gyro = values[:, 7:10]  # in the torso's frame: x forward, y left, z up
        self.acceleration = values[:, 10:13]
        self.angles = values[:, 13:SENSOR_VALUES:2]
        self.speeds = values[:, 14:SENSOR_VALUES:2]
        self._turned: np.ndarray | None = None

    def __getitem__(self, rows: np.ndarray) -> "Percept":
        return Percept(self.values[rows])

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
            raise PpomuxError("only a task with has_ball = True sees a ball, and a controller gets it as its command")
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

    def seen_ball(self) -> np.ndarray:
        """Where on the field vision puts the ball, [robots, 3]. It means something only where `sees_ball`."""
        distance, azimuth, elevation = self.ball.T
        level, z = turned(distance + 0.005, 0 * distance, elevation)  # the wire cuts the distance down to centimetres
        x, y = turned(level, 0 * level, azimuth)
        z, x = turned(z + 0.12, x + 0.05, self.angles[:, 1])  # from the camera to the neck, and on to the torso
        x, y = turned(x, y, self.angles[:, 0])
        offset = np.stack([x + 0.0625, y, z + 0.30485], axis=1)
        unit = self.quaternion / np.linalg.norm(self.quaternion, axis=1, keepdims=True)
        across = 2 * np.cross(unit[:, 1:], offset)
        return self.position + offset + unit[:, :1] * across + np.cross(unit[:, 1:], across)

    def up_to(self, values: int) -> "Percept":
        """The percept without what follows so many values."""
        return self if self.values.shape[1] <= values else Percept(self.values[:, :values])

    def ankles(self) -> np.ndarray:
        """Where the ankles are in the torso's frame, from the middle of the hips: [robot, left or right, xyz]."""
        legs = self.angles[:, LEGS].reshape(-1, 2, 6).T[:4].copy()  # NumPy is quicker on rows that lie together
        sin, cos = np.sin(legs), np.cos(legs)
        x, z = -0.014 - 0.28 * sin[3], -0.215854 - 0.28 * cos[3]  # shank and thigh, in the thigh's frame
        x, y = x * cos[2], x * sin[2]  # hip yaw
        y, z = y * cos[1] - z * sin[1], y * sin[1] + z * cos[1] - 0.02  # hip roll
        x, z = x * cos[0] + z * sin[0], z * cos[0] - x * sin[0]  # hip pitch
        y[0] += 0.106
        y[1] -= 0.106
        return np.array([x, y, z]).T
