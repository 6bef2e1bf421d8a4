"""One robot's private world in the fast server."""

import math

import mujoco
import numpy as np

from ppomux.envs.robocup.binary import Reset
from ppomux.envs.robocup.scene import Change
from ppomux.envs.robocup.servers import staging
from ppomux.envs.robocup.servers.fast.commands import Commands
from ppomux.envs.robocup.servers.fast.physics import KEPT, Physics
from ppomux.envs.robocup.t1 import CYCLE, JOINTS

SPAWN = [-3.0, 21.0, -90.0]  # where the official server puts a team's first player
_ORIGIN = [0.0, 0.0, 0.0]


class World:
    """A robot on a plane. `sensed` is always ready before the next command comes, as in the official match loop."""

    def __init__(self, physics: Physics) -> None:
        self.physics = physics
        model = physics.model
        self._state = np.zeros(mujoco.mj_stateSize(model, KEPT))
        parts = np.split(self._state, np.cumsum([1, model.nq, model.nv, model.nv]))
        self.time, poses, motions, self._warm_start, self.control = parts
        poses[:] = model.qpos0
        self.pose, self._ball_pose = np.split(poses, [len(physics.standing)])
        self.motion, self._ball_motion = np.split(motions, [len(physics.standing) - 1])
        self._build, self._looks = staging.BuildSetter.STOCK, False
        self.time[0] = 1.0  # MuJoCo sets the time to 0 when it gives up, which must be noticeable
        self._motors = np.tile([0.0, 0.0, 1.0, 1.0, 0.0], (JOINTS, 1))  # angle°, speed°, kp, kd, torque
        self.apply(Commands(SPAWN, {}))
        physics.load(self._state, self.gains, self._build)
        mujoco.mj_forward(model, physics.data)
        self._sense()

    def apply(self, commands: Commands) -> None:
        for motor, command in commands.motors.items():
            self._motors[motor] = command
        self.gains = self._motors[:, 2:4].tobytes()
        _, speed, kp, kd, torque = self._motors.T
        self._per_degree, self._offset = np.radians(kp), kd * np.radians(speed) + torque
        self.aim(self._motors[:, 0])
        if commands.beam:
            self._beam(commands.beam)

    def set_gains(self, gains: bytes) -> None:
        """Make every motor a plain position servo."""
        self._motors[:, 1::3], self._motors[:, 2:4] = 0, np.frombuffer(gains).reshape(JOINTS, 2)
        self.apply(Commands(None, {}))

    def aim(self, angles: list[float] | np.ndarray) -> None:
        """Change all the target angles and nothing else."""
        self._motors[:, 0] = angles
        (self._per_degree * angles + self._offset).take(self.physics.moving, out=self.control)

    def step(self) -> None:
        physics, before = self.physics, self._state[0]
        physics.load(self._state, self.gains, self._build)
        try:
            mujoco.mj_step(physics.model, physics.data, physics.substeps)
        except mujoco.FatalError:
            mujoco.mj_resetData(physics.model, physics.data)  # the next world must not inherit a half-done step
            raise
        mujoco.mj_getState(physics.model, physics.data, self._state, KEPT)
        if self._state[0] < before + 0.99 * CYCLE:  # MuJoCo gives up by resetting, and the clock with the rest
            raise mujoco.FatalError("the physics diverged")
        self._sense()

    def change(self, change: Change | None) -> None:
        if change:
            staging.move_robot(change, self.pose, self.motion, self.physics.moving)
            self._build = staging.rebuilt(self._build, change)
            if self.physics.has_ball:
                staging.move_ball(change, self._ball_pose, self._ball_motion)

    def reset(self, reset: Reset) -> None:
        """Run a reset up to the step of its last cycle."""
        self.set_gains(reset.gains)
        self._build, self._looks = staging.BuildSetter.STOCK, False
        first = self._recall(reset) if self.physics.is_draft and reset.beam_cycles and not reset.change else 0
        for cycle in range(first, len(reset.targets)):
            if cycle < reset.beam_cycles:
                self._beam(reset.beam)
            if cycle == max(0, reset.beam_cycles - 1):
                self.change(reset.change)
            self.aim(reset.targets[cycle])
            if cycle < len(reset.targets) - 1:
                self.step()

    def _sense(self) -> None:
        self.sensed = self.physics.sense()
        if self.physics.has_ball:
            self._looks = not self._looks  # vision comes in every second cycle
            seen = self.physics.see() if self._looks else (0, 0, 0)
            self.sensed = np.concatenate([self.sensed, seen, self._ball_pose[:3], self._ball_motion[:3]])

    def _recall(self, reset: Reset) -> int:
        """Skip the cycles that this reset has in common with the last one on this model. Return how many.

        Their states are stored for a beam to the origin. A plane is the same everywhere, so one is then moved into
        place; only its friction is not quite the same in all directions, which is why exact physics does without.
        """
        stored, told = self.physics.stored, [reset.gains + bytes([reset.beam_cycles])]
        told += [targets.tobytes() for targets in reset.targets[:-2]]  # one cycle must still run, for its percept
        shared = next((n for n, (old, new) in enumerate(zip(stored, told, strict=False)) if old[0] != new), None)
        if shared is None and len(stored) >= len(told):
            shared = len(told)
        if shared is None or shared <= reset.beam_cycles:
            stored[:], shared = [(told[0], self._state.copy())], len(told)
            for cycle, targets in enumerate(reset.targets[:-2]):
                if cycle < reset.beam_cycles:
                    self._beam(_ORIGIN)
                self.aim(targets)
                self.step()
                stored.append((told[cycle + 1], self._state.copy()))
        self._state[1:] = stored[shared - 1][1][1:]
        self._move(reset.beam)
        return shared - 1

    def _beam(self, place: list[float]) -> None:
        self.pose[:] = self.physics.standing
        self.pose[:2] = 0
        self.motion[:] = self._warm_start[:] = 0  # an old warm start would tie this episode to the last one
        self._move(place)

    def _move(self, place: list[float]) -> None:
        """Turn the robot about the origin, and shift it. Every robot is on the left team."""
        x, y, heading = place
        turn = np.array([math.cos(math.radians(heading) / 2), 0, 0, math.sin(math.radians(heading) / 2)])
        for vector in (self.pose[:3], self.motion[:3], self._warm_start[:3]):
            mujoco.mju_rotVecQuat(vector, vector.copy(), turn)
        mujoco.mju_mulQuat(self.pose[3:7], turn, self.pose[3:7].copy())
        self.pose[:2] += -abs(x), y
