"""`ppomux eval`"""

import csv
import io
import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ppomux.algos.support.evaluation import Episode, evaluate, summarize
from ppomux.algos.support.files import write_atomically
from ppomux.algos.support.folder import RUNS
from ppomux.commands import walk_table
from ppomux.commands.subject import Subject, SubjectOptions
from ppomux.envs import PpomuxError, Walk
from ppomux.envs.registry import robot_task
from ppomux.net.address import parse_addresses


@dataclass
class Options(SubjectOptions):
    """Play episodes without action noise, and report the returns. A walk policy also gets the table of commands."""

    server: Literal["fast", "official"] = "fast"
    """which server to start for a robot task"""
    episodes: int | None = None
    """if None: 100 for T1Walk-v0, else 20"""
    num_envs: int | None = None
    """if None: 10; 4 on official servers; one per address with --connect"""
    json: bool = False
    """print the result as JSON"""
    csv: Path | None = None
    """where to write the episodes (if None: a new file in the run folder, or in runs/)"""


def main(options: Options) -> None:
    subject = Subject(options)
    walks = robot_task(subject.env_id) is Walk
    count = (100 if walks else 20) if options.episodes is None else options.episodes
    if count < 1:
        raise PpomuxError(f"--episodes must be at least 1, got {count}")
    if options.csv and (options.csv.is_dir() or not options.csv.parent.is_dir()):
        raise PpomuxError(f"--csv {options.csv} must name a file in a folder that exists")
    num_envs = options.num_envs
    if num_envs is None:
        num_envs = (
            len(parse_addresses(options.connect)) if options.connect else 4 if options.server == "official" else 10
        )

    if walks:
        subject.env_kwargs.setdefault("moderate", True)
    with subject.make_envs(min(num_envs, count), options.server) as envs:
        policy = subject.policy(envs)
        episodes = evaluate(envs, policy, count, options.seed)
    result = {"env_id": subject.env_id, "policy": options.policy, **summarize(episodes)}
    if walks:
        limit = walk_table.TRIAL_STEPS
        with subject.make_envs(min(num_envs, len(walk_table.TRIALS)), options.server, max_episode_steps=limit) as envs:
            result["walk"] = walk_table.measure(envs, policy, episodes, options.seed)
    result["csv"] = str(options.csv or _new_csv_path(subject.path))
    print(json.dumps(result, indent=2) if options.json else _report(result))
    write_atomically(Path(result["csv"]), _as_csv(episodes))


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


def _report(result: dict[str, Any]) -> str:
    interval = "" if result["ci95"] is None else f" ± {result['ci95']:.2f} (95% confidence)"
    rows = {
        "mean return": f"{result['mean_return']:.2f}{interval}",
        "min, max": f"{result['min_return']:.2f}, {result['max_return']:.2f}",
        "mean length": f"{result['mean_length']:.1f}",
        **{name: f"{value:.3f}" for name, value in result["metrics"].items()},
    }
    lines = [f"{result['env_id']}, {result['policy']} policy, {result['episodes']} episodes"]
    lines += [f"  {name:<15}{value}" for name, value in rows.items()]
    if "walk" in result:
        lines += ["", *walk_table.format_rows(result["walk"]), ""]
    return "\n".join([*lines, f"Episodes: {result['csv']}"])
