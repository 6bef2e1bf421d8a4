"""The fast server's models: the official one without what cannot change the motion, and drafts that leave out more."""

import functools
import itertools
import json

import mujoco
import numpy as np

from ppomux.envs.robocup.servers.model import add_ball, add_copies, robot_on_plane
from ppomux.envs.robocup.servers.staging import Build, BuildSetter
from ppomux.envs.robocup.t1 import (
    CYCLE,
    FIELD_OF_VIEW,
    JOINT_SENSORS,
    JOINTS,
    MARKERS,
    SENSOR_VALUES,
    SUBSTEPS,
    TORSO_VALUES,
    WIRE_TO_SI,
)
from ppomux.net.errors import ProtocolError

# The state that each world keeps.
KEPT = sum(int(getattr(mujoco.mjtState, f"mjSTATE_{part}")) for part in ("TIME", "QPOS", "QVEL", "WARMSTART", "CTRL"))
_SCALE = np.where(np.arange(SENSOR_VALUES) < 7, 1000.0, 100.0)  # 3 decimals for quaternion and position, else 2
Fitting = tuple[bytes, tuple[Build, ...]]  # the gains and the builds of a world's robots
MOST_ROBOTS = 14


class Physics:
    """A model that many worlds share. They take turns in one `MjData`, which then stays in the processor's cache."""

    def __init__(self, draft: dict | None = None, ball: bool = False, robots: int = 1) -> None:
        """`draft` has the fields of a `Draft`, with each rigid joint's angle beside its number."""
        self.has_ball, self.is_draft, self.substeps = ball, bool(draft), draft["substeps"] if draft else SUBSTEPS
        if robots not in range(1, MOST_ROBOTS + 1):
            raise ValueError(f"a world has from 1 to {MOST_ROBOTS} robots")
        self.robots, self.sees = robots, ball or robots > 1
        rigid, markers = dict(draft["rigid"]) if draft else {}, [f"{name}-vismarker" for name in MARKERS * (robots > 1)]
        spec = robot_on_plane()
        joints = _trim(spec, keep={"camera", *markers} if self.sees else set())
        if draft:
            _simplify(spec, {joints[number]: angle for number, angle in rigid.items()}, draft)
        self.moving = np.array([number for number in range(JOINTS) if number not in rigid])
        for number in self.moving:  # in the percept's order
            for kind in (mujoco.mjtSensor.mjSENS_JOINTPOS, mujoco.mjtSensor.mjSENS_JOINTVEL):
                spec.add_sensor(type=kind, objtype=mujoco.mjtObj.mjOBJ_JOINT, objname=joints[number])
        prefixes = add_copies(spec, robots - 1) if robots > 1 else [""]
        if robots == 1:
            spec.option.disableflags |= mujoco.mjtDisableBit.mjDSBL_ISLAND  # one robot is one island
        spec.memory = robots << 20
        if ball:
            add_ball(spec)
        _add_eyes(spec, prefixes, ball, markers)
        self.model = spec.compile()
        self._builds = [BuildSetter(self.model, self.model.body(f"{prefix}torso").id) for prefix in prefixes]
        self.data = mujoco.MjData(self.model)
        self.standing = self.model.qpos0[: 7 + len(self.moving)].copy()
        self.fitted: Fitting = (b"", (BuildSetter.STOCK,) * robots)
        self.stored: list[tuple[bytes, np.ndarray]] = []  # per cycle of a reset: its commands, and the state after it

        # A percept is the model's sensors, each moved to its place, and the angles of the rigid joints.
        sensed = np.r_[0:TORSO_VALUES, (TORSO_VALUES + 2 * self.moving[:, None] + (0, 1)).ravel()]
        self._order = np.zeros(SENSOR_VALUES, np.intp)
        self._order[sensed] = np.arange(len(sensed))
        self._order = self._order + len(sensed) * np.arange(robots)[:, None]
        self._sights = slice(robots * len(sensed), robots * (len(sensed) + 3 * (ball + robots * len(markers))))
        self._to_digits = np.isin(np.arange(SENSOR_VALUES), sensed) * _SCALE / WIRE_TO_SI
        self._welded = np.zeros(SENSOR_VALUES)
        self._welded[TORSO_VALUES::2][list(rigid)] = list(rigid.values())
        self._welded *= _SCALE / WIRE_TO_SI

    def fit(self, fitting: Fitting) -> None:
        """Gains and masses live in the model, so a world with others must put its own there before its turn."""
        gains, builds = self.fitted = fitting
        for setter, build in zip(self._builds, builds, strict=True):
            setter.set(build)
        self.model.actuator_biasprm[:, 1:3] = (
            -np.frombuffer(gains).reshape(-1, JOINTS, 2)[:, self.moving].reshape(-1, 2)
        )

    def sense(self, readings: np.ndarray) -> np.ndarray:
        """From rows of MuJoCo's sensor data to the wire's order and units, cut to its digits: [world, robot, value]."""
        return np.trunc(readings.take(self._order, axis=1) * self._to_digits + self._welded) / _SCALE

    def see(self, readings: np.ndarray) -> np.ndarray:
        """The distance, azimuth and elevation of the ball and of each marker, or zeros for what is out of view."""
        x, y, z = readings[:, self._sights].reshape(-1, 3).T
        level = np.hypot(x, y)
        seen = (
            np.trunc(100 * np.array([np.hypot(level, z), *np.degrees([np.arctan2(y, x), np.arctan2(z, level)])])) / 100
        )
        return (seen * (np.abs(seen[1:]).max(0) <= FIELD_OF_VIEW)).T.reshape(len(readings), self.robots, -1)

    def touches(self, readings: np.ndarray) -> np.ndarray:
        """[world, robot, each robot and then the ball]"""
        touches = np.zeros((len(readings), self.robots, self.robots + 1))
        one, other = np.triu_indices(self.robots, 1, self.robots + self.has_ball)
        touches[:, one, other] = readings[:, self._sights.stop :] > 0
        touches[..., :-1] += touches[..., :-1].transpose(0, 2, 1)
        return touches


@functools.lru_cache(maxsize=16)
def physics_for(model: str) -> Physics:
    try:
        return Physics(**json.loads(model))
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ProtocolError(f"asked for a model that cannot be built: {error}") from None


def _trim(spec: mujoco.MjSpec, keep: set[str]) -> list[str]:
    """Drop what cannot change the motion, and the joints' sensors. Return the joints' names in the motors' order."""
    visuals = [geom for geom in spec.geoms if not geom.contype and not geom.conaffinity]
    # A motor is three actuators there: torque, position and velocity. Their sum is one affine actuator.
    extra_actuators = [actuator for actuator in spec.actuators if not actuator.name.endswith("_pos")]
    joint_sensors = [sensor for sensor in spec.sensors if sensor.objtype == mujoco.mjtObj.mjOBJ_JOINT]
    joints = {sensor.name: sensor.objname for sensor in joint_sensors}
    read = {sensor.objname for sensor in spec.sensors} | keep
    for element in [*visuals, *spec.meshes, *extra_actuators, *joint_sensors]:
        spec.delete(element)
    for site in [site for site in spec.sites if site.name not in read]:
        spec.delete(site)
    return [joints[name] for name in JOINT_SENSORS]


def _add_eyes(spec: mujoco.MjSpec, prefixes: list[str], ball: bool, markers: list[str]) -> None:
    """Sensors for where things are from each camera, and then, in a shared world, for each pair's contacts."""
    body, site, kinds = mujoco.mjtObj.mjOBJ_XBODY, mujoco.mjtObj.mjOBJ_SITE, mujoco.mjtSensor
    things = [(body, "ball")] * ball + [(site, prefix + marker) for prefix in prefixes for marker in markers]
    for prefix, (kind, name) in itertools.product(prefixes, things):
        spec.add_sensor(type=kinds.mjSENS_FRAMEPOS, objtype=kind, objname=name, reftype=site, refname=f"{prefix}camera")
    bodies = [f"{prefix}torso" for prefix in prefixes] + ["ball"] * ball
    for one, other in itertools.combinations(bodies if markers else (), 2):
        count = [1 << int(mujoco.mjtConDataField.mjCONDATA_FOUND), 0, 1]  # only how many there are
        spec.add_sensor(type=kinds.mjSENS_CONTACT, objtype=body, objname=one, reftype=body, refname=other, intprm=count)


def _simplify(spec: mujoco.MjSpec, rigid: dict[str, float], draft: dict) -> None:
    if type(draft["substeps"]) is not int or not 1 <= draft["substeps"] <= 16:
        raise ValueError("substeps must be from 1 to 16")
    spec.option.timestep = CYCLE / draft["substeps"]
    if draft["implicit"]:
        spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    spec.option.density = spec.option.viscosity = 0
    spec.option.tolerance = 1e-2  # the speeds are then off by about the last digit that a percept has
    spec.option.disableflags |= mujoco.mjtDisableBit.mjDSBL_WARMSTART  # steps this long gain nothing from it
    for joint in spec.joints:
        joint.frictionloss = 0
    if draft["colliders"] is not None:
        if unknown := {*draft["colliders"]} - {geom.name for geom in spec.geoms}:
            raise ValueError(f"the T1 has no part named {min(unknown)}")
        for geom in [geom for geom in spec.geoms if geom.name not in ("ground", *draft["colliders"])]:
            spec.delete(geom)
    for actuator in [actuator for actuator in spec.actuators if actuator.target in rigid]:
        joint, turn, welded = spec.joint(actuator.target), np.zeros(4), np.zeros(4)
        mujoco.mju_axisAngle2Quat(turn, joint.axis, rigid[joint.name])
        mujoco.mju_mulQuat(welded, joint.parent.quat, turn)
        joint.parent.quat = welded
        spec.delete(actuator)
        spec.delete(joint)
    _fold_into_torso(spec)


def _fold_into_torso(spec: mujoco.MjSpec) -> None:
    """Replace the limbs that only add weight by a heavier torso. MuJoCo 3.5's `fusestatic` misplaces that weight."""
    torso = spec.body("torso")
    limbs = [limb for limb in torso.bodies if not any(map(limb.find_all, ("joint", "geom", "site")))]
    if not limbs:
        return
    model = spec.compile()
    mujoco.mj_kinematics(model, data := mujoco.MjData(model))
    parts = [part.id for part in (torso, *limbs, *(part for limb in limbs for part in limb.find_all("body")))]
    masses, axes = model.body_mass[parts], data.ximat[parts].reshape(-1, 3, 3)
    centre = np.average(data.xipos[parts], axis=0, weights=masses)
    arms = data.xipos[parts] - centre
    spread = (masses * arms.T) @ arms
    inertia = np.einsum("nij,nj,nkj->ik", axes, model.body_inertia[parts], axes) + spread.trace() * np.eye(3) - spread
    torso.mass, torso.ipos = masses.sum(), centre - data.xpos[torso.id]  # the torso starts unturned
    torso.inertia, torso.iquat = np.zeros(3), (1, 0, 0, 0)
    torso.fullinertia = *inertia.diagonal(), *inertia[np.triu_indices(3, 1)]
    for limb in limbs:
        spec.delete(limb)
