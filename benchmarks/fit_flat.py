"""Fit the draft of T1Soccer-v0 to the skills: let robots play on exact physics, and estimate each number from that.

The robots chase the ball, pass at random, wander and are shot at, so that all that can happen does happen often.
"""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from scipy import integrate, ndimage, optimize
from tqdm import trange

from ppomux.envs.robocup.soccer import conduct, encounters, flat, mind, rules
from ppomux.envs.robocup.soccer.mind import DECISION
from ppomux.envs.robocup.soccer.table import Soccer
from ppomux.envs.robocup.t1 import wrap
from ppomux.envs.robocup.tasks.match_walk import FASTEST, SLOWEST, feasible

WORLDS, LENGTH = 20, 150  # games that run side by side, and the decisions in each
FIDGET = 0.2, 0.15, 0.4  # the spread of each command. A policy is restless too, and the walk follows that less well
SHOT_AT = 4  # in so many of the games, the ball is shot at a robot every three seconds
SPAN = 40  # decisions for which a pass is followed
STUMBLE = 3  # decisions from whatever fells a robot until it counts as down


@dataclass
class Options:
    out: Path = flat.FITTED
    skills: str | None = None
    """a folder with a team's own walk.onnx, pass.onnx or get_up.onnx"""
    rounds: int = 48
    """each is ten minutes of play between two robots"""
    jobs: int = 2


def play(seed: int, skills: str | None) -> tuple[np.ndarray, np.ndarray]:
    """The games before each decision, [decision, game], and the orders in it, [decision, game, robot, 6]."""
    rng, table = np.random.default_rng(seed), Soccer(WORLDS, (), True, players=1, skills=skills)
    pitch, games = table.pitch, table.games
    pitch.seed(rng)
    games.playing, games.scale = True, 1
    for game in games:
        rules.scatter(game, 1.5, rng)
    states, given, shape = [], [], (WORLDS, 2)
    for step in trange(LENGTH, leave=False, disable=None):
        if step % 10 == 0:
            wanders, passes = rng.random((2, *shape)) < np.reshape([0.2, 0.75], (2, 1, 1))
            whim, haste = rng.uniform(SLOWEST, FASTEST, (*shape, 3)), rng.uniform(0.5, 2, shape)
            passes[:SHOT_AT] = False
            # Where it runs, from the ball.
            beyond = rng.uniform(-0.5, 1, shape).clip(0) + 1j * rng.normal(0, 0.15, shape)
        if step % 15 == 5:
            way = np.exp(1j * (games.heading[:SHOT_AT, 0] + rng.normal(0, 1, SHOT_AT)))
            games.ball[:SHOT_AT] = games.place[:SHOT_AT, 0] + (4 + 1j * rng.uniform(-0.4, 0.4, SHOT_AT)) * way
            games.ball_velocity[:SHOT_AT], games.ball_moved[:SHOT_AT] = -way * rng.uniform(4, 10, SHOT_AT), True
        ball = (games.ball[:, None] - games.place) * np.exp(-1j * games.heading)
        way = ball + beyond * (ball.real > 0)
        chase = np.stack([haste * way.real.clip(-0.2, 2) * np.cos(np.angle(way) / 2), way.imag, 2 * np.angle(way)], 2)
        walk = np.where(wanders[..., None], whim, chase) + rng.normal(0, FIDGET, (*shape, 3))
        walk = feasible(walk.reshape(-1, 3)).reshape(*shape, 3)
        go = (mind.may_pass(table.memory, table.now(games))[..., 0] > 0) & passes & (rng.random(shape) < 0.8)
        kick = np.stack([go, rng.uniform(-1, 1, shape) * conduct.WIDEST_AIM, rng.uniform(3, 24, shape).clip(0, 20)], 2)
        states.append(games.copy())
        given.append(np.concatenate([walk, kick], 2))
        sight = pitch.play(np.arange(WORLDS), games, conduct.Orders(walk, kick), np.angle(ball).clip(-1.5, 1.5))
        table.memory = table.remembered(table.memory._replace(walk=walk), sight, table.now(games))
    return np.stack([*states, games]), np.stack(given)


def robust(residuals: Callable[[np.ndarray], np.ndarray], guess: Any, scale: float) -> np.ndarray:
    """Least squares, with little weight on what is off by much more than `scale`."""
    return optimize.least_squares(residuals, guess, loss="soft_l1", f_scale=scale).x


def spread(errors: np.ndarray) -> Any:
    """The standard deviation of a normal distribution that has as many errors within 1.3 of it."""
    return np.quantile(np.abs(errors), 0.8, axis=0) / 1.28


def lately(flags: np.ndarray, decisions: int) -> np.ndarray:
    """Whether each is set now, or was so in the last so many decisions."""
    return ndimage.maximum_filter1d(flags, decisions + 1, axis=0, origin=decisions // 2)


def fit_walk(before: Any, after: Any, orders: np.ndarray) -> tuple[dict[str, Any], np.ndarray]:
    """Also the speeds that this walk would have had, if nothing had been in its way."""
    velocity = after.velocity * np.exp(-1j * (after.heading - DECISION / 2 * after.turning))
    measured, walking = np.stack([velocity.real, velocity.imag, after.turning], -1), ~(after.passing | after.down)
    troubled = ~walking | (np.abs(after.place[..., :1] - after.place[..., 1:]) < 0.8)
    calm = ~ndimage.maximum_filter1d(troubled, 7, axis=0)
    names = "walk_gain", "walk_response", "walk_change"

    def speeds(numbers: np.ndarray) -> np.ndarray:
        rows, model = np.zeros_like(measured), dict(zip(names, numbers.reshape(3, 3), strict=True))
        for step, commands in enumerate(orders[..., :3]):
            rows[step] = flat.walk(rows[step - 1], commands, model) * walking[step, ..., None]
        return rows

    numbers = robust(lambda numbers: (speeds(numbers) - measured)[calm].ravel(), np.repeat([1, 0.5, 0.2], 3), 0.1)
    walked = speeds(numbers)
    parts = flat.swaying(np.array([np.roll(walked, lag, 0) for lag in range(flat.LAGS)]))
    sway = np.linalg.lstsq(parts[calm], measured[calm])[0]
    fitted, swayed = dict(zip(names, numbers.reshape(3, 3), strict=True)), parts @ sway
    fitted |= {"sway": sway.ravel(), "walk_noise": spread((swayed - measured)[calm])}
    return fitted, np.where(walking[..., None], swayed, measured)


def fit_ball(before: Any, after: Any) -> dict[str, Any]:
    was, now = before.ball_velocity, after.ball_velocity
    placed = before.ball_moved | after.ball_moved
    touched = (after.toucher != rules.NOBODY) | placed
    free = ~ndimage.maximum_filter1d(touched, 3, axis=0) & (np.abs(was) > 0.1)
    drag = robust(lambda drag: np.abs(flat.rolled(was[free], drag)) - np.abs(now[free]), [0.05, 0.05], 0.5)

    # A ball that was touched slides before it rolls. So its speed is taken from later, as far as it stays free.
    later, stays_free = now, np.ones(now.shape, bool)
    for lag in (1, 2):
        stays_free &= ~np.roll(touched, -lag, 0)
        stays_free[-lag] = False
        later = np.where(stays_free, np.roll(now, -lag, 0) / (1 - drag[1]) ** lag, later)
    solid = ~(before.passing | after.passing | placed[..., None] | (after.toucher[..., None] == (1, 0)))
    games, ends, solid = before.reshape(-1), after.reshape(-1), solid.reshape(-1, 2)
    met = encounters.with_the_ball(games, DECISION * (was + flat.rolled(was, drag)).ravel() / 2, ends.velocity, solid)
    rows, robots = met.who
    place, velocity = met.from_field(np.array([ends.ball[rows] - ends.place[met.who], later.ravel()[rows]]))
    hits = ends.toucher[rows] == robots
    outcomes = hits[:, None] * np.c_[hits, place.real, place.imag, velocity.real, velocity.imag]
    return {"drag": drag, "touches": met.situations, "touches_outcomes": outcomes}


def fit_passes(before: Any, after: Any, orders: np.ndarray, drag: np.ndarray) -> dict[str, Any]:
    """From undisturbed ones. A pass's speed is that with which the draft's ball would come as far."""
    speeds = np.array([*accumulate(range(SPAN), lambda v, _: flat.rolled(v, drag), initial=np.linspace(0, 12, 200))])
    reaches = integrate.cumulative_trapezoid(speeds, dx=DECISION, axis=0, initial=0)
    strikes, tries = [], []
    for step, world, robot in np.argwhere(orders[:-SPAN, ..., 3]):
        start, course = before[step, world], after[step : step + SPAN, world]
        (aim, length), end = orders[step, world, robot, 4:], np.argmin(course.passing[:, robot])
        if np.abs(course.place[: end + 1, 1 - robot] - start.ball).min() < 0.9:
            continue
        hits = np.flatnonzero((course.toucher[: end + 1] == robot) & (np.abs(course.ball_velocity[: end + 1]) > 1))
        way, fell = abs(start.ball - start.place[robot]), course.down[: end + 2, robot].any()
        tries.append((*flat.haste(way, abs(start.velocity[robot])), fell))
        for hit in hits[-1:]:
            free = np.argmax(np.append(course.toucher[hit + 1 :] != rules.NOBODY, True))
            if free > 8 and not fell:  # a real ball slides and curves at first
                went = course.ball[hit + free] - course.ball[hit - 1]
                aside, speed = (
                    wrap(np.angle(went) - start.heading[robot] - aim),
                    np.interp(abs(went), reaches[free], speeds[0]),
                )
                strikes.append((way, abs(aim), length, hit + 0.5, end - hit, aside, speed))
    way, aim, length, delay, recovery, aside, speed = np.transpose(strikes)
    causes = np.c_[np.ones(len(way)), way, aim]
    timing = optimize.nnls(causes, delay)[0]
    power = robust(lambda p: np.log(p[0] * length ** p[1] / speed), [0.8, 0.7], 0.1)
    errors = spread(np.c_[delay - causes @ timing, aside, np.log(power[0] * length ** power[1] / speed)])
    fitted = {"strike_time": timing, "launch": power, "pass_errors": errors, "recovery": [recovery.mean()]}
    fitted["pass_falls"] = optimize.nnls(np.array(tries)[:, :-1], np.array(tries)[:, -1])[0]
    return fitted | {"hardest": [np.median(speed[length > 18])]}


def fit_meetings(before: Any, after: Any, speeds: np.ndarray) -> dict[str, Any]:
    """Also the rate of the falls that have no other robot for a cause."""
    games, ends = before.reshape(-1), after.reshape(-1)
    forward, left, turn = speeds.reshape(-1, 2, 3).transpose(2, 0, 1)
    intended = (forward + 1j * left) * np.exp(1j * (ends.heading - DECISION / 2 * ends.turning))
    met, outcomes = encounters.with_robots(games, intended, ~np.eye(2, dtype=bool)), []
    fell, meeting = after.down & ~before.down, np.zeros(before.down.shape, bool)
    meeting.reshape(-1, 2)[met.who[:2]] = True
    alone = ~(lately(meeting | after.passing, 8) | before.down)
    fitted: dict[str, Any] = {"stumbles": [fell[alone].mean()], "meetings": met.situations}
    fell |= ~np.roll(meeting, -1, 0) & lately((fell & ~meeting)[::-1], 5)[::-1]  # one who staggers away, and then falls
    for who in (met.who[:2], met.who[::2]):
        shove = met.from_field((ends.velocity - intended)[who])
        outcomes += [shove.real, shove.imag, met.mirror * (ends.turning - turn)[who], fell.reshape(-1, 2)[who]]
    return fitted | {"meetings_outcomes": np.transpose(outcomes)}


def fit_falls(before: Any, after: Any) -> dict[str, Any]:
    falls = []
    for step, world, robot in np.argwhere((after.down & ~before.down)[: -2 * SPAN]):
        start, time = after[step, world], np.argmin(np.append(after.down[step:, world, robot], False))
        end, velocity = after[step + time - 1, world], start.velocity[robot]
        along = ((end.place - start.place)[robot] * np.exp(-1j * np.angle(velocity))).real
        falls.append((time, along, abs(velocity), wrap(end.heading - start.heading)[robot]))
    time, along, speed, turned = np.transpose(falls)
    least = np.quantile(time, 0.1)
    return {"down_time": [least, time.mean() - least], "skid": [along.sum() / speed.sum()], "tumble": [spread(turned)]}


def main(options: Options) -> None:
    with ProcessPoolExecutor(options.jobs) as pool:
        rounds = list(pool.map(play, range(options.rounds), [options.skills] * options.rounds))
    states, orders = (np.concatenate(parts, axis=1) for parts in zip(*rounds, strict=True))
    states["down"] = lately(states["down"][::-1], STUMBLE)[::-1]
    before, after = states[:-1].view(np.recarray), states[1:].view(np.recarray)
    fitted, speeds = fit_walk(before, after, orders)
    fitted |= fit_ball(before, after) | fit_meetings(before, after, speeds) | fit_falls(before, after)
    fitted |= fit_passes(before, after, orders, fitted["drag"])
    fitted = {name: np.float16(np.round(32 * v) / 32) if np.ndim(v) > 1 else v for name, v in fitted.items()}
    with options.out.open("wb") as file:  # the recordings were rounded, so that they pack well
        np.savez_compressed(file, **fitted)
    for name, values in fitted.items():
        print(f"{name}:", *([len(values), "rows"] if np.ndim(values) > 1 else (f"{value:.3g}" for value in values)))


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
