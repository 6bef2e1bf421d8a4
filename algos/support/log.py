"""What a command tells its user: lines, progress, and an error in place of a traceback.

A console that has gone away is no reason to end a run.
"""

import contextlib
import functools
import io
import logging
import os
import sys
import time
from collections.abc import Iterator

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from ppomux.net.errors import PpomuxError

LINE_SECONDS = 10.0  # between lines of progress, where there is no terminal for a bar


def say(text: str) -> None:
    """Print a line above the progress bar, if there is one."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    with contextlib.suppress(OSError):
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()


def warn(text: str) -> None:
    logging.getLogger("ppomux").warning("warning: %s", text)


warn_once = functools.cache(warn)


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """End a command with one clear message and a non-zero status if its input or its surroundings are wrong."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except PpomuxError as error:
        sys.exit(f"error: {error}")
    except BrokenPipeError:
        pass  # the reader has seen enough, as `head` does
    except OSError as error:
        if not error.strerror:
            raise
        sys.exit(f"error: {error.strerror}" + (f": {error.filename}" if error.filename else ""))
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "to allocate" not in str(error):  # on a CPU, torch has no class for it
            raise
        sys.exit("error: out of memory: lower --num-envs, --num-steps or --hidden, or raise --num-minibatches")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:  # Python would try again as it exits, and then exit with status 120
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class Progress(contextlib.ExitStack):
    """A bar on a terminal, and plain lines anywhere else."""

    def __init__(self, done: int, total: int) -> None:
        super().__init__()
        self._total, self._next_line, self._bar = total, 0.0, None
        if sys.stdout.isatty():
            tqdm.monitor_interval = 0  # no helper thread
            layout = "{percentage:3.0f}%|{bar}| {desc}"
            bar = tqdm(total=total, initial=done, file=sys.stdout, bar_format=layout, dynamic_ncols=True)
            self._bar = self.enter_context(bar)
            self.enter_context(logging_redirect_tqdm())

    def show(self, done: int, text: str, rate: float) -> None:
        text += f"  {tqdm.format_interval(max(0, self._total - done) / rate)} left" if rate else ""
        if self._bar is not None:
            self._bar.n = min(done, self._total)
            self._bar.set_description_str(text)
        elif time.monotonic() >= self._next_line or done >= self._total:
            self._next_line = time.monotonic() + LINE_SECONDS
            say(text)


def number(value: float) -> str:
    """A return, with enough digits whatever its units."""
    return f"{value:.1f}" if 10 <= abs(value) < 1e7 else f"{value:.3g}"
