"""The worlds of one connection in the fast server, as arrays with a row per world."""

import math
from collections.abc import Sequence

import mujoco
import numpy as np
from mujoco.rollout import Rollout

from ppomux.envs.robocup.binary import GAINS, Reset, checked
from ppomux.envs.robocup.scene import Change
from ppomux.envs.robocup.servers import staging
from ppomux.envs.robocup.servers.fast.physics import KEPT, Physics
from ppomux.envs.robocup.t1 import CYCLE, JOINTS, SENSOR_VALUES, SIGHT, TRUTH, Percept, to_si
from ppomux.envs.seats import ALL, Rows, listed

SPAWN = [-3.0, 21.0, -90.0]  # where the official server puts a team's first player
FIRST_GAINS = np.ones(2 * JOINTS).tobytes()
_ROLLOUT = Rollout(nthread=0)
_ORIGIN = [0.0, 0.0, 0.0]


class Worlds:
    """Each is one robot or several on a plane. `sensed` is always ready before the next command comes, as in the
    official match loop. Its row is NaN from when a world's physics diverges until that is reset.
    """

    def __init__(self, physics: Physics, count: int) -> None:
        self.physics, self.count, model = physics, count, physics.model
        self._states = np.zeros((count, mujoco.mj_stateSize(model, KEPT)))
        parts = np.split(self._states, np.cumsum([1, model.nq, model.nv, model.nv]), axis=1)
        self.time, (poses, motions, self._warm_start, self.control) = parts[0][:, 0], parts[1:]
        self._robots, self._stock = robots, _ = physics.robots, (staging.BuildSetter.STOCK,) * physics.robots
        pose, self._ball_pose = np.split(poses, [robots * len(physics.standing)], axis=1)
        motion, self._ball_motion = np.split(motions, [robots * (len(physics.standing) - 1)], axis=1)
        self.pose, self._motion = pose.reshape(count, robots, -1), motion.reshape(count, robots, -1)
        self._readings = np.zeros((count, model.nsensordata))
        self._rows = list(zip(self._states, self._readings, strict=True))
        sizes = 1 + model.nq + model.nv, model.nsensordata
        self._rolled = [np.zeros((count, physics.substeps, size)) for size in sizes]  # after each substep
        self._fittings = [(FIRST_GAINS * robots, self._stock)] * count
        self._shared_gains = b""  # the set that all have, if they have the same
        self._per_degree = np.zeros_like(self.control)  # of a motor's target
        self._looks, self._lost = np.zeros((2, count), bool)
        self.sensed = np.zeros((count, robots, len(to_si(physics.has_ball, robots))))

        poses[:], self.time[:] = model.qpos0, 1.0  # MuJoCo sets the time to 0 when it gives up, which must show
        self.beam(0, SPAWN)
        self._spawned = self._states[0].copy()
        physics.fit(self._fittings[0])
        mujoco.mj_setState(model, physics.data, self._spawned, KEPT)
        mujoco.mj_forward(model, physics.data)
        self._states[:], self._readings[:] = self._spawned, physics.data.sensordata
        self._sense(ALL)

    def set_gains(self, where: Rows, gains: bytes) -> None:
        """One set for all the robots of these worlds, or one each."""
        if gains != self._shared_gains:
            shared, size = len(gains) == GAINS, self._robots * GAINS
            sets = gains * self._robots if shared else gains
            table = checked(np.frombuffer(sets)).reshape(-1, self._robots, JOINTS, 2)
            self._per_degree[where] = np.radians(table[..., self.physics.moving, 0]).reshape(len(table), -1)
            for row, seat in enumerate(listed(where, self.count)):
                self._fittings[seat] = sets if shared else sets[row * size : (row + 1) * size], self._fittings[seat][1]
            self._shared_gains = gains if shared and where is ALL else b""

    def aim(self, where: Rows | int, angles: np.ndarray) -> None:
        """Make the motors plain position servos with these targets."""
        per_degree = self._per_degree[where]
        self.control[where] = per_degree * angles.take(self.physics.moving, axis=-1).reshape(per_degree.shape)

    def step(self, where: Rows) -> None:
        if not (where is ALL and self._roll()):
            self._advance(listed(where, self.count))
        self._sense(where)

    def _roll(self) -> bool:
        """Step all worlds in one call, if they are alike and need no warm start. Return whether that went well."""
        physics, fitting = self.physics, self._fittings[0]
        if not physics.is_draft or self._fittings.count(fitting) < self.count:
            return False
        if fitting != physics.fitted:
            physics.fit(fitting)
        states, readings = self._rolled
        starts, controls = self._states[:, : states.shape[2]], self.control[:, None].repeat(physics.substeps, axis=1)
        outputs = {"nstep": physics.substeps, "state": states, "sensordata": readings, "skip_checks": True}
        _ROLLOUT.rollout([physics.model] * self.count, [physics.data], starts.copy(), controls, **outputs)
        if np.count_nonzero(states[:, -1, 0] < self.time + 0.99 * CYCLE):
            return False
        starts[:], self._readings[:] = states[:, -1], readings[:, -1]
        return True

    def _advance(self, seats: Sequence[int]) -> None:
        """The worlds take turns in one `MjData`."""
        physics, fittings, rows = self.physics, self._fittings, self._rows
        model, data, substeps, sensors = physics.model, physics.data, physics.substeps, physics.data.sensordata
        for seat in seats:
            state, readings = rows[seat]
            if fittings[seat] != physics.fitted:
                physics.fit(fittings[seat])
            due = state[0] + 0.99 * CYCLE
            mujoco.mj_setState(model, data, state, KEPT)
            try:
                mujoco.mj_step(model, data, substeps)
            except mujoco.FatalError:
                mujoco.mj_resetData(model, data)  # the next world must not inherit a half-done step
            mujoco.mj_getState(model, data, state, KEPT)
            readings[:] = sensors
            if state[0] < due:  # MuJoCo gives up by resetting, and the clock with the rest
                state[:], self._lost[seat] = self._spawned, True

    def change(self, seat: int, robot: int, change: Change) -> None:
        staging.move_robot(change, self.pose[seat, robot], self._motion[seat, robot], self.physics.moving)
        gains, builds = self._fittings[seat]
        self._fittings[seat] = gains, (*builds[:robot], staging.rebuilt(builds[robot], change), *builds[robot + 1 :])
        if self.physics.has_ball:
            staging.move_ball(change, self._ball_pose[seat], self._ball_motion[seat])

    def reset(self, seat: int, reset: Reset) -> None:
        """Run a reset up to the step of its last cycle."""
        self.set_gains(alone := slice(seat, seat + 1), reset.gains)
        self._fittings[seat], self._lost[seat] = (self._fittings[seat][0], self._stock), False
        if self._robots > 1:  # they get no beam, which does this for one
            self._warm_start[seat] = 0
        first = self._recall(seat, reset) if self.physics.is_draft and reset.beam_cycles and not reset.changes else 0
        for cycle in range(first, len(reset.targets)):
            if cycle < reset.beam_cycles:
                self.beam(seat, reset.beam)
            for robot, change in enumerate(reset.changes if cycle == max(0, reset.beam_cycles - 1) else ()):
                self.change(seat, robot, change)
            self.aim(seat, reset.targets[cycle])
            if cycle < len(reset.targets) - 1:
                self._advance([seat])
        self._looks[seat] = len(reset.targets) % 2  # the ball is seen in a reset's second percept, and every other one
        self._sense(alone)

    def _sense(self, where: Rows) -> None:
        readings = self._readings[where]
        self.sensed[where, :, :SENSOR_VALUES] = self.physics.sense(readings)
        if self.physics.sees:
            self._looks[where] ^= True
            seen = self.physics.see(readings) * self._looks[where, None, None]
            if self.physics.has_ball:
                self.sensed[where, :, SIGHT] = seen[..., :3]
                self.sensed[where, :, TRUTH] = np.hstack([self._ball_pose[where, :3], self._ball_motion[where, :3]])[
                    :, None
                ]
            else:
                self.sensed[where, :, SIGHT.start : TRUTH.stop] = 0
            if self._robots > 1:
                others = Percept.others_at(self.sensed.shape[2])
                self.sensed[where, :, others] = seen[..., 3 * self.physics.has_ball :]
                self.sensed[where, :, others.stop :] = self.physics.touches(readings)
        if np.count_nonzero(self._lost):
            self.sensed[self._lost] = np.nan

    def _recall(self, seat: int, reset: Reset) -> int:
        """Skip the cycles that this reset has in common with the last one on this model. Return how many.

        Their states are stored for a beam to the origin. A plane is the same everywhere, so one is then moved into
        place; only its friction is not quite the same in all directions, which is why exact physics does without.
        """
        state, stored, told = self._states[seat], self.physics.stored, [reset.gains + bytes([reset.beam_cycles])]
        told += [targets.tobytes() for targets in reset.targets[:-2]]  # one cycle must still run, for its percept
        shared = next((n for n, (old, new) in enumerate(zip(stored, told, strict=False)) if old[0] != new), None)
        if shared is None and len(stored) >= len(told):
            shared = len(told)
        if shared is None or shared <= reset.beam_cycles:
            stored[:], shared = [(told[0], state.copy())], len(told)
            for cycle, targets in enumerate(reset.targets[:-2]):
                if cycle < reset.beam_cycles:
                    self.beam(seat, _ORIGIN)
                self.aim(seat, targets)
                self._advance([seat])
                stored.append((told[cycle + 1], state.copy()))
        state[1:] = stored[shared - 1][1][1:]
        self._move(seat, reset.beam)
        return shared - 1

    def beam(self, seat: int, place: Sequence[float]) -> None:
        """Of a world's first robot."""
        self.pose[seat, 0] = self.physics.standing
        self.pose[seat, 0, :2] = self._motion[seat, 0] = 0
        self._warm_start[seat] = 0  # an old one would tie this episode to the last
        self._move(seat, place)

    def _move(self, seat: int, place: Sequence[float]) -> None:
        """Turn the robot about the origin, and shift it. Every robot is on the left team."""
        (x, y, heading), pose = place, self.pose[seat, 0]
        turn = np.array([math.cos(math.radians(heading) / 2), 0, 0, math.sin(math.radians(heading) / 2)])
        for vector in (pose[:3], self._motion[seat, 0, :3], self._warm_start[seat, :3]):
            mujoco.mju_rotVecQuat(vector, vector.copy(), turn)
        mujoco.mju_mulQuat(pose[3:7], turn, pose[3:7].copy())
        pose[:2] += -abs(x), y
