"""Draws the last seconds of a goal from its scorer's percepts. The ball is where vision last put it."""

from itertools import pairwise
from pathlib import Path

import imageio.v2 as imageio
import mujoco
import numpy as np

from ppomux.envs.robocup import codec
from ppomux.envs.robocup.painter import scenery
from ppomux.envs.robocup.t1 import BALL_TO_SI, CYCLE, WIRE_TO_SI, Percept

CYCLES, STRIDE = 400, 4
SKY = 0.6, 0.75, 0.9
HALF_GOAL, GOAL_HEIGHT = 1.83, 1.83


def draw(messages: list[bytes], goal_line: float, path: Path) -> None:
    rows = [codec.parse_percept(text) + codec.parse_ball(text + codec.TRUE_BALL + b"0 0 0 0 0 0") for text in messages]
    percept = Percept(np.array(rows) * np.concatenate([WIRE_TO_SI, BALL_TO_SI]))
    balls = percept.seen_ball()[np.maximum.accumulate(np.arange(len(rows)) * percept.sees_ball)]
    line = np.copysign(goal_line, balls[-1, 0])
    spec = scenery(ball=True)
    sky = {"type": mujoco.mjtTexture.mjTEXTURE_SKYBOX, "builtin": mujoco.mjtBuiltin.mjBUILTIN_FLAT}
    spec.add_texture(rgb1=SKY, rgb2=SKY, width=8, height=8, **sky)
    corners = [(line, y, z) for y, z in np.array([(-1, 0), (-1, 1), (1, 1), (1, 0)]) * (HALF_GOAL, GOAL_HEIGHT)]
    spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, size=[0.25, 18, 0.02], pos=[line, 0, 0], rgba=[1] * 4)
    for ends in pairwise(corners):
        spec.worldbody.add_geom(
            type=mujoco.mjtGeom.mjGEOM_CAPSULE, size=[0.06] * 3, fromto=np.ravel(ends), rgba=[1] * 4
        )
    model, view = spec.compile(), mujoco.MjvCamera()
    first = max(int(percept.sees_ball.argmax()), len(rows) - CYCLES)
    data, shown = mujoco.MjData(model), range(first, len(rows), STRIDE)
    view.distance, view.elevation, view.lookat[:] = 3.6, -12, (*percept.position[shown[0], :2], 0.6)
    frames = []
    with mujoco.Renderer(model, 276, 400) as renderer:
        for row in shown:
            view.lookat[:2] += 0.15 * (percept.position[row, :2] - view.lookat[:2])
            view.azimuth = np.degrees(np.arctan2(-view.lookat[1], line - view.lookat[0])) + 30
            data.qpos[:] = (
                *percept.position[row],
                *percept.quaternion[row],
                *percept.angles[row],
                *balls[row],
                1,
                0,
                0,
                0,
            )
            mujoco.mj_kinematics(model, data)
            renderer.update_scene(data, view)
            frames.append(renderer.render())
    imageio.mimwrite(path, frames, duration=1000 * STRIDE * CYCLE, loop=0)
