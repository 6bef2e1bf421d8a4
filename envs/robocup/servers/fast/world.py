"""The fast server's physics: one compiled model, and a private world for each robot."""

import math

import mujoco
import numpy as np

from ppomux.envs.robocup.codec import SENSOR_TEXT
from ppomux.envs.robocup.servers.fast.commands import Commands
from ppomux.envs.robocup.servers.model import robot_on_plane
from ppomux.envs.robocup.t1 import CYCLE, JOINT_SENSORS, JOINTS, SENSOR_VALUES, SUBSTEPS, WIRE_TO_SI

SPAWN = (-3.0, 21.0, -90.0)  # where the official server puts a team's first player
_KEPT = sum(int(getattr(mujoco.mjtState, f"mjSTATE_{part}")) for part in ("TIME", "QPOS", "QVEL", "WARMSTART", "CTRL"))
_SCALE = np.where(np.arange(SENSOR_VALUES) < 7, 1000.0, 100.0)  # 3 decimals for quaternion and position, else 2
_SI_TO_DIGITS = _SCALE / WIRE_TO_SI
_PERCEPT = (
    "(time (now %.2f))(GS (t 0.0)(pm BeforeKickOff)(tl ppomux)(sl 0)(sr 0))"
    + SENSOR_TEXT.replace("#", "%.3f", 7).replace("#", "%.2f")
).encode()


class Physics:
    """The model that all worlds share: the official one without what cannot change the motion.

    They also take turns in one `MjData`, which then stays in the processor's cache. Each keeps only its state.
    """

    def __init__(self) -> None:
        spec = robot_on_plane()
        visuals = [geom for geom in spec.geoms if not geom.contype and not geom.conaffinity]
        # A motor is three actuators there: torque, position and velocity. Their sum is one affine actuator.
        extra_actuators = [actuator for actuator in spec.actuators if not actuator.name.endswith("_pos")]
        joint_sensors = [sensor for sensor in spec.sensors if sensor.objtype == mujoco.mjtObj.mjOBJ_JOINT]
        joints = {sensor.name: sensor.objname for sensor in joint_sensors}
        for element in [*visuals, *spec.meshes, *extra_actuators, *joint_sensors]:
            spec.delete(element)
        for name in JOINT_SENSORS:  # again, in the percept's order
            for kind in (mujoco.mjtSensor.mjSENS_JOINTPOS, mujoco.mjtSensor.mjSENS_JOINTVEL):
                spec.add_sensor(type=kind, objtype=mujoco.mjtObj.mjOBJ_JOINT, objname=joints[name])
        spec.option.disableflags |= mujoco.mjtDisableBit.mjDSBL_ISLAND  # one robot is one island
        spec.memory = 1 << 20
        self.model = spec.compile()
        self.data = mujoco.MjData(self.model)
        self.sensors = self.data.sensordata
        self.standing = self.model.qpos0.copy()
        self._gains = b""

    def load(self, state: np.ndarray, gains: bytes) -> None:
        """Give a world its turn. Gains live in the model, and are mostly there already."""
        mujoco.mj_setState(self.model, self.data, state, _KEPT)
        if gains != self._gains:
            self._gains = gains
            self.model.actuator_biasprm[:, 1:3] = -np.frombuffer(gains).reshape(JOINTS, 2)


class World:
    """One robot on a plane. `percept` is always ready before the next command comes, as in the official match loop."""

    def __init__(self, physics: Physics) -> None:
        self._physics = physics
        model = physics.model
        self._state = np.zeros(mujoco.mj_stateSize(model, _KEPT))
        _, self.pose, self.motion, self.control = np.split(self._state, np.cumsum([1, model.nq, 2 * model.nv]))
        self._state[0] = 1.0  # not 0, or a reset of the clock would not show
        self._motors = np.tile([0.0, 0.0, 1.0, 1.0, 0.0], (JOINTS, 1))  # angle°, speed°, kp, kd, torque
        self.apply(Commands(list(SPAWN), {}))
        physics.load(self._state, self._gains)
        mujoco.mj_forward(model, physics.data)
        self._sensors = physics.sensors * _SI_TO_DIGITS
        self.sense()

    def apply(self, commands: Commands) -> None:
        for motor, command in commands.motors.items():
            self._motors[motor] = command
        angle, speed, kp, kd, torque = self._motors.T
        self._gains = self._motors[:, 2:4].tobytes()
        self._per_degree = np.radians(kp)
        self._offset = kd * np.radians(speed) + torque
        self.control[:] = self._per_degree * angle + self._offset
        if commands.beam:
            x, y, heading = commands.beam
            half = math.radians(heading) / 2
            self.pose[:] = self._physics.standing
            self.pose[:2] = -abs(x), y  # every robot is on the left team
            self.pose[3:7] = math.cos(half), 0, 0, math.sin(half)
            self.motion[:] = 0  # the solver's warm start too, so that an episode does not depend on the one before

    def aim(self, angles: list[float]) -> None:
        """Change all the target angles and nothing else."""
        self._motors[:, 0] = angles
        np.add(self._per_degree * self._motors[:, 0], self._offset, out=self.control)

    def step(self) -> None:
        model, data = self._physics.model, self._physics.data
        self._physics.load(self._state, self._gains)
        try:
            mujoco.mj_step(model, data, SUBSTEPS)
        except mujoco.FatalError:
            mujoco.mj_resetData(model, data)  # the next world must not inherit a half-done step
            raise
        if data.time < self._state[0] + 0.99 * CYCLE:  # MuJoCo gives up by resetting, and the clock with the rest
            raise mujoco.FatalError("the physics diverged")
        mujoco.mj_getState(model, data, self._state, _KEPT)
        self._sensors = self._physics.sensors * _SI_TO_DIGITS

    def sense(self) -> None:
        """Write the percept of the last step."""
        values = np.trunc(self._sensors) / _SCALE
        self.percept = _PERCEPT % (self._state[0], *values.tolist())
