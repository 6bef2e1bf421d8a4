"""One client of the fast server: its messages in, in either form, and its percepts out. No I/O."""

import numpy as np

from ppomux.envs.robocup import binary
from ppomux.envs.robocup.codec import SENSOR_TEXT
from ppomux.envs.robocup.servers.fast.commands import LARGEST, CommandParser, check_init
from ppomux.envs.robocup.servers.fast.physics import physics_for
from ppomux.envs.robocup.servers.fast.world import World
from ppomux.envs.robocup.t1 import JOINTS, SENSOR_VALUES
from ppomux.net.errors import ProtocolError

MAX_BURST = 256  # cycles that a client may ask for without waiting for answers
_PERCEPT = (
    "(time (now %.2f))(GS (t 0.0)(pm BeforeKickOff)(tl ppomux)(sl 0)(sr 0))"
    + SENSOR_TEXT.replace("#", "%.3f", 7).replace("#", "%.2f")
).encode()


class Robot:
    def __init__(self, init: bytes) -> None:
        check_init(init)
        self.world, self._parser = World(physics_for(binary.PLAIN_MODEL)), CommandParser()
        self._head = b""  # of the last binary step

    def welcome(self) -> bytes:
        return self.answer(b"") + binary.OFFER

    def answer(self, message: bytes) -> bytes:
        """The percept that answers a message, in that message's form."""
        if message[:1] == b"\0":
            return binary.PERCEPT + self.world.sensed.astype(binary.DOUBLE, copy=False).tobytes()
        return _PERCEPT % (self.world.time[0], *self.world.sensed[:SENSOR_VALUES].tolist())

    def obey(self, message: bytes) -> None:
        """Carry a message out, up to the step that follows it."""
        if message.startswith(binary.STEP) and len(message) >= binary.HEAD + binary.ROW:
            numbers = np.frombuffer(message, binary.DOUBLE, 3 * JOINTS, binary.MARK)
            _check(numbers)
            if (head := message[: binary.HEAD]) != self._head:
                self._head, self._parser = head, CommandParser()
                self.world.set_gains(head[binary.MARK :])
            self.world.aim(numbers[-JOINTS:])
            if change := message[binary.HEAD + binary.ROW :]:
                self.world.change(binary.read_change(change))
            return
        self._head = b""
        if message.startswith(binary.RESET):
            reset = binary.read_reset(message, MAX_BURST)
            _check(np.concatenate([np.frombuffer(reset.gains, binary.DOUBLE), reset.beam, reset.targets.ravel()]))
            if (physics := physics_for(reset.model)) is not self.world.physics:
                self.world = World(physics)
            self.world.reset(reset)
            self._parser = CommandParser()  # its shortcut must not count on the gains of an earlier text
            return
        if message.startswith(b"(beam "):  # read on its own, so that the motor commands can take the quick way
            beam, bracket, message = message.partition(b")")
            self.world.apply(self._parser.parse(beam + bracket))
        if angles := self._parser.angles_only(message):
            self.world.aim(angles)
        else:
            self.world.apply(self._parser.parse(message))


def _check(numbers: np.ndarray) -> None:
    if not numbers.dot(numbers) < LARGEST**2:  # NaN fails this too
        raise ProtocolError("sent NaN, infinity or a huge number")
