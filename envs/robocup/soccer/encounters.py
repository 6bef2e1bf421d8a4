"""What happens on the draft when a robot comes near the ball or another robot: what happened in a similar recording.

Feet are not round, and no simple formula says where they send a ball or whom they trip. A policy would find the errors
of such a formula, and come to rely on them. An encounter is told from the robot's own place and heading, and mirrored
so that the other thing is to its left. benchmarks/fit_flat.py records them with these same functions.
"""

from typing import Any, NamedTuple

import numpy as np

from ppomux.envs.robocup.soccer.mind import DECISION

BALL_REACH, BODY_REACH, LYING_REACH = 0.4, 0.55, 0.95  # metres, beyond which nothing happens
BLUR = 0.5  # the noise on each value of a situation, so that one situation has many outcomes


class Encounters(NamedTuple):
    """Each is one row. The situations are scaled so that a difference of 1 matters about as much in any column."""

    who: tuple[np.ndarray, ...]  # the game, the robot, and any other robot
    situations: np.ndarray
    facing: np.ndarray
    mirror: np.ndarray

    def from_field(self, vectors: np.ndarray) -> np.ndarray:
        return _mirrored(vectors * self.facing.conj(), self.mirror)

    def to_field(self, vectors: np.ndarray) -> np.ndarray:
        return _mirrored(vectors, self.mirror) * self.facing


def with_the_ball(games: Any, way: np.ndarray, velocities: np.ndarray, solid: np.ndarray) -> Encounters:
    """A free ball would roll by `way`. An outcome says whether it is touched, and then its place and velocity."""
    closest = nearest_approach(games.ball[:, None] - games.place, way[:, None] - DECISION * velocities)
    rows, _ = who = np.nonzero(solid & (np.abs(closest) < np.where(games.down, LYING_REACH, BALL_REACH)))
    ball, down = games.ball_velocity[rows], games.down[who]
    vectors = closest[who] / (0.04 + 0.1 * down), velocities[who] / 0.35, ball / np.sqrt(np.abs(ball) + 1) / 0.35
    return _told(games, who, vectors, [down])


def with_robots(games: Any, velocities: np.ndarray, pairs: np.ndarray) -> Encounters:
    """At the velocities that they intend. An outcome has, for each, the change to its three speeds, and if it falls."""
    start, step = offsets(games, velocities)
    closest, lying = nearest_approach(start, step), games.down[:, None] * 1 + games.down[:, :, None]
    rows, ones, others = who = np.nonzero(pairs & (np.abs(closest) < np.choose(lying, [BODY_REACH, LYING_REACH, 0])))
    one, other = (rows, ones), (rows, others)
    vectors = [(start + step / 2)[who] / (0.07 + 0.1 * lying[who]), velocities[one] / 0.5, velocities[other] / 0.5]
    vectors.append(np.exp(1j * games.heading[other]) / 0.8)
    return _told(games, who, vectors, [flag[it] for flag in (games.down, games.passing) for it in (one, other)])


class Recordings:
    def __init__(self, situations: np.ndarray, outcomes: np.ndarray) -> None:
        self._situations, self._outcomes = np.ascontiguousarray(situations.T, np.float32), outcomes.astype(float)
        self._sizes = (self._situations**2).sum(0) / 2

    def recall(self, encounters: Encounters, rng: np.random.Generator) -> np.ndarray:
        """For each, the outcome of the nearest recorded situation."""
        blurred = rng.normal(encounters.situations, BLUR).astype(np.float32)
        return self._outcomes[(blurred @ self._situations - self._sizes).argmax(1)]


def offsets(games: Any, velocities: np.ndarray) -> tuple[np.ndarray, ...]:
    """For [game, one, other]: the way from the one robot to the other, and its change during this decision."""
    return tuple(part[:, None] - part[:, :, None] for part in (games.place, DECISION * velocities))


def nearest_approach(start: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Where a point that goes from `start` by `step` is nearest to 0."""
    return start + step * np.clip(-(start * step.conj()).real / (np.abs(step) ** 2 + 1e-9), 0, 1)


def _told(games: Any, who: tuple[np.ndarray, ...], vectors: Any, flags: list[np.ndarray]) -> Encounters:
    facing = np.exp(1j * games.heading[who[:2]])
    found = Encounters(who, np.empty(0), facing, np.where((vectors[0] * facing.conj()).imag < 0, -1, 1))
    seen = found.from_field(np.array(vectors))
    return found._replace(situations=np.concatenate([seen.real, seen.imag, 6 * np.array(flags)]).T)


def _mirrored(vectors: np.ndarray, mirror: np.ndarray) -> np.ndarray:
    return vectors.real + 1j * mirror * vectors.imag
