"""The client's messages to robot servers and their answers: text for one robot, or arrays for seats. No I/O."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ppomux.envs import seats
from ppomux.envs.driver import Arrival
from ppomux.envs.robocup import binary, codec, scene
from ppomux.envs.robocup.checks import checked
from ppomux.envs.robocup.noise import BLOCK, Static
from ppomux.envs.robocup.scene import Change
from ppomux.envs.robocup.t1 import JOINTS, MARKERS, Percept, to_si
from ppomux.envs.robocup.task import Task, owns_scene, per_joint
from ppomux.net.errors import PpomuxError, ProtocolError
from ppomux.net.pool import Link

MAX_JUMP = 1.0  # metres in one cycle. A robot goes further only if MuJoCo has reset its world, or a referee moved it
CENTRE_SPOT, OUT_OF_THE_WAY = (0, 0, scene.BALL_RADIUS), (0, 1000, scene.BALL_RADIUS)


class Exchange:
    """It keeps each robot's last good percept."""

    def __init__(self, task: Task, *, draft: bool) -> None:
        num_envs, robots = task.worlds.size, len(task.robots)
        self._task, self._draft, self._owns_scene = task, draft, owns_scene(task)
        self.model = binary.model_text(task.draft_physics if draft else None, task.nominal_pose, task.has_ball, robots)
        self._given_gains = self._shared_gains = b""  # the task's latest, and those as they travel
        self._text = codec.MotorEncoder(per_joint(task, "kp"), per_joint(task, "kd"))
        self._to_si = to_si(task.has_ball, robots)
        self._sensors = np.zeros((num_envs, len(self._to_si)))  # in the wire's units
        self._static = Static(task.rngs, 1 + robots * len(MARKERS) if robots > 1 else int(task.has_ball))
        self._noisy, self._fresh = self._sensors.copy(), np.ones(num_envs, bool)  # a fresh percept has no noise yet
        # For robots that speak text:
        self._resets: dict[int, tuple[int, list[bytes]]] = {}  # how many answers a reset has, and those so far
        self._beams: list[np.ndarray | None] = [None] * num_envs  # where a reset should put each robot
        self._may_jump = [0] * num_envs  # percepts in which a robot that the task has placed may still jump

    def percept(self, ids: Any) -> Percept:
        values = self._sensors.take(ids, axis=0) * self._to_si
        if (noise := self._task.noise) is None:
            return Percept(values)
        if (fresh := self._fresh[ids := np.asarray(ids)]).any():
            self._noisy[ids[fresh]], self._fresh[ids] = self._static(noise, ids[fresh], values[fresh]), False
        return Percept(values, self._noisy[ids])

    def forget_draws(self, robot: int) -> None:
        """Its generator has been seeded."""
        self._static.used[robot] = BLOCK

    def greeting(self, link: Link) -> bytes:
        return binary.greeting(len(link.envs), self.model) if link.seated else codec.INIT

    def welcome(self, link: Link, answer: bytes) -> None:
        if link.seated:
            if answer != binary.OFFER:
                raise ProtocolError(f"gave no seats: {answer[:200].decode(errors='replace')}")
            return
        codec.parse_percept(answer)
        self._resets.pop(env := link.envs[0], None)
        if self._draft:
            raise PpomuxError(f"--physics draft needs the fast server of this ppomux, and env {env} has another")
        if self._owns_scene and codec.TRUE_BALL not in answer:
            raise PpomuxError(
                f"{type(self._task).__name__} has a ball, or places or pushes its robot, and the server of env {env} "
                "cannot do that: use --server official, or start the server with this ppomux's serve"
            )

    def reset(self, link: Link, env: int, beam: np.ndarray, start: Change | None, targets: np.ndarray) -> list[bytes]:
        task, envs = self._task, np.array([env])
        change = self.encode_start(self.checked("start_scene", start or Change())) if self._owns_scene else b""
        if link.seated:
            rest = binary.reset(beam, task.beam_cycles, targets, self.gains(envs), change)
            return [seats.head_for(binary.RESET, link, envs) + rest]
        self._beams[env] = beam if task.beam_cycles and not (start and start.position is not None) else None
        self._resets[env] = len(targets), []
        # Even the first message commands every motor: the official server leaves them uninitialised after a join.
        messages = self._motor_texts(envs, targets)
        last_beam = max(0, task.beam_cycles - 1)
        messages[last_beam] = codec.change(change) + messages[last_beam]
        messages[: task.beam_cycles] = [codec.beam(*beam) + message for message in messages[: task.beam_cycles]]
        return messages

    def step(self, link: Link, envs: np.ndarray, targets: np.ndarray, changes: dict[int, Change]) -> bytes:
        """The message for some of a link's robots. It takes those changes out of `changes` that it sends."""
        if link.seated:
            rest = binary.step(targets, self.gains(envs), self.encode_changes(envs, changes))
            return seats.head_for(binary.STEP, link, envs) + rest
        moved = getattr(changes.get(env := link.envs[0]), "position", None) is not None
        self._may_jump[env] = 2 if moved else self._may_jump[env] - 1
        return codec.change(self.encode_changes(envs, changes).get(0, b"")) + self._motor_texts(envs, targets)[0]

    def encode_start(self, start: Change, *, with_ball: bool = True) -> bytes:
        """Nothing is left of the last episode, and only a task with a ball meets one."""
        place = CENTRE_SPOT if self._task.has_ball else OUT_OF_THE_WAY
        return scene.encode(scene.AS_BUILT | Change(ball_position=place if with_ball else None) | start)

    def encode_changes(self, robots: np.ndarray, changes: dict[int, Change]) -> dict[int, bytes]:
        """These robots' changes by row, which it takes out of `changes`."""
        theirs = {row: changes.pop(n) for row, n in enumerate(robots.tolist() if changes else ()) if n in changes}
        return {row: scene.encode(self.checked("change_scene", change)) for row, change in theirs.items() if change}

    def read(self, link: Link, answer: bytes) -> Arrival | None:
        if link.seated:
            return self._read_seats(link, answer)
        if (env := link.envs[0]) in self._resets:
            due, answers = self._resets[env]
            answers.append(answer)
            if len(answers) < due:
                return None
            self._check_beam(env, self._resets.pop(env)[1])
            self._may_jump[env] = 1
        values = codec.parse_percept(answer) + (codec.parse_ball(answer) if self._task.has_ball else [])
        if self._may_jump[env] <= 0 and (jump := math.dist(values[4:7], self._sensors[env, 4:7])) > MAX_JUMP:
            raise ProtocolError(f"moved the robot {jump:.1f} m in a cycle: its physics diverged, or a referee acted")
        self._sensors[env], self._fresh[env] = values, True
        return Arrival(seats.envs_at(link))

    def _read_seats(self, link: Link, answer: bytes) -> Arrival:
        where, count, at = seats.read_head(answer, len(link.envs))
        if not np.count_nonzero(lost := self.take_rows(envs := seats.envs_at(link, where), answer, at, count)):
            return Arrival(envs)
        return Arrival(envs, dict.fromkeys(np.arange(len(self._sensors))[envs][lost].tolist(), "the physics diverged"))

    def take_rows(self, robots: seats.Rows, answer: bytes, at: int, count: int) -> np.ndarray:
        """Keep the percepts of an answer for seats. Return which of them were no good."""
        if answer[:1] != binary.PERCEPTS or len(answer) != at + count * self._sensors[0].nbytes:
            raise ProtocolError(f"sent something that is not a T1 percept: {answer[:60]!r}")
        rows, self._fresh[robots] = np.ndarray((count, len(self._to_si)), binary.DOUBLE, answer, at), True
        if np.count_nonzero(finite := np.isfinite(rows)) == rows.size:
            self._sensors[robots] = rows
            return np.zeros(count, bool)
        good = finite.all(1)
        self._sensors[np.arange(len(self._sensors))[robots][good]] = rows[good]
        return ~good

    def _check_beam(self, env: int, answers: Sequence[bytes]) -> None:
        if (beam := self._beams[env]) is None:
            return

        def away(answer: bytes) -> float:
            x, y = codec.parse_percept(answer)[4:6]
            return math.dist((-abs(x), y), beam[:2])  # the right-hand team is beamed to +x

        # With match timing the beam shows in the second answer. By the last one the robot may have gone anywhere.
        if away(answers[1]) > 0.2:
            raise ProtocolError("ignored the beam, which works only before kick-off")
        if not self._sensors[env].any() and away(answers[0]) < 0.01:
            raise PpomuxError(
                f"the server of env {env} runs with --sequential, and so without a match's cycle of delay. A policy "
                "trained there would not suit a match: start it without that flag"
            )

    def gains(self, envs: np.ndarray) -> bytes:
        """A set of gains for each robot, or one for all."""
        task = self._task
        if (own := task.robot_gains(envs)) is not None:
            own_rows = checked(task, "robot_gains", own, (2, len(envs), JOINTS)).transpose(1, 2, 0)
            return own_rows.round(2).astype(binary.DOUBLE).tobytes()
        kp, kd = per_joint(task, "kp"), per_joint(task, "kd")
        if (given := kp.tobytes() + kd.tobytes()) != self._given_gains:
            self._given_gains, self._shared_gains = given, binary.shared_gains(kp, kd)
        return self._shared_gains

    def _motor_texts(self, envs: np.ndarray, targets: np.ndarray) -> list[bytes]:
        """For one robot, a message per row of targets."""
        self._text.set_gains(*np.frombuffer(self.gains(envs), binary.DOUBLE).reshape(JOINTS, 2).T)
        return self._text(targets)

    def checked(self, method: str, change: Change) -> Change:
        try:
            if not isinstance(change, Change):
                raise ValueError(f"expected a Change, got {change!r:.60}")
            if not self._task.has_ball and any(name.startswith("ball") for name in change.given()):
                raise ValueError("only a task with has_ball = True can move the ball")
            scene.checked(change.given())
            if self._draft and self._task.draft_physics:
                self._task.draft_physics.check(change, self._task.nominal_pose)
            return change
        except ValueError as error:
            raise PpomuxError(f"{type(self._task).__name__}.{method}: {error}") from None
