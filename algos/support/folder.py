"""A run's folder, and how files are written so that nothing is lost. docs/runs.md lists what the folder holds."""

import contextlib
import fcntl
import functools
import importlib.metadata
import itertools
import json
import os
import platform
import re
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from ppomux.algos.support import ranks
from ppomux.algos.support.options import RunArgs
from ppomux.envs.registry import env_name, source_files
from ppomux.net.errors import PpomuxError

RUNS = Path("runs")
SETUP_EVENTS = "events.out.tfevents.0.setup"
_LOCK, _JOB = ".lock", "torchrun-job"
# All that a run writes before its first checkpoint.
_FIRST_ENTRIES = re.compile(
    r"\.lock|args(-from-0)?\.json|versions\.json|source|servers|events\.out\..+|wandb(-id)?|torchrun-job|\..+\.partial"
)


def write_atomically(path: Path, data: bytes) -> None:
    """Afterwards the file is either whole, with the mode that it had, or as it was before."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        kept = "; the previous one is intact" if path.is_file() else ""
        raise PpomuxError(f"cannot write {path}: {error.strerror}{kept}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def check_output(path: Path, *suffixes: str) -> None:
    """Refuse an output file that cannot be written, or that would replace a file of another kind."""
    real = path.resolve()
    if path.is_dir() or not (path.exists() or real.parent.is_dir()):
        raise PpomuxError(f"cannot write {path}: it must name a file in a folder that exists")
    of_a_run = real.name == "evaluations.csv" and real.with_name("args.json").exists()
    if path.is_file() and real.stat().st_size and (of_a_run or real.suffix.lower() not in suffixes):
        raise PpomuxError(f"{path} is {'a part of a run' if of_a_run else f'no {suffixes[0]} file'}, and would be lost")


def write_output(path: Path, data: bytes) -> None:
    """Write a file that the user has named. A link or a pipe is written through."""
    if path.exists() and not path.is_file():
        path.write_bytes(data)
    else:
        write_atomically(path.resolve() if path.is_symlink() else path, data)


class RunFolder:
    """Creates a folder, or reopens the one to resume, and holds a lock on it until `close`."""

    def __init__(self, args: RunArgs) -> None:
        self._args, self._made_it = args, False
        self.worth_keeping = bool(args.resume)  # even without a checkpoint
        self._path = _to_resume(Path(args.resume)) if args.resume else self._create()
        self._lock = (self._path / _LOCK).open("ab")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise PpomuxError(f"{self._path} is in use by a run that is still going") from None

    @property
    def path(self) -> Path:
        """Where the folder is now. If it has been moved, its old name may belong to another run."""
        with contextlib.suppress(OSError):
            if self._lock.closed or os.path.samestat(os.fstat(self._lock.fileno()), (self._path / _LOCK).stat()):
                return self._path
        for file in psutil.Process().open_files():
            if file.fd == self._lock.fileno() and os.fstat(file.fd).st_nlink:
                self._path = Path(file.path).parent
                return self._path
        raise PpomuxError(f"the run folder {self._path} has been deleted")

    def write_json(self, name: str, values: dict[str, Any]) -> None:
        write_atomically(self.path / f"{name}.json", json.dumps(values, indent=2).encode() + b"\n")

    def record_setup(self, step: int, flags: dict[str, Any], algorithm_file: str) -> None:
        """Write the flags, versions and source in force. A resumed run adds its own beside the first."""
        suffix = f"-from-{step}" if self._args.resume else ""
        self.write_json(f"versions{suffix}", _versions())
        for name in ("args", f"args-from-{step}"):
            self.write_json(name, flags)
        (source := self.path / f"source{suffix}").mkdir(exist_ok=True)
        files = [Path(algorithm_file).resolve(), *source_files(self._args.env_id)]
        for name, file in _distinct_names([file for file in dict.fromkeys(files) if file.is_file()]).items():
            write_atomically(source / name, file.read_bytes())
        if job := ranks.job_id():
            write_atomically(self.path / _JOB, job.encode())

    def save(self, data: bytes, *, best: bool = False, numbered: int | None = None) -> None:
        """Write `last.pt`, and the other copies that are asked for."""
        if best:
            write_atomically(self.path / "best.pt", data)
        write_atomically(self.path / "last.pt", data)
        if numbered is not None:
            (folder := self.path / "checkpoints").mkdir(exist_ok=True)
            write_atomically(newest := folder / f"step-{numbered:012d}.pt", data)
            # Any with a later step is from before a rollback, and stays until the run gets there again.
            earlier = sorted(file for file in folder.glob(f"step-{'[0-9]' * 12}.pt") if file <= newest)
            for old in earlier[: -self._args.keep_checkpoints]:
                old.unlink()

    def set_aside(self, name: str) -> None:
        """Keep a file that the run can no longer go on with, as NAME-1.SUFFIX or the next number that is free."""
        path = self.path / name
        path.rename(next(new for n in itertools.count(1) if not (new := path.with_stem(f"{path.stem}-{n}")).exists()))

    def add_evaluation(self, row: dict[str, float]) -> None:
        path, header = self.path / "evaluations.csv", ",".join(row).encode()
        lines = path.read_bytes().splitlines() if path.exists() else [header]
        if lines[:1] != [header]:  # as after a spreadsheet has saved it in its own way
            self.set_aside(path.name)
            lines = [header]
        write_atomically(path, b"\n".join([*lines, ",".join(f"{value:.10g}" for value in row.values()).encode(), b""]))

    def close(self) -> None:
        """A new run that never got as far as a checkpoint removes what it wrote, and nothing else."""
        with self._lock, contextlib.suppress(OSError, PpomuxError):
            if not self.worth_keeping and not ((path := self.path) / "last.pt").exists():
                for entry in [entry for entry in path.iterdir() if _FIRST_ENTRIES.fullmatch(entry.name)]:
                    shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
                if self._made_it:
                    path.rmdir()

    def _create(self) -> Path:
        args = self._args
        if args.run_dir:
            path = Path(args.run_dir)
            if path.exists() and (not path.is_dir() or any(path.iterdir())) and not never_started(path):
                raise PpomuxError(f"{path} is not an empty folder: choose another --run-dir, or --resume it")
            self._made_it = not path.exists()
            path.mkdir(parents=True, exist_ok=True)
            return path
        parts = (env_name(args.env_id), args.exp_name or args.algorithm, args.seed, time.strftime("%Y%m%d-%H%M%S"))
        name = re.sub(r"[^\w.-]", "-", "__".join(map(str, parts)))
        RUNS.mkdir(exist_ok=True)
        for attempt in itertools.count(1):
            with contextlib.suppress(FileExistsError):
                (path := RUNS / (name if attempt == 1 else f"{name}-{attempt}")).mkdir()
                break
        self._made_it = True
        return path


def never_started(path: Path) -> bool:
    """Whether this is the folder of a run that was killed before its first checkpoint, and so can start again."""
    return (path / _LOCK).exists() and not any(path.glob("*.pt")) and not (path / "evaluations.csv").exists()


def of_this_job(given: str | None) -> str | None:
    """The folder that this torchrun job wrote to before it was restarted, if it was."""
    if job := ranks.job_id():
        for folder in [Path(given)] if given else RUNS.glob("*"):
            marker = folder / _JOB
            if marker.is_file() and marker.read_text() == job and (folder / "last.pt").exists():
                print(f"torchrun restarted this job: resuming {folder}", file=sys.stderr)
                return str(folder)
    return None


@functools.cache  # it reads a file of every package
def _versions() -> dict[str, str]:
    packages = (package.metadata for package in importlib.metadata.distributions())
    return {"python": platform.python_version(), **dict(sorted((p["Name"] or "", p["Version"]) for p in packages))}


def _to_resume(given: Path) -> Path:
    folder = given.parent if given.name == "last.pt" else given
    if not (folder / "args.json").exists():
        raise PpomuxError(f"--resume takes a run folder: to start a new run from {given}, use --init-from")
    return folder


def _distinct_names(files: list[Path]) -> dict[str, Path]:
    """The first file of a name keeps it. A later one gets as many of its folders before it as it takes."""
    names: dict[str, Path] = {}
    for file in files:
        longer = (".".join(file.parts[-depth:]) for depth in range(1, len(file.parts)))
        names[next((name for name in longer if name not in names), f"{len(names)}.{file.name}")] = file
    return names
