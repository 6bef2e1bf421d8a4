"""The client's messages to robot servers and their answers, as text or, where a server offers it, binary. No I/O."""

import math
from collections.abc import Sequence

import numpy as np

from ppomux.envs.robocup import binary, codec, scene
from ppomux.envs.robocup.checks import checked
from ppomux.envs.robocup.scene import Change
from ppomux.envs.robocup.t1 import BALL_TO_SI, JOINTS, WIRE_TO_SI, Percept
from ppomux.envs.robocup.task import Task, owns_scene, per_joint
from ppomux.net.errors import PpomuxError, ProtocolError

MAX_JUMP = 1.0  # metres in one cycle. A robot goes further only if MuJoCo has reset its world, or a referee moved it
CENTRE_SPOT, OUT_OF_THE_WAY = (0, 0, scene.BALL_RADIUS), (0, 1000, scene.BALL_RADIUS)


class Exchange:
    """It keeps each robot's last good percept."""

    def __init__(self, task: Task, *, draft: bool) -> None:
        num_envs = len(task.steps)
        self._task, self._draft, self._owns_scene = task, draft, owns_scene(task)
        self._model = binary.model_text(task.draft_physics if draft else None, task.nominal_pose, task.has_ball)
        self._text, self._binary = codec.MotorEncoder(per_joint(task, "kp"), per_joint(task, "kd")), binary.Encoder()
        self.text_envs = set(range(num_envs))  # the envs whose server has not offered binary messages
        self._to_si = np.concatenate([WIRE_TO_SI, BALL_TO_SI]) if task.has_ball else WIRE_TO_SI
        # In the wire's units. Each env's row can also be written as bytes.
        self._sensors = np.zeros((num_envs, len(self._to_si)), binary.DOUBLE)
        self._sensor_bytes = [row.data.cast("B") for row in self._sensors]
        self._beams: list[np.ndarray | None] = [None] * num_envs  # where a reset should put each robot
        self._may_jump = [0] * num_envs  # percepts in which a robot that the task has placed may still jump

    def percept(self, ids: np.ndarray | list[int]) -> Percept:
        return Percept(self._sensors.take(ids, axis=0) * self._to_si)

    def welcome(self, env: int, answer: bytes) -> None:
        codec.parse_percept(answer)
        if binary.OFFER in answer:
            self.text_envs.discard(env)
            return
        self.text_envs.add(env)
        if self._draft:
            raise PpomuxError(
                f"--physics draft needs the fast server of ppomux 0.2 or later, and env {env} has another"
            )
        if self._owns_scene and codec.TRUE_BALL not in answer:
            raise PpomuxError(
                f"{type(self._task).__name__} has a ball, or places or pushes its robot, and the server of env {env} "
                "cannot do that: use --server official, or start the server with ppomux serve"
            )

    def reset(self, env: int, beam: np.ndarray, start: Change | None, targets: np.ndarray) -> Sequence[bytes]:
        task, gains, change = self._task, self._gains(np.array([env])), b""
        if self._owns_scene:  # nothing is left of the last episode, and only a task with a ball meets one
            plain = scene.AS_BUILT | Change(ball_position=CENTRE_SPOT if task.has_ball else OUT_OF_THE_WAY)
            change = self._encode("start_scene", start or Change(), plain)
        if env not in self.text_envs:
            return [self._binary.reset(beam, task.beam_cycles, targets, gains, self._model + b"\n" + change)]
        self._beams[env] = beam if task.beam_cycles and not (start and start.position is not None) else None
        # Even the first message commands every motor: the official server leaves them uninitialised after a join.
        messages = (self._text if gains is None else codec.MotorEncoder(*gains[0].T))(targets)
        last_beam = max(0, task.beam_cycles - 1)
        messages[last_beam] = codec.change(change) + messages[last_beam]
        messages[: task.beam_cycles] = [codec.beam(*beam) + message for message in messages[: task.beam_cycles]]
        return messages

    def steps(self, ids: np.ndarray, targets: np.ndarray, changes: dict[int, Change]) -> Sequence[bytes]:
        """One message per robot. It takes those changes out of `changes` that it sends."""
        gains = self._gains(ids)
        messages = self._binary.steps(targets, gains)
        if not (self.text_envs or changes):
            return messages
        for row, env in enumerate(ids.tolist()):
            change = changes.pop(env, None)
            encoded = self._encode("change_scene", change, Change()) if change else b""
            if env in self.text_envs:
                encoder = self._text if gains is None else codec.MotorEncoder(*gains[row].T)
                messages[row] = codec.change(encoded) + encoder(targets[row : row + 1])[0]
                self._may_jump[env] = 2 if change and change.position is not None else self._may_jump[env] - 1
            else:
                messages[row] += encoded
        return messages

    def read_reset(self, env: int, answers: Sequence[bytes]) -> None:
        if env in self.text_envs:
            self._check_beam(env, answers)
            self._may_jump[env] = 1
        self.read_step(env, answers[-1])

    def read_step(self, env: int, answer: bytes) -> None:
        if env not in self.text_envs:  # that server hangs up if its physics diverges
            self._sensor_bytes[env][:] = binary.sensors(answer, len(self._sensor_bytes[env]))
            return
        values = codec.parse_percept(answer) + (codec.parse_ball(answer) if self._task.has_ball else [])
        if self._may_jump[env] <= 0 and (jump := math.dist(values[4:7], self._sensors[env, 4:7])) > MAX_JUMP:
            raise ProtocolError(f"moved the robot {jump:.1f} m in a cycle: its physics diverged, or a referee acted")
        self._sensors[env] = values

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

    def _gains(self, ids: np.ndarray) -> np.ndarray | None:
        """Each robot's own, [robot, motor, kp or kd], or None if the encoders have the gains of all."""
        task = self._task
        if (own := task.robot_gains(ids)) is not None:
            return checked(task, "robot_gains", own, (2, len(ids), JOINTS)).transpose(1, 2, 0).round(2)
        shared = per_joint(task, "kp"), per_joint(task, "kd")
        if self.text_envs:
            self._text.set_gains(*shared)
        self._binary.set_gains(*shared)
        return None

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
