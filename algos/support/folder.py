"""A run's folder. docs/runs.md lists what it holds."""

import csv
import fcntl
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

from ppomux.algos.support import checkpoint, ranks
from ppomux.algos.support.files import write_atomically
from ppomux.algos.support.options import RunArgs
from ppomux.envs.registry import env_name, source_files
from ppomux.envs.values import plain
from ppomux.net.errors import PpomuxError

RUNS = Path("runs")
_JOB_FILE = "torchrun-job"


class RunFolder:
    """Creates a folder, or reopens the one to resume, and holds a lock on it until `close`."""

    def __init__(self, args: RunArgs) -> None:
        self._args = args
        self._made_it = False
        self.path = _folder_of(checkpoint.latest(args.resume)) if args.resume else self._create()
        self._lock = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise PpomuxError(f"{self.path} is in use by a run that is still going") from None
        try:  # before the servers start, whose own trouble with a full disk would hide the cause
            write_atomically(self.path / ".probe", bytes(1 << 16))
            (self.path / ".probe").unlink()
        except PpomuxError as error:
            self.close()
            raise PpomuxError(str(error).replace(str(self.path / ".probe"), f"into {self.path}")) from None

    def record_setup(self, step: int, algorithm_file: str) -> None:
        """Write the flags, versions and source in force. A resumed run adds its own beside the first."""
        suffix = f"-from-{step}" if self._args.resume else ""
        versions = {package.name: package.version for package in importlib.metadata.distributions()}
        versions = {"python": platform.python_version(), **dict(sorted(versions.items()))}
        flags = plain(self._args, "args")
        for name, values in (("args", flags), (f"args-from-{step}", flags), (f"versions{suffix}", versions)):
            write_atomically(self.path / f"{name}.json", json.dumps(values, indent=2).encode() + b"\n")
        source = self.path / f"source{suffix}"
        source.mkdir(exist_ok=True)
        files = [Path(algorithm_file).resolve(), *source_files(self._args.env_id)]
        for name, file in _distinct_names([file for file in dict.fromkeys(files) if file.is_file()]).items():
            write_atomically(source / name, file.read_bytes())
        if job := ranks.job_id():
            write_atomically(self.path / _JOB_FILE, job.encode())

    def save(self, data: bytes, *, best: bool = False, numbered: int | None = None) -> None:
        """Write `last.pt`, and the other copies that are asked for."""
        if best:
            write_atomically(self.path / "best.pt", data)
        write_atomically(self.path / "last.pt", data)
        if numbered is not None:
            folder = self.path / "checkpoints"
            folder.mkdir(exist_ok=True)
            write_atomically(folder / f"step-{numbered:012d}.pt", data)
            for old in sorted(folder.glob("step-*.pt"), key=lambda file: (file.stat().st_mtime_ns, file))[
                : -self._args.keep_checkpoints
            ]:
                old.unlink()

    def best_return(self) -> float | None:
        """The evaluation that `best.pt` holds. It can be newer than `last.pt`, in a run that was rolled back."""
        try:
            return checkpoint.load(self.path / "best.pt")["best_return"]
        except PpomuxError:  # none yet, or a damaged one that the next evaluation may replace
            return None

    def last_evaluation(self, up_to: int) -> int:
        """The step of the latest evaluation that is not past `up_to`, or 0."""
        path = self.path / "evaluations.csv"
        rows = csv.reader(path.read_text(errors="replace").splitlines() if path.exists() else [])
        return max((int(row[0]) for row in rows if row and row[0].isdecimal() and int(row[0]) <= up_to), default=0)

    def add_evaluation(self, row: dict[str, float]) -> None:
        path = self.path / "evaluations.csv"
        lines = path.read_text().splitlines() if path.exists() else [",".join(row)]
        lines.append(",".join(f"{value:.6g}" if isinstance(value, float) else str(value) for value in row.values()))
        write_atomically(path, "\n".join([*lines, ""]).encode())

    def close(self) -> None:
        """A new run that never got as far as a checkpoint leaves nothing behind."""
        if not self._args.resume and not (self.path / "last.pt").exists():
            for entry in self.path.iterdir():
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
            if self._made_it:
                self.path.rmdir()
        os.close(self._lock)

    def _create(self) -> Path:
        args = self._args
        if args.run_dir:
            path = Path(args.run_dir)
            if path.exists() and (not path.is_dir() or any(path.iterdir())):
                raise PpomuxError(f"{path} is not an empty folder: choose another --run-dir, or --resume it")
            self._made_it = not path.exists()
            path.mkdir(parents=True, exist_ok=True)
            return path
        parts = (env_name(args.env_id), args.exp_name or args.algorithm, args.seed, time.strftime("%Y%m%d-%H%M%S"))
        name = re.sub(r"[^\w.-]", "-", "__".join(map(str, parts)))
        RUNS.mkdir(exist_ok=True)
        for attempt in itertools.count(1):
            path = RUNS / (name if attempt == 1 else f"{name}-{attempt}")
            try:
                path.mkdir()
            except FileExistsError:
                continue
            break
        self._made_it = True
        return path


def _distinct_names(files: list[Path]) -> dict[str, Path]:
    """The first file of a name keeps it. A later one gets as many of its folders before it as it takes."""
    names: dict[str, Path] = {}
    for file in files:
        longer = (".".join(file.parts[-depth:]) for depth in range(1, len(file.parts)))
        names[next((name for name in longer if name not in names), f"{len(names)}.{file.name}")] = file
    return names


def _folder_of(file: Path) -> Path:
    if file.name != "last.pt" or not (file.parent / "args.json").exists():
        raise PpomuxError(f"--resume takes a run folder: to start a new run from {file}, use --init-from")
    return file.parent


def folder_of_job(given: str | None) -> str | None:
    """The folder that this torchrun job wrote to before it was restarted, if it was."""
    if job := ranks.job_id():
        for folder in [Path(given)] if given else RUNS.glob("*"):
            marker = folder / _JOB_FILE
            if marker.is_file() and marker.read_text() == job and (folder / "last.pt").exists():
                print(f"torchrun restarted this job: resuming {folder}", file=sys.stderr)
                return str(folder)
    return None
