"""The process behind a `Camera`. It reads percepts from its standard input, and writes a picture for each."""

import sys
from itertools import pairwise
from typing import Any

import mujoco
import numpy as np

from ppomux.envs.robocup.camera import HEIGHT, WIDTH
from ppomux.envs.robocup.servers.model import add_ball, add_copies, robot_on_plane
from ppomux.envs.robocup.soccer.rules import CIRCLE, GOAL_AREA, GOAL_LINE, HALF_GOAL, SIDE_LINE
from ppomux.envs.robocup.t1 import Percept, to_si

BLUE, RED, SKY = (0.15, 0.3, 0.9, 1), (0.9, 0.3, 0.15, 1), (0.6, 0.75, 0.9)


def scenery(ball: bool, robots: int, blue: int = 1, square: float = 0.5) -> mujoco.MjSpec:
    """The first so many robots are blue, and the others red. The grass has squares of so many metres."""
    spec = robot_on_plane()
    for number, prefix in enumerate(add_copies(spec, robots - 1)):
        spec.material(f"{prefix}team").rgba = BLUE if number < blue else RED
    if ball:
        add_ball(spec)
    checker = {"type": mujoco.mjtTexture.mjTEXTURE_2D, "builtin": mujoco.mjtBuiltin.mjBUILTIN_CHECKER}
    spec.add_texture(name="grass", rgb1=[0.25, 0.5, 0.25], rgb2=[0.32, 0.6, 0.32], width=64, height=64, **checker)
    grass = spec.add_material(name="grass", texuniform=True, texrepeat=[1 / square] * 2)
    grass.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = "grass"
    spec.geom("ground").material = "grass"
    spec.visual.headlight.ambient = [0.45, 0.45, 0.45]
    spec.visual.headlight.diffuse = [0.6, 0.6, 0.6]
    spec.visual.quality.offsamples = 0  # antialiasing is slow in software
    return spec


class Painter:
    def __init__(self, ball: bool, robots: int) -> None:
        self._open(scenery(ball, robots), ball, HEIGHT, WIDTH)
        self._view.distance, self._view.elevation = 2.1 if robots == 1 else 3.2, -25

    def _open(self, spec: mujoco.MjSpec, ball: bool, height: int, width: int) -> None:
        self._model, self._has_ball = spec.compile(), ball
        self._data = mujoco.MjData(self._model)
        self._renderer = mujoco.Renderer(self._model, height, width)
        self._view, self._last_place = mujoco.MjvCamera(), np.full(2, np.inf)

    def _aim(self, percept: Percept) -> None:
        place = percept.position[0, :2]
        if np.linalg.norm(place - self._last_place) > 0.5:  # another episode or robot: look at it from its right front
            self._view.azimuth = np.degrees(percept.heading[0]) + 115
        self._last_place = place
        self._view.lookat[:] = *place, 0.55

    def picture(self, percept: Percept) -> np.ndarray:
        self._aim(percept)
        ball = (*percept.true_ball[0, :3], 1, 0, 0, 0) if self._has_ball else ()
        self._data.qpos[:] = np.append(np.hstack([percept.position, percept.quaternion, percept.angles]), ball)
        mujoco.mj_kinematics(self._model, self._data)
        self._renderer.update_scene(self._data, self._view)
        return self._renderer.render()


class PitchPainter(Painter):
    """A game on the default field, with as many blue robots as red ones."""

    def __init__(self, robots: int, height: int = HEIGHT, width: int = WIDTH) -> None:
        spec = scenery(True, robots, blue=(robots + 1) // 2, square=2)
        sky = {"type": mujoco.mjtTexture.mjTEXTURE_SKYBOX, "builtin": mujoco.mjtBuiltin.mjBUILTIN_FLAT}
        spec.add_texture(rgb1=SKY, rgb2=SKY, width=8, height=8, **sky)
        spec.geom("ball").size *= 1.3  # or it would be a few pixels
        lines = [CIRCLE * np.exp(1j * np.linspace(0, 2 * np.pi, 41)), np.array([-1j, 1j]) * SIDE_LINE]
        for end in (-1, 1):
            for depth, half in (GOAL_AREA, (GOAL_LINE, SIDE_LINE)):
                box = np.array([-depth - 1j * half, -1j * half, 1j * half, -depth + 1j * half, -depth - 1j * half])
                lines.append(end * (GOAL_LINE + box))
            posts = [(end * GOAL_LINE, y * HALF_GOAL, z * HALF_GOAL) for y, z in ((-1, 0), (-1, 1), (1, 1), (1, 0))]
            for ends in pairwise(posts):
                _add_white(spec, ends, 0.06)
        for one, other in (ends for line in lines for ends in pairwise(line)):
            _add_white(spec, [(one.real, one.imag, -0.04), (other.real, other.imag, -0.04)], 0.07)
        spec.visual.map.zfar, spec.stat.extent = 200, 2
        self._open(spec, True, height, width)
        self._view.elevation, self._view.azimuth = -22, 90

    def _aim(self, percept: Percept) -> None:
        """From the side line, it follows the ball from far enough to show who is near. At a goal it turns to that."""
        ball, view = percept.true_ball[0, :2], self._view
        gaps = np.sort(np.linalg.norm(percept.position[:, :2] - ball, axis=1))
        share = 1 if np.linalg.norm(ball - view.lookat[:2]) > 8 or np.isinf(self._last_place).all() else 0.3
        view.lookat[:] += share * (np.append(ball, 0.3) - view.lookat)
        view.distance += share**2 * (np.clip(5 + 1.2 * gaps[:2].mean(), 7, 13) - view.distance)
        view.azimuth, self._last_place = 90 - 55 * np.clip(view.lookat[0] / GOAL_LINE, -1, 1) ** 3, ball


def _add_white(spec: mujoco.MjSpec, ends: Any, radius: float) -> None:
    spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_CAPSULE, size=[radius] * 3, fromto=np.ravel(ends), rgba=[1] * 4)


if __name__ == "__main__":
    ball, robots = "ball" in sys.argv, int(sys.argv[1])
    painter = PitchPainter(robots) if "pitch" in sys.argv else Painter(ball, robots)
    while data := sys.stdin.buffer.read(robots * to_si(ball, robots).nbytes):
        sys.stdout.buffer.write(painter.picture(Percept(np.frombuffer(data).reshape(robots, -1))).tobytes())
        sys.stdout.flush()
