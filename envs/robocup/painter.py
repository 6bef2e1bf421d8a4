"""The process behind a `Camera`. It reads percepts from its standard input, and writes a picture for each."""

import sys

import mujoco
import numpy as np

from ppomux.envs.robocup.camera import HEIGHT, WIDTH
from ppomux.envs.robocup.servers.model import add_ball, add_copies, robot_on_plane
from ppomux.envs.robocup.t1 import Percept, to_si


def scenery(ball: bool, robots: int = 1) -> mujoco.MjSpec:
    spec = robot_on_plane()
    spec.material("team").rgba = [0.9, 0.3, 0.15, 1]  # of the other robots
    add_copies(spec, robots - 1)
    if ball:
        add_ball(spec)
    checker = {"type": mujoco.mjtTexture.mjTEXTURE_2D, "builtin": mujoco.mjtBuiltin.mjBUILTIN_CHECKER}
    spec.add_texture(name="grass", rgb1=[0.25, 0.5, 0.25], rgb2=[0.32, 0.6, 0.32], width=64, height=64, **checker)
    grass = spec.add_material(name="grass", texuniform=True, texrepeat=[2, 2])  # squares of half a metre
    grass.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = "grass"
    spec.geom("ground").material = "grass"
    spec.material("team").rgba = [0.15, 0.3, 0.9, 1]
    spec.visual.headlight.ambient = [0.45, 0.45, 0.45]
    spec.visual.headlight.diffuse = [0.6, 0.6, 0.6]
    spec.visual.quality.offsamples = 0  # antialiasing is slow in software
    return spec


class Painter:
    def __init__(self, ball: bool, robots: int) -> None:
        self._model, self._has_ball = scenery(ball, robots).compile(), ball
        self._data = mujoco.MjData(self._model)
        self._renderer = mujoco.Renderer(self._model, HEIGHT, WIDTH)
        self._view = mujoco.MjvCamera()
        self._view.distance, self._view.elevation = 2.1 if robots == 1 else 3.2, -25
        self._last_place = np.full(2, np.inf)

    def picture(self, percept: Percept) -> np.ndarray:
        place = percept.position[0, :2]
        if np.linalg.norm(place - self._last_place) > 0.5:  # another episode or robot: look at it from its right front
            self._view.azimuth = np.degrees(percept.heading[0]) + 115
        self._last_place = place
        self._view.lookat[:] = *place, 0.55
        ball = (*percept.true_ball[0, :3], 1, 0, 0, 0) if self._has_ball else ()
        self._data.qpos[:] = np.append(np.hstack([percept.position, percept.quaternion, percept.angles]), ball)
        mujoco.mj_kinematics(self._model, self._data)
        self._renderer.update_scene(self._data, self._view)
        return self._renderer.render()


if __name__ == "__main__":
    painter = Painter(ball := "ball" in sys.argv, robots := int(sys.argv[1]))
    while data := sys.stdin.buffer.read(robots * to_si(ball, robots).nbytes):
        sys.stdout.buffer.write(painter.picture(Percept(np.frombuffer(data).reshape(robots, -1))).tobytes())
        sys.stdout.flush()
