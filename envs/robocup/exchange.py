"""The client's messages to robot servers and their answers: text for one robot, or arrays for seats. No I/O."""

import math
from collections.abc import Sequence

import numpy as np

from ppomux.envs import seats
from ppomux.envs.driver import Arrival
from ppomux.envs.robocup import binary, codec, scene
from ppomux.envs.robocup.checks import checked
from ppomux.envs.robocup.scene import Change
from ppomux.envs.robocup.t1 import BALL_TO_SI, JOINTS, WIRE_TO_SI, Percept
from ppomux.envs.robocup.task import Task, owns_scene, per_joint
from ppomux.net.errors import PpomuxError, ProtocolError
from ppomux.net.pool import Link

MAX_JUMP = 1.0  # metres in one cycle. A robot goes further only if MuJoCo has reset its world, or a referee moved it
CENTRE_SPOT, OUT_OF_THE_WAY = (0, 0, scene.BALL_RADIUS), (0, 1000, scene.BALL_RADIUS)


class Exchange:
    """It keeps each robot's last good percept."""

    def __init__(self, task: Task, *, draft: bool) -> None:
        num_envs = len(task.steps)
        self._task, self._draft, self._owns_scene = task, draft, owns_scene(task)
        self._model = binary.model_text(task.draft_physics if draft else None, task.nominal_pose, task.has_ball)
        self._given_gains = self._shared_gains = b""  # the task's latest, and those as they travel
        self._text = codec.MotorEncoder(per_joint(task, "kp"), per_joint(task, "kd"))
        self._to_si = np.concatenate([WIRE_TO_SI, BALL_TO_SI]) if task.has_ball else WIRE_TO_SI
        self._sensors = np.zeros((num_envs, len(self._to_si)))  # in the wire's units
        # For robots that speak text:
        self._resets: dict[int, tuple[int, list[bytes]]] = {}  # how many answers a reset has, and those so far
        self._beams: list[np.ndarray | None] = [None] * num_envs  # where a reset should put each robot
        self._may_jump = [0] * num_envs  # percepts in which a robot that the task has placed may still jump

    def percept(self, ids: np.ndarray | list[int]) -> Percept:
        return Percept(self._sensors.take(ids, axis=0) * self._to_si)

    def greeting(self, link: Link) -> bytes:
        return binary.greeting(len(link.envs), self._model) if link.seated else codec.INIT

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
        task, envs, change = self._task, np.array([env]), b""
        if self._owns_scene:  # nothing is left of the last episode, and only a task with a ball meets one
            plain = scene.AS_BUILT | Change(ball_position=CENTRE_SPOT if task.has_ball else OUT_OF_THE_WAY)
            change = self._encode("start_scene", start or Change(), plain)
        if link.seated:
            rest = binary.reset(beam, task.beam_cycles, targets, self._gains(envs), change)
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
        theirs = {row: changes.pop(env) for row, env in enumerate(envs.tolist() if changes else ()) if env in changes}
        encoded = {row: self._encode("change_scene", change, Change()) for row, change in theirs.items() if change}
        if link.seated:
            return seats.head_for(binary.STEP, link, envs) + binary.step(targets, self._gains(envs), encoded)
        env = link.envs[0]
        self._may_jump[env] = 2 if encoded and theirs[0].position is not None else self._may_jump[env] - 1
        return codec.change(encoded.get(0, b"")) + self._motor_texts(envs, targets)[0]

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
        self._sensors[env] = values
        return Arrival(seats.envs_at(link))

    def _read_seats(self, link: Link, answer: bytes) -> Arrival:
        where, count, at = seats.read_head(answer, len(link.envs))
        if answer[:1] != binary.PERCEPTS or len(answer) != at + count * self._sensors[0].nbytes:
            raise ProtocolError(f"sent something that is not a T1 percept: {answer[:60]!r}")
        envs, rows = seats.envs_at(link, where), np.ndarray((count, len(self._to_si)), binary.DOUBLE, answer, at)
        if np.count_nonzero(finite := np.isfinite(rows)) == rows.size:
            self._sensors[envs] = rows
            return Arrival(envs)
        ids, good = np.arange(len(self._sensors))[envs], finite.all(1)
        self._sensors[ids[good]] = rows[good]
        return Arrival(envs, dict.fromkeys(ids[~good].tolist(), "the physics diverged"))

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

    def _gains(self, envs: np.ndarray) -> bytes:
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
        self._text.set_gains(*np.frombuffer(self._gains(envs), binary.DOUBLE).reshape(JOINTS, 2).T)
        return self._text(targets)

    def _encode(self, method: str, change: Change, under: Change) -> bytes:
        try:
            if not isinstance(change, Change):
                raise ValueError(f"expected a Change, got {change!r:.60}")
            if not self._task.has_ball and any(name.startswith("ball") for name in change.given()):
                raise ValueError("only a task with has_ball = True can move the ball")
            encoded = scene.encode(under | change)
            if self._draft and self._task.draft_physics:
                self._task.draft_physics.check(change, self._task.nominal_pose)
            return encoded
        except ValueError as error:
            raise PpomuxError(f"{type(self._task).__name__}.{method}: {error}") from None
