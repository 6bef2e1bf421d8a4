"""The agent's side of the `rcssservermj` protocol: commands out, percepts in. No I/O."""

import base64
import re

import numpy as np

from ppomux.envs.robocup.t1 import JOINT_SENSORS, MOTORS
from ppomux.net.errors import ProtocolError

MAX_FRAME = 1 << 16  # a percept is about 1 KB
INIT = b"(init T1 ppomux 1)"

# The robot's own sensors, which stand together in every percept. `#` is a number.
SENSOR_TEXT = (
    "(quat (n torso_quat) (q # # # #))(pos (n torso_pos) (p # # #))"
    "(GYR (n torso_gyro) (rt # # #))(ACC (n torso_acc) (a # # #))"
) + "".join(f"(HJ (n {name})(ax #)(vx #))" for name in JOINT_SENSORS)
_SENSORS = re.compile("([-.0-9]{1,16}+)".join(map(re.escape, SENSOR_TEXT.split("#"))).encode())

# Our launcher of the official server ends each percept with the ball's true state, and takes changes to the scene.
TRUE_BALL = b"(ppomux (ball "
TOUCHES = b"(ppomux (touches "  # before that, in a shared world: 1 or 0 for each robot, and for the ball
_SEEN_BALL = re.compile(rb"\(B \(pol ([^()]+)\)")


def parse_percept(message: bytes) -> list[float]:
    """The sensor values of a percept, in the wire's order and units. The rest, such as vision, is skipped."""
    if match := _SENSORS.search(message):
        try:
            values = list(map(float, match.groups()))
        except ValueError:
            pass
        else:
            if any(values[:4]):  # a quaternion of zeros is no orientation
                return values
    if re.search(rb" -?(nan|inf)[ )]", message):
        raise ProtocolError("sent NaN or infinity in a percept")
    raise ProtocolError(f"sent something that is not a T1 percept: {message[:120].decode(errors='replace')!r}")


def parse_ball(message: bytes) -> list[float]:
    """What vision reports of the ball, or zeros, and then its true position and velocity."""
    seen = _SEEN_BALL.search(message)
    words = [*(seen[1].split() if seen else "000"), *message.partition(TRUE_BALL)[2].rstrip(b")").split()]
    try:
        if len(words) == 9 and np.isfinite(values := list(map(float, words))).all():
            return values
    except ValueError:
        pass
    raise ProtocolError("sent a percept without a good ball")


class MotorEncoder:
    """Writes position commands for all motors, with gains that are formatted only when they change."""

    def __init__(self, kp: np.ndarray, kd: np.ndarray) -> None:
        self._gains = b""
        self.set_gains(kp, kd)

    def set_gains(self, kp: np.ndarray, kd: np.ndarray) -> None:
        if (gains := kp.tobytes() + kd.tobytes()) != self._gains:
            commands = (f"({name} %.3f 0 {p:g} {d:g} 0)" for name, p, d in zip(MOTORS, kp, kd, strict=True))
            self._gains, self._template = gains, "".join(commands).encode()

    def __call__(self, targets: np.ndarray) -> list[bytes]:
        """One message per row of target angles, which are in radians."""
        return [self._template % tuple(row) for row in np.degrees(targets).tolist()]


def change(encoded: bytes) -> bytes:
    return b"(scene %s)" % base64.b64encode(encoded) if encoded else b""


def beam(x: float, y: float, heading: float) -> bytes:
    return b"(beam %.3f %.3f %.3f)" % (x, y, np.degrees(heading))
