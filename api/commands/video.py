"""Recording an env's pictures into a video file, without a display."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ppomux.algos.support.folder import check_output, write_output
from ppomux.envs import PpomuxError, SocketVectorEnv
from ppomux.net.errors import optional

MAX_FPS = {".mp4": 30, ".gif": 20}


def prepare(path: Path) -> None:
    """Fail early if the video cannot be written."""
    if path.suffix not in MAX_FPS:
        raise PpomuxError(f"--video must end in .mp4 or .gif, got {path}")
    check_output(path, path.suffix)
    optional("imageio", "video")
    if path.suffix == ".mp4":
        optional("imageio_ffmpeg", "video")


def record(path: Path, envs: SocketVectorEnv, steps: Iterator[None], speed: float) -> None:
    rate = envs.metadata["render_fps"] * speed
    stride = int(-(-rate // MAX_FPS[path.suffix]))  # steps per frame
    timing = {"fps": rate / stride} if path.suffix == ".mp4" else {"duration": 1000 * stride / rate, "loop": 0}
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, path.name)
        options = timing | ({"macro_block_size": 2} if path.suffix == ".mp4" else {})
        pictures = (envs.render([0]) for step, _ in enumerate(steps) if step % stride == 0)
        first = next(pictures)  # before the writer exists: an env that cannot draw then fails cleanly
        with optional("imageio.v2", "video").get_writer(draft, mode="I", **options) as writer:
            for batch in itertools.chain([first], pictures):
                assert batch
                writer.append_data(batch[0])
        write_output(path, draft.read_bytes())
