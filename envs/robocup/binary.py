"""The fast server's own form of the messages: the text protocol's rounding and delay, without the text. No I/O.

Each begins with a mark of 8 bytes, which no text does. Numbers are little-endian doubles, in the text's units.

    step      STEP, kp and kd of each motor, the 23 target angles
    reset     RESET, the gains, the beam's three values, how many cycles beam, how many there are, each one's targets,
              and then the draft as JSON, or nothing for exact physics. It has one answer, that to its last cycle
    percept   PERCEPT, the 59 sensor values
"""

import dataclasses
import json
from typing import NamedTuple

import numpy as np

from ppomux.envs.robocup.draft import Draft
from ppomux.envs.robocup.t1 import JOINTS, SENSOR_VALUES
from ppomux.net.errors import ProtocolError

OFFER = b"(ppomux (binary 1))"  # in a server's first percept: it takes these messages, and trunks
STEP, RESET, PERCEPT = b"\0step\0\0\0", b"\0reset\0\0", b"\0percept"
MARK = 8
ROW = 8 * JOINTS
HEAD = MARK + 2 * ROW  # up to the end of the gains
PERCEPT_SIZE = MARK + 8 * SENSOR_VALUES
DOUBLE = np.dtype("<f8")


class Reset(NamedTuple):
    gains: bytes
    beam: list[float]
    beam_cycles: int
    targets: np.ndarray
    draft: bytes


def draft_text(draft: Draft, nominal_pose: np.ndarray) -> bytes:
    pose = np.broadcast_to(nominal_pose, JOINTS)[list(draft.rigid)].tolist()
    return json.dumps(dataclasses.asdict(draft) | {"rigid": list(zip(draft.rigid, pose, strict=True))}).encode()


class Encoder:
    def __init__(self) -> None:
        self._given = self._gains = b""

    def set_gains(self, kp: np.ndarray, kd: np.ndarray) -> None:
        if (given := kp.tobytes() + kd.tobytes()) != self._given:
            rounded = [[float(f"{p:g}"), float(f"{d:g}")] for p, d in zip(kp, kd, strict=True)]
            self._given, self._gains = given, np.array(rounded, DOUBLE).tobytes()

    def steps(self, targets: np.ndarray) -> list[bytes]:
        """One message per row of target angles, which are in radians."""
        head, data = STEP + self._gains, _degrees(targets)
        return [head + data[start : start + ROW] for start in range(0, len(data), ROW)]

    def reset(self, beam: np.ndarray, beam_cycles: int, targets: np.ndarray, draft: bytes) -> bytes:
        numbers = np.array([beam[0], beam[1], np.degrees(beam[2]), beam_cycles, len(targets)], DOUBLE).round(3)
        return b"".join([RESET, self._gains, numbers.tobytes(), _degrees(targets), draft])


def _degrees(angles: np.ndarray) -> bytes:
    return np.degrees(angles, dtype=float).round(3).astype(DOUBLE, copy=False).tobytes()


def read_reset(message: bytes, max_cycles: int) -> Reset:
    try:
        *beam, beam_cycles, cycles = np.frombuffer(message, DOUBLE, 5, HEAD).tolist()
        if 0 <= beam_cycles < cycles <= max_cycles:
            targets = np.frombuffer(message, DOUBLE, int(cycles) * JOINTS, HEAD + 40).reshape(-1, JOINTS)
            return Reset(message[MARK:HEAD], beam, int(beam_cycles), targets, message[HEAD + 40 + targets.nbytes :])
    except ValueError:
        pass
    raise ProtocolError("sent a malformed reset")


def sensors(answer: bytes) -> bytes:
    if len(answer) != PERCEPT_SIZE or not answer.startswith(PERCEPT):
        raise ProtocolError(f"sent something that is not a T1 percept: {answer[:60]!r}")
    return answer[MARK:]
