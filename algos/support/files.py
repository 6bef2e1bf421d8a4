"""Writing a file so that it is either whole or as it was before."""

import os
from pathlib import Path

from ppomux.net.errors import PpomuxError


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        kept = "; the previous one is intact" if path.is_file() else ""
        raise PpomuxError(f"cannot write {path}: {error.strerror}{kept}") from None
    finally:
        if partial.exists():
            partial.unlink()
