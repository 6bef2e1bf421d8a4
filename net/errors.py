"""The errors that ppomux raises on purpose. Its commands print them without a traceback."""

import importlib
from types import ModuleType


class PpomuxError(Exception):
    """Bad input or a failure outside ppomux. The message names the cause."""


class ProtocolError(PpomuxError):
    """The peer sent bytes that the protocol does not allow."""


class ServerError(PpomuxError):
    """A server cannot be reached, cannot start, or keeps failing."""


def install_advice(extra: str) -> str:
    """Without -e, pip would replace an editable install with a copy, and edits to the checkout would do nothing."""
    return f'pip install -e ".[{extra}]" in the ppomux checkout'


def optional(module: str, extra: str) -> ModuleType:
    """Import a module that one of the package's extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise PpomuxError(f"this needs {module}: run {install_advice(extra)}") from None
