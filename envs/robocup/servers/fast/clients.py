"""The fast server's two kinds of client: their messages in, and their percepts out. No I/O.

A command is answered with the percept from before it. So both kinds answer first, and leave the physics of the last
cycle for `catch_up`: the policy thinks while that runs.
"""

from typing import Annotated

import msgspec
import numpy as np

from ppomux.envs import seats
from ppomux.envs.robocup import binary
from ppomux.envs.robocup.codec import SENSOR_TEXT
from ppomux.envs.robocup.servers.fast.commands import CommandParser, Commands, check_init
from ppomux.envs.robocup.servers.fast.physics import physics_for
from ppomux.envs.robocup.servers.fast.worlds import Worlds
from ppomux.envs.robocup.t1 import JOINTS
from ppomux.net.errors import ProtocolError

_PERCEPT = (
    "(time (now %.2f))(GS (t 0.0)(pm BeforeKickOff)(tl ppomux)(sl 0)(sr 0))"
    + SENSOR_TEXT.replace("#", "%.3f", 7).replace("#", "%.2f")
).encode()


class Agent:
    """One robot that speaks the league's text."""

    def __init__(self, init: bytes) -> None:
        check_init(init)
        self.worlds, self._parser = Worlds(physics_for(binary.PLAIN_MODEL), 1), CommandParser()
        self._motors = np.tile([0.0, 0.0, 1.0, 1.0, 0.0], (JOINTS, 1))  # angle°, speed°, kp, kd, torque
        self._apply(Commands(None, {}))
        self.welcome, self._behind = self._percept() + binary.OFFER, True

    def answer(self, message: bytes) -> bytes:
        self.catch_up()
        if message.startswith(b"(beam "):  # read on its own, so that the motor commands can take the quick way
            beam, bracket, message = message.partition(b")")
            self._apply(self._parser.parse(beam + bracket))
        if angles := self._parser.angles_only(message):
            self._motors[:, 0] = angles
        else:
            self._apply(self._parser.parse(message))
        self._behind = True
        return self._percept()

    def catch_up(self) -> None:
        if self._behind:
            self._behind = False
            self.worlds.control[0] = self._per_degree * self._motors[:, 0] + self._offset
            self.worlds.step(seats.ALL)
            if np.isnan(self.worlds.sensed[0, 0, 0]):
                raise ProtocolError("made the physics diverge")

    def _apply(self, commands: Commands) -> None:
        for motor, command in commands.motors.items():
            self._motors[motor] = command
        self.worlds.set_gains(seats.ALL, self._motors[:, 2:4].tobytes())
        _, speed, kp, kd, torque = self._motors.T
        self._per_degree, self._offset = np.radians(kp), kd * np.radians(speed) + torque
        if commands.beam:
            self.worlds.beam(0, commands.beam)

    def _percept(self) -> bytes:
        return _PERCEPT % (self.worlds.time[0], *self.worlds.sensed[0, 0].tolist())


class _Greeting(msgspec.Struct):
    seats: Annotated[int, msgspec.Meta(ge=1)]
    model: str


class Trainer:
    """Many robots that have seats."""

    welcome = binary.OFFER

    def __init__(self, greeting: bytes, room: int) -> None:
        try:
            asked = msgspec.json.decode(greeting.removeprefix(binary.GREETING), type=_Greeting)
        except msgspec.DecodeError as error:
            raise ProtocolError(f"sent a bad greeting: {error}") from None
        physics = physics_for(asked.model)
        if (robots := asked.seats * physics.robots) > room:
            raise ProtocolError(f"asked for {robots} seats, and there are {room} left")
        self.worlds, self._robots = Worlds(physics, asked.seats), physics.robots
        self._behind = np.zeros(asked.seats, bool)  # the worlds that have a command, and have yet to step
        self._steps: list[tuple[seats.Rows, binary.Step]] = []  # answered, but not yet carried out

    def answer(self, message: bytes) -> bytes:
        worlds = self.worlds
        where, count, at = seats.read_head(message, worlds.count)
        if np.count_nonzero(self._behind[where]):
            self.catch_up()
        if message.startswith(binary.STEP) and count:
            self._steps.append((where, binary.read_step(message, at, count * self._robots)))
        elif message.startswith(binary.RESET) and count == 1:
            worlds.reset(seats.listed(where, worlds.count)[0], binary.read_reset(message, at, self._robots))
        else:
            raise ProtocolError(f"sent an unknown request: {message[:20]!r}")
        self._behind[where] = True
        return binary.PERCEPTS + message[1:at] + worlds.sensed[where].astype(binary.DOUBLE, copy=False).tobytes()

    def catch_up(self) -> None:
        worlds = self.worlds
        for where, step in self._steps:
            worlds.set_gains(where, step.gains)
            worlds.aim(where, step.targets)
            for row, change in step.changes.items():
                worlds.change(seats.listed(where, worlds.count)[row // self._robots], row % self._robots, change)
        behind = self._behind.nonzero()[0]
        self._steps, self._behind[:] = [], False
        if len(behind):
            worlds.step(seats.ALL if len(behind) == worlds.count else behind)
