"""Keeps the top-level names of release 0.1, `algos`, `envs` and `net`, as second names of the modules under `ppomux`.

They give way to any other package of the same name, and no module is ever loaded twice.
"""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any


def hand_over(name: str) -> None:
    """Called while the top-level module `name` is being imported: make that import give the right package."""
    stand_in = not hasattr(sys.modules[name], "__path__")
    # Python ranks our stand-in file above a project's own folder that has no __init__.py, wherever that lies.
    other = PathFinder.find_spec(name, [entry for entry in sys.path if not Path(entry, "ppomux/released.py").exists()])
    if stand_in and other and _holds_code(other):
        module = sys.modules[name] = importlib.util.module_from_spec(other)
        if other.loader:
            other.loader.exec_module(module)
        return
    if _SECOND_NAMES not in sys.meta_path:
        sys.meta_path.insert(0, _SECOND_NAMES)
    sys.modules[name] = importlib.import_module(f"ppomux.{name}")


def _holds_code(spec: ModuleSpec) -> bool:
    folders = list(map(Path, spec.submodule_search_locations or ()))
    return spec.has_location or any(any(folder.glob(glob)) for folder in folders for glob in ("*.py", "*/*.py"))


class _SecondNames(MetaPathFinder, Loader):
    """Answers `import algos.x` with `ppomux.algos.x`, once `algos` has been handed over."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if top == name or getattr(sys.modules.get(top), "__name__", "") != f"ppomux.{top}":
            return None
        real = importlib.util.find_spec(f"ppomux.{name}")
        return real and ModuleSpec(name, self, origin=real.origin, is_package=bool(real.submodule_search_locations))

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"ppomux.{module.__name__}")

    def get_code(self, name: str) -> CodeType:
        """For `python -m algos.ppo_continuous`."""
        real: Any = importlib.util.find_spec(f"ppomux.{name}")
        return real.loader.get_code(real.name)


_SECOND_NAMES = _SecondNames()
