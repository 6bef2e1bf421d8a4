"""The fast server's loop."""

import logging
import socket
import time

import mujoco

from ppomux.envs.robocup import binary, codec
from ppomux.envs.robocup.servers.fast.clients import Agent, Trainer
from ppomux.envs.robocup.servers.fast.physics import physics_for
from ppomux.envs.seats import HOLD, MAX_SEATS
from ppomux.net.errors import ProtocolError
from ppomux.net.mux import Connection, Mux

MAX_BURST = 256  # messages that a robot may send without waiting for answers
logger = logging.getLogger("ppomux")  # unlike print, it outlives a closed pipe and a full disk


def serve(listener: socket.socket) -> None:
    """Serve robots until the process ends. A client that misbehaves loses its own connection and nothing else."""
    mujoco.set_mju_user_warning(logger.warning)  # rather than into MUJOCO_LOG.TXT in the working directory
    physics_for(binary.PLAIN_MODEL)
    mux = Mux(codec.MAX_FRAME, listener)
    while True:
        requests = [(connection, messages) for connection, messages in mux.poll(1.0) if isinstance(messages, list)]
        for stage in (_answer, _catch_up):  # everyone is answered before anyone's physics runs
            for connection, messages in requests:
                try:
                    if not connection.closed:
                        stage(mux, connection, messages)
                except Exception as error:  # whatever a client has caused must not end the others' server
                    logger.warning("dropped a client that %s", error)
                    if messages[0].startswith(binary.GREETING):
                        mux.send(connection, f"the client {error}".encode())
                    mux.drop(connection)


def _answer(mux: Mux, connection: Connection, messages: list[bytes]) -> None:
    if len(messages) > MAX_BURST + (connection.owner.worlds.count - 1 if connection.owner else 0):
        raise ProtocolError(f"sent more than {MAX_BURST} messages at once")
    answers, due = [], time.monotonic() + HOLD
    for message in messages:
        if message.startswith(binary.GREETING):
            _seat(mux, connection, message)
            answers.append(connection.owner.welcome)
        elif connection.owner is None:
            connection.owner = Agent(message)
            answers.append(connection.owner.welcome)
        else:
            answers.append(connection.owner.answer(message))
        if time.monotonic() > due:  # many resets take long, and the client must not think us frozen
            mux.send(connection, *answers)
            answers, due = [], time.monotonic() + HOLD
    if answers:
        mux.send(connection, *answers)


def _catch_up(mux: Mux, connection: Connection, messages: list[bytes]) -> None:
    connection.owner.catch_up()


def _seat(mux: Mux, connection: Connection, greeting: bytes) -> None:
    others = [other.owner.worlds for other in mux.connections() if other.owner and other is not connection]
    taken = sum(worlds.count * worlds.physics.robots for worlds in others)
    connection.owner = Trainer(greeting, MAX_SEATS - taken)
    connection.deframer.max_frame = connection.backlog = binary.MAX_FRAME
