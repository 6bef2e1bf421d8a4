"""The fast server's loop."""

import logging
import socket

import mujoco

from ppomux.envs.robocup import binary
from ppomux.envs.robocup.codec import MAX_FRAME
from ppomux.envs.robocup.servers.fast.physics import physics_for
from ppomux.envs.robocup.servers.fast.robot import MAX_BURST, Robot
from ppomux.net.errors import ProtocolError
from ppomux.net.mux import Line, Mux

logger = logging.getLogger("ppomux")  # unlike print, it outlives a closed pipe and a full disk


def serve(listener: socket.socket) -> None:
    """Serve robots until the process ends. A client that misbehaves loses its own line and nothing else."""
    mujoco.set_mju_user_warning(logger.warning)  # rather than into MUJOCO_LOG.TXT in the working directory
    physics_for(binary.PLAIN_MODEL)
    mux = Mux(MAX_FRAME, listener)
    while True:
        requests = [(line, messages) for line, messages in mux.poll(None) if isinstance(messages, list)]
        # A command is answered with the percept from before it. So everyone gets an answer first, and their policies
        # think while the physics runs. The rest goes in stages too, as each runs faster when repeated in a row.
        for line, messages in requests:
            if line.owner and not messages[0].startswith(binary.RESET):
                mux.send(line, line.owner.answer(messages[0]))
        mux.flush()
        for line, messages in requests:
            try:
                _obey(mux, line, messages)
            except Exception as error:  # whatever a client has caused must not end the others' server
                _drop(mux, line, error)
        mux.flush()
        for line, _ in requests:
            try:
                if not line.closed:
                    line.owner.world.step()
            except mujoco.FatalError as error:
                _drop(mux, line, error)


def _obey(mux: Mux, line: Line, messages: list[bytes]) -> None:
    """Run a cycle per message, up to the step of the last one, and send the answers that are still due."""
    if len(messages) > MAX_BURST:
        raise ProtocolError(f"sent more than {MAX_BURST} messages at once")
    answers = []
    for number, message in enumerate(messages):
        if line.owner is None:
            line.owner = Robot(message)
            answers.append(line.owner.welcome())
            continue
        if number:
            line.owner.world.step()
        line.owner.obey(message)
        if number or message.startswith(binary.RESET):
            answers.append(line.owner.answer(message))
    if answers:
        mux.send(line, *answers)


def _drop(mux: Mux, line: Line, error: Exception) -> None:
    logger.warning("dropped a client: %s", error)
    mux.drop(line)
