"""Draws the last seconds before a goal from all robots' percepts. The ball is where the nearest of them sees it."""

import sys
from pathlib import Path

import imageio.v2 as imageio
import numpy as np

from ppomux.envs.robocup import codec
from ppomux.envs.robocup.painter import PitchPainter
from ppomux.envs.robocup.t1 import CYCLE, TRUTH, Percept, to_si

BEFORE, AFTER, STRIDE = 550, 12, 5  # cycles
HEIGHT, WIDTH = 270, 480


def draw_best_goal(halves: list[list[list[bytes]]], path: Path) -> None:
    """Of the first team's goals, the one before which the other team was nearest to the ball."""
    goals = []
    for number, robots in enumerate(halves):
        scored = np.array([(b"(pm Goal_Left)", b"(pm Goal_Right)")[number % 2] in percept for percept in robots[0]])
        for cycle in np.flatnonzero(scored[1:] & ~scored[:-1]).tolist():
            goals.append(_scene([percepts[max(0, cycle - BEFORE) : cycle + 1] for percepts in robots]))
    if not goals:
        sys.exit("error: the learned team has no goal to draw")
    best = min(goals, key=_room)
    painter = PitchPainter(best.shape[1], HEIGHT, WIDTH)
    frames = [painter.picture(Percept(rows)) for rows in best[::-STRIDE][::-1]]
    imageio.mimwrite(path, frames + frames[-1:] * AFTER, duration=1000 * STRIDE * CYCLE, loop=0)


def _scene(robots: list[list[bytes]]) -> np.ndarray:
    """Percepts with the ball's place in them, [cycle, robot, value]."""
    no_truth = codec.TRUE_BALL + b"0 0 0 0 0 0"
    rows = [[codec.parse_percept(text) + codec.parse_ball(text + no_truth) for text in texts] for texts in robots]
    values = np.swapaxes(rows, 0, 1) * to_si(ball=True)
    percept = Percept(values.reshape(-1, values.shape[2]))
    distances = np.where(percept.sees_ball, percept.ball[:, 0], np.inf).reshape(values.shape[:2])
    seen = np.flatnonzero(np.isfinite(distances.min(1)))
    places = percept.seen_ball().reshape(*distances.shape, 3)[seen, distances[seen].argmin(1)]
    for axis in range(3):
        values[..., TRUTH.start + axis] = np.interp(np.arange(len(values)), seen, places[:, axis])[:, None]
    return values


def _room(scene: np.ndarray) -> float:
    others = Percept(scene[:, scene.shape[1] // 2 :].reshape(-1, scene.shape[2]))
    gaps = np.linalg.norm(others.position - others.true_ball[:, :3], axis=1) + 5 * (others.height < 0.45)
    return float(gaps.reshape(len(scene), -1).min(1).mean())
