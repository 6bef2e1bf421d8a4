"""The entry point of the servers that a vector env starts. Their standard input holds a packed `EnvMaker`."""

import faulthandler
import sys

from ppomux.envs.remote.maker import EnvMaker
from ppomux.envs.remote.server import Server
from ppomux.net.process import inherited_listener

if __name__ == "__main__":
    faulthandler.enable()  # a crash in a simulator's native code leaves its stack in the log
    Server.of(EnvMaker.unpacked(sys.stdin.buffer.read()), own=True).serve(inherited_listener())
