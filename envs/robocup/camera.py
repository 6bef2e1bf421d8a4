"""Pictures of a robot from its percept, so they work with every server and without a display."""

import contextlib
import os
import subprocess
import sys
import tempfile

import numpy as np

from ppomux.envs.graphics import cannot_draw, choose_graphics
from ppomux.envs.robocup.t1 import Percept
from ppomux.net.errors import PpomuxError
from ppomux.net.process import environment

WIDTH, HEIGHT = 480, 368


class Camera:
    """It draws in another process, as a graphics driver that fails may take its process along."""

    def __init__(self, ball: bool, robots: int, pitch: bool = False) -> None:
        command = [sys.executable, "-P", "-m", "ppomux.envs.robocup.painter", str(robots), *["ball"] * ball]
        command += ["pitch"] * pitch
        variables = environment() | choose_graphics()
        self._exits = contextlib.ExitStack()
        self._log = self._exits.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (`close` does that)
        pipes: dict = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process = self._exits.enter_context(subprocess.Popen(command, env=variables, process_group=0, **pipes))
        self._exits.callback(self._process.kill)

    def picture(self, percept: Percept) -> np.ndarray:
        """It has a row for each robot of a world, and the picture is centred on the first, or on a pitch the ball."""
        assert self._process.stdin
        assert self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), percept.values.tobytes())
        if len(data := self._process.stdout.read(3 * WIDTH * HEIGHT)) < 3 * WIDTH * HEIGHT:
            status = self._process.wait()
            self._log.seek(0)
            lines = [line for line in self._log.read().decode(errors="replace").splitlines() if "Error" in line]
            raise PpomuxError(cannot_draw(lines[0] if lines else f"status {status}"))
        return np.frombuffer(bytearray(data), np.uint8).reshape(HEIGHT, WIDTH, 3)

    def close(self) -> None:
        self._exits.close()
