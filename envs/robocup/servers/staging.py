"""Makes a task's `Change` in MuJoCo. The fast server and the official one's launcher both do it here."""

import mujoco
import numpy as np

from ppomux.envs.robocup.scene import Change

ALL = slice(None)


def move_robot(change: Change, pose: np.ndarray, motion: np.ndarray, joints: np.ndarray | slice = ALL) -> None:
    """`pose` and `motion` are the robot's part of qpos and qvel. `joints` are those that its model has."""
    if change.position is not None:
        pose[:3] = change.position
    if change.quaternion is not None:
        pose[3:7] = change.quaternion / np.linalg.norm(change.quaternion)
    if change.angles is not None:
        pose[7:] = change.angles[joints]
    if change.velocity is not None:
        motion[:3] = change.velocity
    if change.spin is not None:
        motion[3:6] = change.spin
    if change.speeds is not None:
        motion[6:] = change.speeds[joints]
    if change.push is not None:
        motion[:3] += change.push


def move_ball(change: Change, pose: np.ndarray, motion: np.ndarray) -> None:
    if change.ball_position is not None:
        pose[:], motion[:] = (*change.ball_position, 1, 0, 0, 0), 0
    if change.ball_velocity is not None:
        motion[:3] = change.ball_velocity


Build = tuple[float, float, float]  # a robot's mass factor, payload and friction


def rebuilt(build: Build, change: Change) -> Build:
    mass, payload, friction = (
        old if new is None else float(new)
        for old, new in zip(build, (change.mass, change.payload, change.friction), strict=True)
    )
    return mass, payload, friction


class BuildSetter:
    """Changes the build of the robot in a model."""

    STOCK: Build = (1.0, 0.0, 1.0)

    def __init__(self, model: mujoco.MjModel, torso: int) -> None:
        self.model, self.build, self._torso = model, self.STOCK, torso
        self._bodies = np.flatnonzero(model.body_rootid == torso)
        self._geoms = np.flatnonzero(model.body_rootid[model.geom_bodyid] == torso)
        self._fields = model.body_mass, model.body_subtreemass, model.body_inertia
        self._stock = [field[self._bodies] for field in self._fields]

    def set(self, build: Build) -> None:
        if build != self.build:
            self.build = mass, payload, friction = build
            for field, stock in zip(self._fields, self._stock, strict=True):
                field[self._bodies] = mass * stock
            for field in self._fields[:2]:
                field[self._torso] += payload
            self.model.geom_friction[self._geoms, 0] = friction
