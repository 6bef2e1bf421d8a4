"""What a task may change in a robot's world, and how that travels to our servers. No I/O."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppomux.envs.robocup.t1 import JOINTS

BALL_RADIUS = 0.11
LARGEST = 1e4


@dataclass(frozen=True)
class Change:
    """It is made just before a cycle's physics. Units are SI, and what is None stays as it is."""

    position: Any = None  # of the torso on the field: x, y, z
    quaternion: Any = None  # w, x, y, z
    velocity: Any = None  # on the field
    spin: Any = None  # in the torso's frame, as the gyro reads it
    angles: Any = None  # of the 23 joints
    speeds: Any = None
    push: Any = None  # it is added to the velocity
    ball_position: Any = None  # placing the ball stops it, unless it gets a velocity too
    ball_velocity: Any = None
    # These last until the next reset.
    mass: float | None = None  # a factor on all the robot's parts
    payload: float | None = None  # kilograms more in the torso
    friction: float | None = None  # of the robot's parts; 1 in a match

    @staticmethod
    def upright(x: float, y: float, heading: float, height: float = 0.6735) -> "Change":
        """The robot at rest with straight joints, as a beam or the referee leaves it."""
        still, straight = np.zeros(3), np.zeros(JOINTS)
        turn = np.cos(heading / 2), 0, 0, np.sin(heading / 2)
        return Change((x, y, height), turn, velocity=still, spin=still, angles=straight, speeds=straight)

    def __or__(self, other: "Change") -> "Change":
        """Both changes. Where they differ, the other wins."""
        return dataclasses.replace(self, **other.given())

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


_RANGES = {"mass": (0.5, 2), "payload": (-5, 100), "friction": (0.01, 10)}
_SHAPES: dict[str, tuple[int, ...]] = {field.name: (3,) for field in dataclasses.fields(Change)}
_SHAPES |= {"quaternion": (4,), "angles": (JOINTS,), "speeds": (JOINTS,), **dict.fromkeys(_RANGES, ())}
AS_BUILT = Change(mass=1.0, payload=0.0, friction=1.0)


def encode(change: Change) -> bytes:
    """The change has been `checked`."""
    return json.dumps({name: np.asarray(values).tolist() for name, values in change.given().items()}).encode()


def decode(text: bytes) -> Change:
    given = json.loads(text)
    if not isinstance(given, dict) or given.keys() - _SHAPES.keys():
        raise ValueError("it does not hold the fields of a Change")
    return Change(**checked(given))


def checked(given: dict[str, Any]) -> dict[str, Any]:
    arrays = {}
    for name, value in given.items():
        low, high = _RANGES.get(name, (-LARGEST, LARGEST))
        arrays[name] = values = np.asarray(value)
        if (
            values.shape != _SHAPES[name]
            or values.dtype.kind not in "iuf"
            or not low <= values.min() <= values.max() <= high
        ):
            count = f"{_SHAPES[name][0]} numbers" if _SHAPES[name] else "a number"
            raise ValueError(f"{name} must be {count} from {low:g} to {high:g}, got {value!r:.80}")
    if "quaternion" in arrays and abs(np.linalg.norm(arrays["quaternion"]) - 1) > 0.01:
        raise ValueError(f"quaternion must be of length 1, got {given['quaternion']}")
    return arrays
