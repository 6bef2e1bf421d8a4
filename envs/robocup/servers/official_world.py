"""Several robots on one official server, behind one seat.

Each robot is an ordinary agent of that server, with a connection of its own. This relay speaks their text on one side,
and the arrays of binary.py to the trainer on the other.
"""

import json
import re
import socket
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ppomux.envs import seats
from ppomux.envs.robocup import binary, codec, scene
from ppomux.envs.robocup.t1 import JOINTS, MARKERS
from ppomux.net.framing import frame

TEAM_NAMES = ("ours", "theirs")
_SEEN_ROBOT = re.compile(rb"\(P \(team (\w+)\)\(id (\d+)\)((?:\([\w-]+ \(pol [^()]+\)\))+)")
_SEEN_MARKER = re.compile(rb"\(([\w-]+) \(pol ([^()]+)\)")


def players(teams: Sequence[int]) -> list[tuple[str, int]]:
    """Each robot's team name and number."""
    return [(TEAM_NAMES[team], list(teams[: n + 1]).count(team)) for n, team in enumerate(teams)]


class _Line:
    """A blocking connection."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(True)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sock, self._file = sock, sock.makefile("rb")

    def send(self, message: bytes) -> None:
        self._sock.sendall(frame(message))

    def read(self) -> bytes:
        if not (head := self._file.read(4)):
            raise EOFError
        return self._file.read(int.from_bytes(head, "big"))


def relay(listener: socket.socket, server: Any, teams: Sequence[int]) -> None:
    """Serve the trainer that started this process, until it hangs up. `server` is the official one's address."""
    listener.setblocking(True)
    trainer = _Line(listener.accept()[0])
    has_ball = json.loads(json.loads(trainer.read().removeprefix(binary.GREETING))["model"]).get("ball", False)
    world = _World(server, players(teams), has_ball)
    trainer.send(binary.OFFER)
    while True:
        message = trainer.read()
        at = seats.read_head(message, 1)[2]
        if message.startswith(binary.RESET):
            reset = binary.read_reset(message, at, len(teams))
            for cycle, targets in enumerate(reset.targets):
                answers = world.cycle(targets, reset.gains, {} if cycle else dict(enumerate(reset.changes)))
        else:
            answers = world.cycle(*binary.read_step(message, at, len(teams)))
        trainer.send(binary.PERCEPTS + message[1:at] + np.array([*map(world.row, answers)], binary.DOUBLE).tobytes())


class _World:
    def __init__(self, server: Any, names: Sequence[tuple[str, int]], has_ball: bool) -> None:
        self._names, self._has_ball = list(names), has_ball
        self._agents = [_Line(socket.create_connection(server)) for _ in names]
        self._encoders = [codec.MotorEncoder(*np.ones((2, JOINTS))) for _ in names]
        for agent, (team, number) in zip(self._agents, names, strict=True):
            agent.send(f"(init T1 {team} {number})".encode())
        for agent in self._agents:
            agent.read()

    def cycle(self, targets: np.ndarray, gains: bytes, changes: Mapping[int, scene.Change]) -> list[bytes]:
        """The targets are in degrees. Return each robot's percept."""
        sets = np.broadcast_to(
            np.frombuffer(gains, binary.DOUBLE).reshape(-1, JOINTS, 2), (len(self._agents), JOINTS, 2)
        )
        for n, (agent, encoder) in enumerate(zip(self._agents, self._encoders, strict=True)):
            encoder.set_gains(*sets[n].T)
            change = codec.change(scene.encode(changes[n])) if n in changes else b""
            agent.send(change + encoder(np.radians(targets[n : n + 1]))[0])
        return [agent.read() for agent in self._agents]

    def row(self, percept: bytes) -> list[float]:
        seen = np.zeros((len(self._names), len(MARKERS), 3))
        for team, number, markers in _SEEN_ROBOT.findall(percept):
            for name, polar in _SEEN_MARKER.findall(markers):
                seen[self._names.index((team.decode(), int(number))), MARKERS.index(name.decode())] = polar.split()
        touches = percept.partition(codec.TOUCHES)[2].partition(b")")[0].split()
        ball = codec.parse_ball(percept) if self._has_ball else [0.0] * 9
        return [*codec.parse_percept(percept), *ball, *seen.ravel(), *map(float, touches)]
