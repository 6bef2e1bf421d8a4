"""The fast server's own form of the messages: the text protocol's rounding and delay, without the text. No I/O.

Each begins with a mark of 8 bytes, which no text does. Numbers are little-endian doubles, in the text's units.

    step      STEP, kp and kd of each motor, the 23 target angles, and perhaps a `Change` as JSON
    reset     RESET, the gains, the beam's three values, how many cycles beam, how many there are, each one's targets,
              the model as JSON, a line feed, and perhaps a `Change`. It has one answer, that to its last cycle
    percept   PERCEPT, the 59 sensor values, and 9 of the ball if the model has one
"""

import dataclasses
import json
from typing import NamedTuple

import numpy as np

from ppomux.envs.robocup import scene
from ppomux.envs.robocup.draft import Draft
from ppomux.envs.robocup.t1 import JOINTS
from ppomux.net.errors import ProtocolError

OFFER = b"(ppomux (binary 1))"  # in a server's first percept, it says that the server takes these messages
STEP, RESET, PERCEPT = b"\0step\0\0\0", b"\0reset\0\0", b"\0percept"
MARK = 8
ROW = 8 * JOINTS
HEAD = MARK + 2 * ROW  # up to the end of the gains
DOUBLE = np.dtype("<f8")
PLAIN_MODEL = b"{}"


class Reset(NamedTuple):
    gains: bytes
    beam: list[float]
    beam_cycles: int
    targets: np.ndarray
    model: bytes
    change: scene.Change | None


def model_text(draft: Draft | None, nominal_pose: np.ndarray, ball: bool) -> bytes:
    model: dict = {"ball": True} if ball else {}
    if draft:
        pose = np.broadcast_to(nominal_pose, JOINTS)[list(draft.rigid)].tolist()
        model["draft"] = dataclasses.asdict(draft) | {"rigid": list(zip(draft.rigid, pose, strict=True))}
    return json.dumps(model).encode()


class Encoder:
    def __init__(self) -> None:
        self._given = self._gains = b""

    def set_gains(self, kp: np.ndarray, kd: np.ndarray) -> None:
        if (given := kp.tobytes() + kd.tobytes()) != self._given:
            rounded = [[float(f"{p:g}"), float(f"{d:g}")] for p, d in zip(kp, kd, strict=True)]
            self._given, self._gains = given, np.array(rounded, DOUBLE).tobytes()

    def steps(self, targets: np.ndarray, gains: np.ndarray | None = None) -> list[bytes]:
        """One message per row of target angles, which are in radians. `gains` are [row, motor, kp or kd]."""
        data = _degrees(targets)
        if gains is None:
            head = STEP + self._gains
            return [head + data[start : start + ROW] for start in range(0, len(data), ROW)]
        return [STEP + own.tobytes() + data[n * ROW : (n + 1) * ROW] for n, own in enumerate(gains.astype(DOUBLE))]

    def reset(
        self, beam: np.ndarray, beam_cycles: int, targets: np.ndarray, gains: np.ndarray | None, tail: bytes
    ) -> bytes:
        numbers = np.array([beam[0], beam[1], np.degrees(beam[2]), beam_cycles, len(targets)], DOUBLE).round(3)
        own = self._gains if gains is None else gains.astype(DOUBLE).tobytes()
        return b"".join([RESET, own, numbers.tobytes(), _degrees(targets), tail])


def _degrees(angles: np.ndarray) -> bytes:
    return np.degrees(angles, dtype=float).round(3).astype(DOUBLE, copy=False).tobytes()


def read_reset(message: bytes, max_cycles: int) -> Reset:
    try:
        *beam, beam_cycles, cycles = np.frombuffer(message, DOUBLE, 5, HEAD).tolist()
        if 0 <= beam_cycles < cycles <= max_cycles:
            targets = np.frombuffer(message, DOUBLE, int(cycles) * JOINTS, HEAD + 40).reshape(-1, JOINTS)
            model, _, change = message[HEAD + 40 + targets.nbytes :].partition(b"\n")
            return Reset(message[MARK:HEAD], beam, int(beam_cycles), targets, model, read_change(change))
    except ValueError:
        pass
    raise ProtocolError("sent a malformed reset")


def read_change(text: bytes) -> scene.Change | None:
    try:
        return scene.decode(text) if text else None
    except (RecursionError, ValueError) as error:
        raise ProtocolError(f"sent a malformed change: {error}") from None


def sensors(answer: bytes, size: int) -> bytes:
    if len(answer) != MARK + size or not answer.startswith(PERCEPT):
        raise ProtocolError(f"sent something that is not a T1 percept: {answer[:60]!r}")
    return answer[MARK:]
