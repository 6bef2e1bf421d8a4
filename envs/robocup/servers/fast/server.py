"""The fast server's loop."""

import logging
import socket
from typing import NamedTuple

import mujoco

from ppomux.envs.robocup.codec import MAX_FRAME
from ppomux.envs.robocup.servers.fast.commands import CommandParser, check_init
from ppomux.envs.robocup.servers.fast.world import Physics, World
from ppomux.net.errors import ProtocolError
from ppomux.net.mux import Line, Mux

MAX_BURST = 256  # messages that a client may send without waiting for answers

logger = logging.getLogger("ppomux")  # unlike print, it outlives a closed pipe and a full disk


class Robot(NamedTuple):
    world: World
    parser: CommandParser


def serve(listener: socket.socket) -> None:
    """Serve robots until the process ends. A client that misbehaves loses its own connection and nothing else."""
    mujoco.set_mju_user_warning(logger.warning)  # rather than into MUJOCO_LOG.TXT in the working directory
    physics = Physics()
    mux = Mux(MAX_FRAME, listener)
    while True:
        requests = [(connection, messages) for connection, messages in mux.poll(None) if isinstance(messages, list)]
        # A command is answered with the percept from before it. So everyone gets an answer first, and their policies
        # think while the physics runs. The rest goes in stages too, as each runs faster when repeated in a row.
        for connection, _ in requests:
            if connection.owner:
                mux.send(connection, connection.owner.world.percept)
        mux.flush()
        for connection, messages in requests:
            try:
                _obey(mux, physics, connection, messages)
            except (ProtocolError, mujoco.FatalError) as error:
                _drop(mux, connection, error)
        due = [connection for connection, _ in requests if not connection.closed]
        for connection in due:
            try:
                connection.owner.world.step()
            except mujoco.FatalError as error:
                _drop(mux, connection, error)
        for connection in due:
            connection.owner.world.sense()


def _obey(mux: Mux, physics: Physics, connection: Line, messages: list[bytes]) -> None:
    """Run a cycle per message, up to the step of the last one, and send the answers that are still due."""
    if len(messages) > MAX_BURST:
        raise ProtocolError(f"sent more than {MAX_BURST} messages at once")
    answers = []
    for number, message in enumerate(messages):
        if connection.owner is None:
            check_init(message)
            connection.owner = Robot(World(physics), CommandParser())
            answers.append(connection.owner.world.percept)
            continue
        world, parser = connection.owner
        if number:
            world.step()
            world.sense()
            answers.append(world.percept)
        if message.startswith(b"(beam "):  # read on its own, so that the motor commands can take the quick way
            beam, bracket, message = message.partition(b")")
            world.apply(parser.parse(beam + bracket))
        if angles := parser.angles_only(message):
            world.aim(angles)
        else:
            world.apply(parser.parse(message))
    if answers:
        mux.send(connection, *answers)


def _drop(mux: Mux, connection: Line, error: Exception) -> None:
    logger.warning("dropped a client: %s", error)
    mux.drop(connection)
