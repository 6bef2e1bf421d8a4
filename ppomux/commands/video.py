"""Recording an env's pictures into a video file, without a display."""

import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ppomux.algos.support.failure import optional
from ppomux.algos.support.files import write_atomically
from ppomux.envs import PpomuxError, SocketVectorEnv
from ppomux.envs.registry import robot_task, source_files

MAX_FPS = {".mp4": 30, ".gif": 20}
_PROBE = "import mujoco; mujoco.Renderer(mujoco.MjModel.from_xml_string('<mujoco/>'), 8, 8).close()"


def prepare(path: Path, env_id: str) -> None:
    """Fail early if the video cannot be made, and pick the OpenGL back end for MuJoCo."""
    if path.suffix not in MAX_FPS:
        raise PpomuxError(f"--video must end in .mp4 or .gif, got {path}")
    if not path.parent.is_dir():
        raise PpomuxError(f"cannot write {path}: there is no folder {path.parent}")
    optional("imageio", "video")
    if path.suffix == ".mp4":
        optional("imageio_ffmpeg", "video")
    if sys.platform != "linux":
        return
    # MuJoCo fixes its back end when it is imported, so each is tried in a process of its own.
    for backend in [chosen] if (chosen := os.environ.get("MUJOCO_GL")) else ["egl", "osmesa"]:
        environment = os.environ | {"MUJOCO_GL": backend}
        if not subprocess.run([sys.executable, "-c", _PROBE], env=environment, capture_output=True).returncode:
            os.environ["MUJOCO_GL"] = backend
            return
    if robot_task(env_id) or any("mujoco" in file.parts for file in source_files(env_id)):
        raise PpomuxError(
            "MuJoCo cannot draw here: install OSMesa (apt install libosmesa6) or EGL, and leave MUJOCO_GL unset"
        )


def record(path: Path, envs: SocketVectorEnv, steps: Iterator[None], speed: float) -> None:
    rate = envs.metadata["render_fps"] * speed
    stride = int(-(-rate // MAX_FPS[path.suffix]))  # steps per frame
    timing = {"fps": rate / stride} if path.suffix == ".mp4" else {"duration": 1000 * stride / rate, "loop": 0}
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, path.name)
        options = timing | ({"macro_block_size": 2} if path.suffix == ".mp4" else {})
        pictures = (envs.render() for step, _ in enumerate(steps) if step % stride == 0)
        first = next(pictures)  # before the writer exists: an env that cannot draw then fails cleanly
        with optional("imageio.v2", "video").get_writer(draft, mode="I", **options) as writer:
            for batch in itertools.chain([first], pictures):
                assert batch
                writer.append_data(batch[0])
        write_atomically(path, draft.read_bytes())
