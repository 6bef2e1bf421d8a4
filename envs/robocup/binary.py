"""The fast server's messages for seats: the text protocol's rounding and delay, without the text. No I/O.

Numbers are little-endian doubles, in the text's units. All but the first two begin with the head of envs/seats.py.

    greeting  GREETING, and JSON with the number of seats and their model. Its answer is OFFER
    step      23 target angles per row; how many sets of gains follow, 1 or one per row; kp and kd of each motor, per
              set; and for each `Change` a line with its row, a space and its JSON
    reset     for one seat: the gains, the beam's three values, how many cycles beam, how many there are, each one's
              targets, and perhaps a `Change`. Its answer is that to its last cycle
    percepts  per row the 59 sensor values, and 9 of the ball if the model has one. NaN says that the physics diverged

If the model has several robots, a seat is a world and has a row for each. Its reset has a set of gains and a `Change`
for each, and no beam. Its percepts are the longer ones of t1.py.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ppomux.envs.robocup import scene
from ppomux.envs.robocup.draft import Draft
from ppomux.envs.robocup.t1 import JOINTS
from ppomux.net.errors import ProtocolError

OFFER = b"(ppomux (seats 1))"  # in a server's first percept, it says that the server takes these messages
GREETING, STEP, RESET, PERCEPTS = b"\0seats", b"S", b"R", b"P"
DOUBLE = np.dtype("<f8")
GAINS = 2 * JOINTS * DOUBLE.itemsize  # bytes in a set
LARGEST = 1e6  # no command needs a larger number, and MuJoCo gives up on much larger ones
MAX_RESET_CYCLES = 250  # a reset is sent in one piece, and the fast server takes only so many cycles at once
MAX_FRAME = 1 << 24
PLAIN_MODEL = "{}"


class Step(NamedTuple):
    targets: np.ndarray
    gains: bytes
    changes: dict[int, scene.Change]  # by row


class Reset(NamedTuple):
    gains: bytes
    beam: list[float]
    beam_cycles: int
    targets: np.ndarray  # [cycle, robot, joint]
    changes: list[scene.Change]  # none, or one for each robot


def model_text(draft: Draft | None, nominal_pose: np.ndarray, ball: bool, robots: int = 1) -> str:
    model: dict = ({"ball": True} if ball else {}) | ({"robots": robots} if robots > 1 else {})
    if draft:
        pose = np.broadcast_to(nominal_pose, JOINTS)[list(draft.rigid)].tolist()
        model["draft"] = dataclasses.asdict(draft) | {"rigid": list(zip(draft.rigid, pose, strict=True))}
    return json.dumps(model)


def greeting(seats: int, model: str) -> bytes:
    return GREETING + json.dumps({"seats": seats, "model": model}).encode()


def shared_gains(kp: np.ndarray, kd: np.ndarray) -> bytes:
    """With the digits that the text would have."""
    return np.array([[float(f"{p:g}"), float(f"{d:g}")] for p, d in zip(kp, kd, strict=True)], DOUBLE).tobytes()


def step(targets: np.ndarray, gains: bytes, changes: Mapping[int, bytes]) -> bytes:
    """What follows the head. The targets are in radians."""
    lines = [b"%d %s\n" % change for change in changes.items()]
    return b"".join([_degrees(targets), (len(gains) // GAINS).to_bytes(8, "little"), gains, *lines])


def reset(beam: np.ndarray, beam_cycles: int, targets: np.ndarray, gains: bytes, change: bytes) -> bytes:
    numbers = np.array([beam[0], beam[1], np.degrees(beam[2]), beam_cycles, len(targets)], DOUBLE).round(3)
    return b"".join([gains, numbers.tobytes(), _degrees(targets), change])


def _degrees(angles: np.ndarray) -> bytes:
    return (np.rint(np.degrees(angles, dtype=float) * 1000) / 1000).astype(DOUBLE, copy=False).tobytes()


def read_step(message: bytes, at: int, count: int) -> Step:
    try:
        targets = np.frombuffer(message, DOUBLE, count * JOINTS, at)
        at += targets.nbytes + 8
        end = at + GAINS * int.from_bytes(message[at - 8 : at], "little")
        if end - at in (GAINS, GAINS * count) and end <= len(message):
            lines = (line.partition(b" ") for line in message[end:].splitlines())
            changes = {range(count)[int(row)]: scene.decode(text) for row, _, text in lines}
            return Step(checked(targets).reshape(count, JOINTS), message[at:end], changes)
    except (IndexError, RecursionError, ValueError):
        pass
    raise ProtocolError("sent a malformed step")


def read_reset(message: bytes, at: int, robots: int = 1) -> Reset:
    try:
        gains, at = message[at : at + robots * GAINS], at + robots * GAINS
        *beam, beam_cycles, cycles = checked(np.frombuffer(message, DOUBLE, 5, at)).tolist()
        if 0 <= beam_cycles < cycles <= MAX_RESET_CYCLES:
            targets = checked(np.frombuffer(message, DOUBLE, int(cycles) * robots * JOINTS, at + 40))
            changes = [scene.decode(text) for text in message[at + 40 + targets.nbytes :].splitlines()]
            if len(changes) in (0, robots):
                return Reset(gains, beam, int(beam_cycles), targets.reshape(-1, robots, JOINTS), changes)
    except (RecursionError, ValueError):
        pass
    raise ProtocolError("sent a malformed reset")


def checked(numbers: np.ndarray) -> np.ndarray:
    if np.count_nonzero(np.abs(numbers) < LARGEST) < len(numbers):  # NaN fails this too
        raise ProtocolError("sent NaN, infinity or a huge number")
    return numbers
