"""How commands end when something is wrong: one clear message and a non-zero status, not a traceback."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType

from ppomux.net.errors import PpomuxError


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except PpomuxError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        if not error.strerror:
            raise
        sys.exit(f"error: {error.strerror}" + (f": {error.filename}" if error.filename else ""))
    except MemoryError as error:
        sys.exit(f"error: out of memory: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def optional(module: str, extra: str) -> ModuleType:
    """Import a module that one of the package's extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise PpomuxError(f'this needs {module}: run pip install ".[{extra}]" in the ppomux checkout') from None
