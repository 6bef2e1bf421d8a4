"""How MuJoCo draws without a display."""

import ctypes.util
import os
import sys


def choose_graphics() -> dict[str, str]:
    """The variable that has MuJoCo draw without a display. It reads that as it is imported."""
    usual = {"MUJOCO_GL": "osmesa" if ctypes.util.find_library("OSMesa") else "egl"} if sys.platform == "linux" else {}
    return {name: os.environ.get(name, value) for name, value in usual.items()}


def prepare_for(render_mode: str | None) -> None:
    """Call it in a server, before that imports its env."""
    if render_mode == "rgb_array":
        os.environ.update(choose_graphics())


def cannot_draw(error: object) -> str:
    cause = " ".join(str(error).split())[:120]
    return f"MuJoCo cannot draw here: install OSMesa (apt install libosmesa6), and leave MUJOCO_GL unset ({cause})"
