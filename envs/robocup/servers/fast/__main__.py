"""The entry point of the fast servers that a vector env starts."""

import os

from ppomux.net.process import inherited_listener

if __name__ == "__main__":
    os.environ["MUJOCO_GL"] = "disable"  # set before the import, this keeps the renderer out of the process
    from ppomux.envs.robocup.servers.fast.server import serve

    serve(inherited_listener())
