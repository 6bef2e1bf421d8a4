"""The draft pitch: robots and a ball as points on a plane, which move as the skills do on average, and err as they do.

benchmarks/fit_flat.py measures the numbers in flat.npz, and records its encounters. Each robot of a game draws its own
numbers from around those, so that a policy cannot come to rely on any one of them.
"""

from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from ppomux.envs.robocup.soccer import conduct, encounters, mind
from ppomux.envs.robocup.soccer.mind import DECISION
from ppomux.envs.robocup.soccer.rules import NOBODY, sides
from ppomux.envs.robocup.t1 import wrap
from ppomux.net.errors import PpomuxError

FITTED = Path(__file__).with_name("flat.npz")
SPREAD = 0.2  # of the logarithm of a drawn number
# These have less. A shot that is a metre short is no goal, so the policy must know how far the ball rolls.
WELL_KNOWN = {"launch": 0.01, "hardest": 0.015, "drag": 0.03, "walk_gain": 0.03}
VIEW = 0.97  # radians to either side of a head that looks down a little
LAGS = 6  # decisions for which a change of speed is felt
WAKING = 4  # the last decisions of a get-up, in which it sees again
BEHIND_THE_BALL = 0.3  # metres, where a passer stands
STRIKE_REACH, STRIKE_SPEED = 0.35, 1.0  # it misses a ball that is further from its due place, or faster
SOLID, BUMP = 0.2, 0.45  # metres between two robots: the least, and that at which they touch


def walk(speeds: np.ndarray, command: np.ndarray, model: Any) -> np.ndarray:
    """The next forward, sideways and turning speed: each follows its command with a lag, and a limit to its change."""
    change = model["walk_response"] * (model["walk_gain"] * command - speeds)
    return speeds + np.clip(change, -model["walk_change"], model["walk_change"])


def swaying(speeds: np.ndarray) -> np.ndarray:
    """A body lags and leans. So its true speeds are weighted sums of these, from the latest results of `walk`."""
    now, last, earlier = speeds[:3]
    forward, left = now[..., :1], now[..., 1:2]
    products = forward * now, forward * (last - earlier), left * now, forward * left**2
    return mind.join(now, last, earlier, *speeds[3:, ..., :1], *products)


def rolled(velocity: np.ndarray, drag: np.ndarray) -> np.ndarray:
    """A free ball's next velocity. It loses a fixed amount, and a share."""
    speed = np.abs(velocity) + 1e-9
    return velocity * np.maximum(1 - drag[..., 0] / speed - drag[..., 1], 0)


def haste(way: np.ndarray, speed: np.ndarray) -> np.ndarray:
    """What can fell a passer: bad luck, a start too near the ball, and a start from a fast walk."""
    return np.maximum([1 + 0 * way, 0.9 - way, speed - 0.6], 0)


class Flat:
    def __init__(self, count: int, robots: int, fitted: str | None = None) -> None:
        """`fitted` is another file like flat.npz."""
        self._fitted = _read(FITTED)
        if fitted is not None:
            self._fitted = _read(Path(fitted).expanduser(), like=self._fitted)
        self._touches, self._meetings = (
            encounters.Recordings(self._fitted.pop(name), self._fitted.pop(f"{name}_outcomes"))
            for name in ("touches", "meetings")
        )
        self._sway = self._fitted.pop("sway").reshape(-1, 3)
        self._drawn = {name: np.zeros((count, robots, len(values))) for name, values in self._fitted.items()}
        # For each robot: its latest speeds; then its head's yaw, the decisions until its skill ends and until it
        # strikes, and the direction and the speed of that pass.
        self._speeds, self._own = np.zeros((LAGS, count, robots, 3)), np.zeros((5, count, robots))
        self.seed(np.random.default_rng())

    def seed(self, rng: np.random.Generator) -> None:
        self._rng = rng

    def play(self, worlds: np.ndarray, games: np.recarray, orders: conduct.Orders, look: np.ndarray) -> mind.Sight:
        """Move the games on by one decision. The sight has a column for the ball, and one for each robot."""
        if len(new := worlds[games.moved.all(1)]):
            for name, values in self._fitted.items():
                factors = self._rng.lognormal(0, WELL_KNOWN.get(name, SPREAD), self._drawn[name][new].shape)
                self._drawn[name][new] = values * factors
        model = {name: values[worlds] for name, values in self._drawn.items()}
        speeds, own = self._speeds[:, worlds] * ~games.moved[..., None], self._own[:, worlds] * ~games.moved
        yaw, busy, to_strike, direction, speed = own
        games.moved = games.ball_moved = False
        places, ball = games.place.copy(), games.ball.copy()

        self._start_passes(games, orders.kick, own, model)
        speeds = np.array([walk(speeds[0], orders.walk, model), *speeds[:-1]])
        speeds *= ~(games.passing | games.down)[..., None]
        self._intend(games, swaying(speeds) @ self._sway, to_strike, direction, model)
        due = (to_strike > 0) & (to_strike <= 1)
        fell = (self._meet(games, model) | (due & (speed == 0))) & games.playing & ~games.down
        self._move_ball(games, model)
        games.place += DECISION * games.velocity
        games.heading = wrap(games.heading + DECISION * games.turning)
        self._strike(games, due & ~fell, direction, speed)

        busy -= 1
        least, more = model["down_time"][fell].T
        busy[fell] = least + self._rng.exponential(more)
        games.heading[fell] = wrap(self._rng.normal(games.heading[fell], model["tumble"][fell][:, 0]))
        to_strike[:] = np.maximum(to_strike - 1, 0) * ~fell
        games.down, games.passing = (games.down | fell) & (busy > 0), games.passing & ~fell & (busy > 0)
        looked, yaw[:] = yaw.copy(), mind.turn_head(yaw, look, DECISION) * ~games.passing
        self._speeds[:, worlds], self._own[:, worlds] = speeds, own
        return self._see(games, places, ball, (looked + yaw) / 2, np.abs(yaw - looked), games.down & (busy > WAKING))

    def _start_passes(self, games: np.recarray, kick: np.ndarray, own: np.ndarray, model: Any) -> None:
        """A pass's errors are drawn at its start. One that gets no speed will end in a fall."""
        rows, robots = starting = np.nonzero((kick[..., 0] > 0) & ~games.passing & ~games.down)
        (_, aim, length), its = kick[starting].T, {name: values[starting].T for name, values in model.items()}
        late, aside, hard = its["pass_errors"] * self._rng.standard_normal((3, len(rows)))
        way = np.abs(games.ball[rows] - games.place[starting])
        delay = np.maximum(
            its["strike_time"][0] + its["strike_time"][1] * way + its["strike_time"][2] * abs(aim) + late, 1
        )
        speed = np.minimum(its["launch"][0] * length ** its["launch"][1] * np.exp(hard), its["hardest"][0])
        risk = (its["pass_falls"] * haste(way, np.abs(games.velocity[starting]))).sum(0)
        speed *= self._rng.random(len(rows)) > risk
        own[1:, rows, robots] = delay + its["recovery"][0], delay, games.heading[starting] + aim + aside, speed
        games.passing[starting] = True

    def _intend(self, games: Any, speeds: Any, to_strike: Any, direction: Any, model: Any) -> None:
        """A passer makes for its place behind the ball, as far as it can in the time that it has."""
        forward, left, turn = np.moveaxis(speeds + model["walk_noise"] * self._rng.standard_normal(speeds.shape), 2, 0)
        left_time, aiming = DECISION * np.maximum(to_strike, 1), to_strike > 0
        chase = (games.ball[:, None] - BEHIND_THE_BALL * np.exp(1j * direction) - games.place) / left_time
        chase /= np.maximum(np.abs(chase), 1)
        games.turning = np.where(aiming, wrap(direction - games.heading) / left_time, turn) * ~games.down
        walking = (forward + 1j * left) * np.exp(1j * (games.heading + DECISION / 2 * turn))
        skid = games.velocity * model["skid"][..., 0] / (model["skid"][..., 0] + DECISION)
        games.velocity = np.where(games.down, skid, np.where(aiming, chase, walking)) * games.playing

    def _meet(self, games: Any, model: Any) -> np.ndarray:
        """Robots push each other off their intended ways. Returns who falls."""
        fell = self._rng.random(games.down.shape) < model["stumbles"][..., 0]
        met = encounters.with_robots(games, games.velocity, ~np.tri(fell.shape[1], dtype=bool))
        outcomes = np.split(self._meetings.recall(met, self._rng).T, 2)
        for robots, (forward, left, spin, falls) in zip(met.who[1:], outcomes, strict=True):
            np.add.at(games.velocity, (met.who[0], robots), met.to_field(forward + 1j * left))
            np.add.at(games.turning, (met.who[0], robots), met.mirror * spin)
            np.logical_or.at(fell, (met.who[0], robots), falls > 0)

        # Whatever was recalled, none may walk through another.
        start, step = encounters.offsets(games, games.velocity)
        gap, normal = np.abs(encounters.nearest_approach(start, step)), start / (np.abs(start) + 1e-9)
        overlap = (gap < SOLID) * np.maximum(SOLID - ((start + step) * normal.conj()).real, 0)
        games.velocity -= (normal * overlap).sum(2) / (2 * DECISION) * ~games.down
        games.bumped = ((gap < BUMP) & (sides(games)[:, None] == sides(games))).sum(2) > 1
        return fell

    def _move_ball(self, games: Any, model: Any) -> None:
        velocity = rolled(games.ball_velocity, model["drag"][:, 0])
        way = DECISION * (games.ball_velocity + velocity) / 2
        met = encounters.with_the_ball(games, way, games.velocity, games.playing & ~games.passing)
        touched, x, y, vx, vy = self._touches.recall(met, self._rng).T
        place, after = met.to_field(np.array([x + 1j * y, vx + 1j * vy]))[:, touched > 0]
        order = self._rng.permutation(len(place))  # of two that touch it, either may be the last
        rows, robots = who = tuple(part[touched > 0][order] for part in met.who)
        games.ball, games.ball_velocity, games.toucher = games.ball + way, velocity, NOBODY
        games.ball[rows] = games.place[who] + DECISION * games.velocity[who] + place[order]
        games.ball_velocity[rows], games.toucher[rows] = after[order], robots

    def _strike(self, games: Any, due: np.ndarray, direction: np.ndarray, speed: np.ndarray) -> None:
        off = np.abs(games.ball[:, None] - games.place - BEHIND_THE_BALL * np.exp(1j * direction))
        ready = due & (off < STRIKE_REACH) & (np.abs(games.ball_velocity[:, None]) < STRIKE_SPEED)
        rows, robots = hits = np.nonzero(ready)
        games.ball_velocity[rows], games.toucher[rows] = speed[hits] * np.exp(1j * direction[hits]), robots

    def _see(self, games: Any, places: np.ndarray, ball: np.ndarray, yaw: Any, swept: Any, blind: Any) -> mind.Sight:
        """One report for the whole decision: the mean of five noisy ones, and so from half way through it."""
        things = np.column_stack([ball + games.ball, places + games.place])[:, None] / 2
        rays = (things - games.place[..., None]) * np.exp(-1j * (games.heading + yaw))[..., None]
        distance, noise = np.abs(rays), self._rng.standard_normal((2, *rays.shape), np.float32)
        seen = (rays.real > distance * np.cos(VIEW + 0.3 * swept)[..., None]) & ~blind[..., None]
        seen &= np.column_stack([np.ones(len(ball), bool), games.playing])[:, None] & (noise[0] * noise[1] < 2.5)
        height = np.column_stack([np.zeros(len(ball)), ~games.down])[:, None]
        x, y = noise * (0.015 + 0.005 * distance)
        return mind.Sight(seen * (things.real + x), seen * (things.imag + y), seen * height, 1.0 * seen)


def _read(path: Path, like: dict[str, np.ndarray] | None = None) -> dict[str, np.ndarray]:
    try:
        with np.load(path) as file:
            fitted = {name: np.asarray_chkfinite(file[name], float) for name in like or file}
        if any(fitted[name].shape[-1:] != values.shape[-1:] for name, values in (like or {}).items()):
            raise ValueError
        return fitted
    except OSError as error:
        raise PpomuxError(f"cannot read {path}: {error.strerror}") from None
    except (BadZipFile, EOFError, KeyError, TypeError, ValueError):
        raise PpomuxError(f"{path} is not a draft as benchmarks/fit_flat.py writes it") from None
