"""The entry point of the servers that a vector env starts: `python -m ppomux.envs.remote ENV_ID KWARGS_AS_JSON`."""

import faulthandler
import json
import signal
import sys

from ppomux.envs.remote.server import serve, session_maker
from ppomux.net.process import inherited_listener

if __name__ == "__main__":
    faulthandler.enable()  # a crash in a simulator's native code leaves its stack in the log
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    serve(inherited_listener(), session_maker(sys.argv[1], json.loads(sys.argv[2])))
