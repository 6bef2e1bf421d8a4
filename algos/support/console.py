"""Lines for the user. A console that has gone away is no reason to end a run."""

import contextlib
import functools
import logging
import os
import sys

from tqdm import tqdm


def say(text: str) -> None:
    """Print a line above the progress bar, if there is one."""
    with contextlib.suppress(OSError):
        tqdm.write(text)
        sys.stdout.flush()


def warn(text: str) -> None:
    logging.getLogger("ppomux").warning("warning: %s", text)


warn_once = functools.cache(warn)


def settle() -> None:
    """Throw away what can no longer be written. Python would try again as it exits, and then exit with status 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
