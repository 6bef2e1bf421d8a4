"""Reads an agent's messages. No I/O."""

import re
from typing import NamedTuple

from ppomux.envs.robocup.binary import LARGEST
from ppomux.envs.robocup.t1 import JOINTS, MOTORS
from ppomux.net.errors import ProtocolError

_MOTOR_INDEX = {name.encode(): index for index, name in enumerate(MOTORS)}
_INIT = re.compile(rb"\(init T1 [^ ()]+ -?[0-9]+\)")
_EXPRESSIONS = re.compile(rb"(?:\s*+\([^()]*+\))*+\s*+")
_ALL_MOTORS = re.compile(b"".join(rb"\(%s(?: [^\s()]++){5}\)" % name.encode() for name in MOTORS))


class Commands(NamedTuple):
    beam: list[float] | None  # x, y, heading in degrees
    motors: dict[int, list[float]]  # by motor: angle and speed in degrees, kp, kd, torque


def check_init(message: bytes) -> None:
    if not _INIT.match(message):
        raise ProtocolError(f"expected (init T1 TEAM NUMBER), got {message[:60]!r}")


class CommandParser:
    """One connection's parser.

    An agent sends the same message again and again with only the target angles changed. `angles_only` recognises that
    with one list comparison, and leaves everything else to `parse`.
    """

    def __init__(self) -> None:
        self._rest: list[bytes] | None = None  # the words of the last message, without its angles

    def angles_only(self, message: bytes) -> list[float] | None:
        """The 23 target angles, if nothing else differs from the motor commands that `parse` saw last."""
        words = message.split(b" ")
        angles = words[1::5]
        del words[1::5]
        return _numbers(angles) if words == self._rest and len(angles) == JOINTS else None

    def parse(self, message: bytes) -> Commands:
        """Read any message. It skips commands that it does not know, where an unknown motor ends an official server."""
        if not _EXPRESSIONS.fullmatch(message):
            raise ProtocolError(f"expected S-expressions, got {message[:60]!r}")
        beam, motors = None, {}
        for expression in re.findall(rb"\(([^()]+)\)", message):
            words = expression.split()
            if len(words) == 6 and words[0] in _MOTOR_INDEX:
                motors[_MOTOR_INDEX[words[0]]] = _numbers(words[1:])
            elif len(words) == 4 and words[0] == b"beam":
                beam = _numbers(words[1:])
        if motors:
            self._rest = None
        if _ALL_MOTORS.fullmatch(message):
            self._rest = message.split(b" ")
            del self._rest[1::5]
        return Commands(beam, motors)


def _numbers(words: list[bytes]) -> list[float]:
    try:
        numbers = list(map(float, words))
    except ValueError:
        raise ProtocolError(f"expected numbers, got {b' '.join(words)[:60]!r}") from None
    if not sum(map(abs, numbers)) < LARGEST:  # NaN fails this too
        raise ProtocolError("sent NaN, infinity or a huge number")
    return numbers
