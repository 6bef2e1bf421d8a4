"""How commands end when something is wrong: one clear message and a non-zero status, not a traceback."""

import contextlib
import importlib
import signal
import sys
from collections.abc import Iterator
from types import ModuleType

from ppomux.algos.support import console
from ppomux.net.errors import PpomuxError, install_advice


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:  # as a script leaves it for its imports
        signal.signal(signal.SIGINT, signal.default_int_handler)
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
        # On a CPU, torch has no class of its own for this.
        if not isinstance(error, MemoryError) and not any(map(str(error).__contains__, _OUT_OF_MEMORY)):
            raise
        sys.exit("error: out of memory: lower --num-envs, --num-steps or --hidden, or raise --num-minibatches")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        console.settle()


_OUT_OF_MEMORY = ("can't allocate memory", "out of memory", "not enough memory", "bad_alloc")


def optional(module: str, extra: str) -> ModuleType:
    """Import a module that one of the package's extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise PpomuxError(f"this needs {module}: run {install_advice(extra)}") from None
