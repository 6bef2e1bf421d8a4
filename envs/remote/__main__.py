"""The entry point of the servers that a vector env starts. Its one argument is a `Recipe`'s fields, encoded."""

import faulthandler
import sys

from ppomux.envs import values
from ppomux.envs.remote.recipe import Recipe
from ppomux.envs.remote.server import Server
from ppomux.net.process import inherited_listener

if __name__ == "__main__":
    faulthandler.enable()  # a crash in a simulator's native code leaves its stack in the log
    Server(Recipe(**values.decode(sys.argv[1])), own=True).serve(inherited_listener())
