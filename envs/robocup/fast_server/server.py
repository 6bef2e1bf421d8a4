"""The fast server's loop."""

import socket
import sys
from typing import NamedTuple

import mujoco

from envs.robocup.codec import MAX_FRAME
from envs.robocup.fast_server.commands import CommandParser, check_init
from envs.robocup.fast_server.world import Physics, World
from net.errors import ProtocolError
from net.mux import Connection, Mux

MAX_BURST = 256  # messages that a client may send without waiting for answers


class Robot(NamedTuple):
    world: World
    parser: CommandParser


def serve(listener: socket.socket) -> None:
    """Serve robots until the process ends. A client that misbehaves loses its own connection and nothing else."""
    mujoco.set_mju_user_warning(_log)  # rather than into MUJOCO_LOG.TXT in the working directory
    physics = Physics()
    mux = Mux(MAX_FRAME, listener)
    while True:
        requests = [event for event in mux.poll(None) if isinstance(event[1], list)]
        # A command is answered with the percept from before it. So everyone gets an answer first, and their policies
        # think while the physics runs.
        for connection, _ in requests:
            if connection.owner:
                mux.send(connection, connection.owner.world.percept)
        for connection, messages in requests:
            assert isinstance(messages, list)
            try:
                _run(mux, physics, connection, messages)
            except (ProtocolError, mujoco.FatalError) as error:
                _log(f"dropped a client: {error}")
                mux.drop(connection)


def _run(mux: Mux, physics: Physics, connection: Connection, messages: list[bytes]) -> None:
    """Run a cycle per message, and send the answers that are still due."""
    if len(messages) > MAX_BURST:
        raise ProtocolError(f"sent more than {MAX_BURST} messages at once")
    answers = []
    for number, message in enumerate(messages):
        if connection.owner is None:
            check_init(message)
            connection.owner = Robot(World(physics), CommandParser())
            answers.append(connection.owner.world.percept)
        else:
            world, parser = connection.owner
            if number:
                answers.append(world.percept)
            if angles := parser.angles_only(message):
                world.aim(angles)
            else:
                world.apply(parser.parse(message))
        connection.owner.world.step()
    if answers:
        mux.send(connection, *answers)


def _log(line: str) -> None:
    print(line, file=sys.stderr)
