"""`ppomux eval`"""

import csv
import io
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from ppomux.algos.support.evaluation import Options as ResetOptions
from ppomux.algos.support.evaluation import evaluate, summarize
from ppomux.algos.support.files import write_atomically
from ppomux.algos.support.flags import Count, FilePath
from ppomux.algos.support.folder import RUNS
from ppomux.commands import table
from ppomux.commands.subject import Subject, SubjectOptions
from ppomux.envs import PpomuxError
from ppomux.envs.trials import Episode
from ppomux.net.address import parse_addresses


@dataclass
class Options(SubjectOptions):
    """Play episodes without action noise, and report the returns. A task that has trials also gets their table."""

    server: Literal["fast", "official"] = "fast"
    """which server to start for a robot task"""
    episodes: Count | None = None
    """if None: what the task's trials ask for, which is 100 for a skill, or else 20"""
    eval_max_steps: Count | None = None
    """cut episodes at this length (if None: as in training, or the env's time limit, or else 10,000)"""
    num_envs: Count | None = None
    """if None: 10; 4 on official servers; one per address with --connect"""
    json: bool = False
    """print the result as JSON"""
    csv: FilePath | None = None
    """where to write the episodes (if None: a new file in the run folder, or in runs/)"""


def main(options: Options) -> None:
    subject = Subject(options)
    trials = subject.task.eval_trials if subject.task else None
    count = options.episodes or (trials.episodes if trials else 20)
    if options.csv and (options.csv.is_dir() or not options.csv.parent.is_dir()):
        raise PpomuxError(f"--csv {options.csv} must name a file in a folder that exists")
    num_envs = options.num_envs
    if num_envs is None:
        num_envs = (
            len(parse_addresses(options.connect)) if options.connect else 4 if options.server == "official" else 10
        )

    ordinary: list[ResetOptions] = [trials.options if trials else None] * count
    max_steps = options.eval_max_steps or subject.flags["eval_max_steps"]
    with subject.make_envs(min(num_envs, max(count, len(trials.rows) if trials else 0)), options.server) as envs:
        policy = subject.policy(envs)
        episodes = evaluate(envs, policy, ordinary, options.seed, max_steps)
        rows = table.measure(trials, envs, policy, episodes, options.seed, options.episodes) if trials else []
    result = {"env_id": subject.env_id, "policy": options.policy, **summarize(episodes)}
    if subject.path and options.policy == "trained":
        result |= {"checkpoint": str(subject.path), "step": subject.saved["step"]}
    elif options.policy == "trained":
        result["file"] = options.run
    result["csv"] = str(options.csv or _new_csv_path(subject.path))
    try:
        write_atomically(Path(result["csv"]), _as_csv(episodes))
    finally:
        as_json = msgspec.json.encode(result | ({trials.name: rows} if trials else {}))  # in which NaN is null
        print(msgspec.json.format(as_json).decode() if options.json else _report(result, rows))


def _new_csv_path(checkpoint: Path | None) -> Path:
    folder = checkpoint.parent if checkpoint and (checkpoint.parent / "args.json").exists() else RUNS
    folder.mkdir(exist_ok=True)
    return folder / f"eval-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.csv"


def _as_csv(episodes: Sequence[Episode]) -> bytes:
    rows = [{"env": e.env, "return": e.total, "length": e.length, **e.metrics} for e in episodes]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def _report(result: dict[str, Any], trials: list[dict[str, Any]]) -> str:
    interval = "" if result["ci95"] is None else f" ± {result['ci95']:.2f} (95% confidence)"
    rows = {
        "mean return": f"{result['mean_return']:.2f}{interval}",
        "min, max": f"{result['min_return']:.2f}, {result['max_return']:.2f}",
        "mean length": f"{result['mean_length']:.1f}",
        **{name: f"{value:.3f}" for name, value in result["metrics"].items()},
    }
    lines = [f"{result['env_id']}, {result['policy']} policy, {result['episodes']} episodes"]
    lines += [f"  {name:<14} {value}" for name, value in rows.items()]
    if trials:
        lines += ["", *table.format_rows(trials), ""]
    return "\n".join([*lines, f"Episodes: {result['csv']}"])
