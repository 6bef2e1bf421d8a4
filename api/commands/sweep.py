"""`ppomux sweep`"""

import contextlib
import hashlib
import itertools
import math
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated

import tyro

from ppomux.algos.support import agent, flags, launch, settings
from ppomux.algos.support.flags import Count, FilePath, Natural
from ppomux.algos.support.log import Progress, say
from ppomux.commands import compare
from ppomux.net.errors import PpomuxError
from ppomux.net.process import environment, usable_cores

MAX_RUNS = 10_000
_SPACES = re.compile(r"\s+(?![^(\[]*[)\]])")  # those outside brackets
_STEP = re.compile(rb"^step ([0-9,]+) ", re.MULTILINE)


@dataclass
class Options:
    """Train every combination of some flags' values with each seed, and compare them. Other flags go to every run.

    Started again, it skips the runs that are done, and resumes those that were cut off.
    """

    vary: Annotated[tuple[str, ...], tyro.conf.arg(metavar="FLAG VALUE ...")] = ()
    """repeat it for each flag, as in: --vary learning-rate 3e-4 1e-3 --vary hidden '64 64' '256 256'"""
    seeds: tuple[Natural, ...] = (1, 2, 3, 4)
    """each combination is trained with each of these"""
    run_dir: FilePath = Path("runs/sweep")
    """the folder for the runs and their logs"""
    algorithm: str = "ppo_continuous"
    """ppo_hybrid, ppo_recurrent or a file. It can be varied too"""
    jobs: Count | None = None
    """runs at a time (if None: one per core, or per --cpus)"""


@dataclass
class Job:
    algorithm: str
    words: list[str]
    folder: Path
    steps: int
    cpus: int | None

    @property
    def log(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.log")

    def start(self, cores: int) -> subprocess.Popen:
        resumes = (self.folder / "last.pt").exists()
        words = [*self.words, "--init-from=None"] if resumes else self.words
        words = [*words, "--resume" if resumes else "--run-dir", str(self.folder)]
        words += [f"--cpus={cores}"] * (self.cpus is None and sys.platform == "linux")
        with self.log.open("ab") as log:
            command = [sys.executable, "-P", "-m", "ppomux", "train", "--algorithm", self.algorithm, *words]
            return subprocess.Popen(
                command, env=environment(), stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )

    def reached(self) -> int:
        steps = _STEP.findall(self.log.read_bytes()[-4096:]) if self.log.exists() else []
        return min(self.steps, int(steps[-1].replace(b",", b""))) if steps else 0


def run(argv: Sequence[str]) -> None:
    own, varied, common = _sort_flags(argv)
    options = flags.read(Options, own, "ppomux sweep", lambda typed: Options(**typed))
    jobs = plan(options, varied, common)
    failed = train(jobs, options.jobs)
    if done := [job.folder for job in jobs if job not in failed]:
        compare.main(compare.Options(tuple(done)))
    if failed:
        raise PpomuxError(f"{len(failed)} of {len(jobs)} runs failed. The same command tries those again")


def _sort_flags(argv: Sequence[str]) -> tuple[list[str], dict[str, list[str]], list[str]]:
    """Our own words, the values of each varied flag, and the words for every run."""
    groups: list[list[str]] = []
    for word in argv:
        if word.startswith("--") or word == "-h":
            groups.append(word.split("=", 1))
        elif groups:
            groups[-1].append(word)
        else:
            raise PpomuxError(f"{word!r} follows no flag: see ppomux sweep --help")
    own, varied, common = [], dict[str, list[str]](), []
    for flag, *values in groups:
        name = flag.lstrip("-").replace("-", "_")
        if name == "vary":
            if len(values) < 2 or (name := values[0].replace("-", "_")) in varied:
                raise PpomuxError("each --vary takes another flag without its dashes, and then its values")
            varied[name] = values[1:]
        elif name in ("h", "help", *(field.name for field in fields(Options))):
            own += [flag, *values]
        else:
            common += [f"{flag}={values[0]}"] if len(values) == 1 and values[0].startswith("-") else [flag, *values]
    given = {flag.lstrip("-").replace("-", "_") for flag, *_ in groups}
    if wrong := ({"seed", "resume"} & (given | varied.keys())) or ({"run_dir"} & varied.keys()):
        raise PpomuxError(f"a sweep sets {flags.flag(min(wrong))} itself: it takes --seeds, and resumes by itself")
    if twice := (given & varied.keys()) - {"env_kwargs", "reward_weights", "wrappers"}:
        raise PpomuxError(f"{flags.flag(min(twice))} is both given and varied")
    return own, varied, common


def plan(options: Options, varied: dict[str, list[str]], common: Sequence[str]) -> list[Job]:
    """Every run's flags are checked now. Its folder's name has a hash of those and of the algorithm's file."""
    count = math.prod(map(len, [options.seeds, *varied.values()]))
    if not 0 < count <= MAX_RUNS:
        raise PpomuxError(f"a sweep takes from 1 to {MAX_RUNS:,} runs, and this one has {count:,}")
    jobs: dict[tuple[int, str], Job] = {}
    for combination in itertools.product(*varied.values()):
        chosen = dict(zip(varied, combination, strict=True))
        label = re.sub(r"[^\w.=,-]+", "-", ",".join(f"{name}={value}" for name, value in chosen.items()))[:120]
        module = agent.load_algorithm(algorithm := chosen.pop("algorithm", options.algorithm))
        words = [*common, *(word for name, value in chosen.items() for word in _words(module.Args, name, value))]
        args = launch.parse(module.Args, words, "ppomux sweep")
        kept = {name: value for name, value in settings.to_store(args).items() if name not in settings.HOUSEKEEPING}
        source = Path(str(module.__file__)).read_bytes()
        key = hashlib.sha256(repr((kept, args.eval_interval > 0)).encode() + source).hexdigest()[:8]
        for order, seed in enumerate(dict.fromkeys(options.seeds)):
            new = options.run_dir / f"{label or 'run'}__{key}__{seed}"
            place = next(options.run_dir.glob(f"*__{key}__{seed}"), new)
            jobs[order, key] = Job(algorithm, [*words, f"--seed={seed}"], place, args.total_timesteps, args.cpus)
    return [jobs[order, key] for order, key in sorted(jobs, key=lambda pair: pair[0])]  # all get a first seed first


def _words(args_class: type, name: str, value: str) -> list[str]:
    if (kind := flags.declared(args_class).get(name)) is None or kind is bool:
        on = flags.converted(args_class, {name: value})[name]  # which refuses an unknown flag
        return [flags.flag(name if on else f"no_{name}")]
    several = "tuple" in str(kind) and not value.startswith("{")
    words = list(filter(None, _SPACES.split(value))) if several else [value]
    return [f"{flags.flag(name)}={words[0]}"] if len(words) == 1 else [flags.flag(name), *words]


def train(jobs: Sequence[Job], at_once: int | None) -> list[Job]:
    """Return the jobs that failed. SIGINT and SIGTERM save the runs under way, and end the sweep."""
    waiting = [job for job in jobs if not _is_done(job)]
    if len(waiting) < len(jobs):
        say(f"{len(jobs) - len(waiting)} of {len(jobs)} runs are done already.")
    if not waiting:
        return []
    at_once = min(len(waiting), at_once or max(1, usable_cores() // max(job.cpus or 1 for job in waiting)))
    jobs[0].folder.parent.mkdir(parents=True, exist_ok=True)
    running: dict[subprocess.Popen, Job] = {}
    total, ended, failed, began = sum(job.steps for job in waiting), 0, [], time.monotonic()
    first = sum(job.reached() for job in waiting)
    with Progress(0, total) as progress:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if (usual := signal.getsignal(number)) != signal.SIG_IGN:  # leave nohup alone
                signal.signal(number, signal.default_int_handler)
                progress.callback(signal.signal, number, usual)
        progress.callback(_stop, running)
        while waiting or running:
            while waiting and len(running) < at_once:
                running[waiting[0].start(max(1, usable_cores() // at_once))] = waiting[0]
                del waiting[0]
            time.sleep(0.2)
            for job in [running.pop(process) for process in list(running) if process.poll() is not None]:
                ended += job.steps
                if not _is_done(job):
                    failed.append(job)
                    say(f"Failed: {job.log}: {''.join(job.log.read_text(errors='replace').splitlines()[-1:])}")
            done = ended + sum(job.reached() for job in running.values())
            count = f"{len(jobs) - len(waiting) - len(running)} of {len(jobs)} runs"
            progress.show(
                done,
                count + f", {len(failed)} failed" * bool(failed),
                max(0, done - first) / (time.monotonic() - began),
            )
    return failed


def _is_done(job: Job) -> bool:
    with contextlib.suppress(PpomuxError):  # a damaged checkpoint makes that run fail, and no other
        return compare.finished(job.folder) is not None
    return False


def _stop(running: dict[subprocess.Popen, Job]) -> None:
    for process in running:
        process.terminate()
    for process in running:
        process.wait()
    if running:
        say("Stopped. The same command goes on from here.")
