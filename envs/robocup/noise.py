"""Noise on what robots sense. It is added in the trainer's process, so it is the same on every server."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ppomux.envs.robocup.t1 import FIELD_OF_VIEW, SENSOR_VALUES, SIGHT, Percept
from ppomux.net.errors import PpomuxError

BLOCK = 32  # cycles whose random numbers a robot draws at once
FARTHEST = 30.0  # metres to an object that vision takes for another


@dataclass(frozen=True)
class Noise:
    """Standard deviations in SI units, and chances. Each value gets a new draw in every cycle."""

    COMING: ClassVar["Noise"]  # the vision of the official server's development version

    orientation: float = 0.0  # about each axis
    position: float = 0.0
    gyro: float = 0.0
    acceleration: float = 0.0
    angles: float = 0.0  # of the joints
    speeds: float = 0.0
    distance: float = 0.0  # of a seen object, as a share of it
    direction: float = 0.0  # its azimuth, and its elevation
    missed: float = 0.0  # the chance that an object in view is not reported
    mistaken: float = 0.0  # the chance that its report is that of something else, anywhere in view

    def __post_init__(self) -> None:
        if not all(0 <= value < np.inf for value in vars(self).values()) or self.missed + self.mistaken > 1:
            raise PpomuxError(f"a Noise takes spreads from 0 up, and chances that add up to at most 1, got {self}")

    def __or__(self, other: "Noise") -> "Noise":
        """Both kinds of noise. Where they differ, the larger value holds."""
        return Noise(*map(max, vars(self).values(), vars(other).values()))


Noise.COMING = Noise(distance=0.01, direction=np.radians(0.5), missed=0.01, mistaken=0.05)


class Static:
    """Draws each robot's noise from that robot's own generator, so that a seed fixes it in any order of steps."""

    def __init__(self, rngs: Sequence[np.random.Generator], objects: int) -> None:
        """`objects` is the number of things that vision can report."""
        self._rngs, self._objects = rngs, objects
        self._normal = np.zeros((len(rngs), BLOCK, SENSOR_VALUES + 3 * objects))
        self._uniform = np.zeros((len(rngs), BLOCK, objects, 4))
        self.used = np.full(len(rngs), BLOCK)  # of each robot's block

    def __call__(self, noise: Noise, ids: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Noisy copies of some robots' percepts."""
        for robot in ids[self.used[ids] == BLOCK].tolist():
            self._rngs[robot].standard_normal(out=self._normal[robot])
            self._rngs[robot].random(out=self._uniform[robot])
            self.used[robot] = 0
        normal, uniform = self._normal[ids, self.used[ids]], self._uniform[ids, self.used[ids]]
        self.used[ids] += 1

        noisy = Percept(values.copy())
        # A small turn about each axis moves a quaternion by half its angle. The part along it only changes its length.
        torso = np.repeat([noise.orientation / 2, noise.position, noise.gyro, noise.acceleration], [4, 3, 3, 3])
        spreads = np.concatenate([torso, np.resize([noise.angles, noise.speeds], SENSOR_VALUES - len(torso))])
        noisy.values[:, :SENSOR_VALUES] += spreads * normal[:, :SENSOR_VALUES]
        if self._objects and (noise.distance or noise.direction or noise.missed or noise.mistaken):
            columns = np.r_[SIGHT, Percept.others_at(values.shape[1])]
            true, luck = values[:, columns].reshape(len(ids), -1, 3), uniform[..., :1]
            errors = normal[:, SENSOR_VALUES:].reshape(true.shape) * (noise.distance, noise.direction, noise.direction)
            errors[..., 0] *= true[..., 0]
            view = np.radians(FIELD_OF_VIEW)
            other = (1, -view, -view) + uniform[..., 1:] * (FARTHEST - 1, 2 * view, 2 * view)
            seen = np.where(luck < noise.mistaken, other, true + errors) * (luck < 1 - noise.missed)
            noisy.values[:, columns] = (seen * (true[..., :1] > 0)).reshape(len(ids), -1)
        return noisy.values
