"""`ppomux compare`"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import tyro
from scipy.special import stdtrit
from tabulate import tabulate

from ppomux.algos.support import checkpoint, settings
from ppomux.algos.support.curves import Point, read_curves
from ppomux.algos.support.flags import FilePath
from ppomux.algos.support.log import number, warn
from ppomux.commands import charts
from ppomux.envs.literals import parse_pairs
from ppomux.envs.recipe import PAIRS
from ppomux.envs.registry import env_name
from ppomux.net.errors import PpomuxError

EVALUATION, TRAINING = "eval/episodic_return", "charts/return_last_100"
CHANGE_THE_ENV = ("env_kwargs", "wrappers", "reward_weights", "action_repeat")


@dataclass
class Options:
    """Group finished runs that differ only by their seed, and say which settings are better, if the seeds can tell."""

    runs: tyro.conf.Positional[tuple[FilePath, ...]] = ()
    """run folders, or folders of them"""
    tag: str | None = None
    """judge by the last value of this curve (if None: the last evaluation, or else the last 100 training episodes)"""
    lowest: bool = False
    """a lower value is the better one"""
    reference: tuple[str, ...] = ()
    """the scores that count as 1 across envs, as ENV=SCORE ... (if none: each env's best mean)"""
    out: FilePath | None = None
    """also draw the curves into this PNG"""
    json: bool = False
    """print the result as JSON"""


class Run(NamedTuple):
    folder: Path
    env: str
    seed: int
    flags: dict[str, Any]
    curves: dict[str, list[Point]]


class Estimate(NamedTuple):
    """A weighted sum of means over seeds. Each part is one's variance, and its degrees of freedom."""

    mean: float
    parts: list[tuple[float, int]]

    @staticmethod
    def of(values: Sequence[float]) -> "Estimate":
        count = len(values)
        return Estimate(
            float(np.mean(values)), [(float(np.var(values, ddof=1)) / count if count > 1 else 0, count - 1)]
        )

    @staticmethod
    def total(terms: Iterable[tuple[float, "Estimate"]], offset: float = 0.0) -> "Estimate":
        terms = list(terms)
        parts = [(weight**2 * variance, freedom) for weight, term in terms for variance, freedom in term.parts]
        return Estimate(offset + sum(weight * term.mean for weight, term in terms), parts)

    def margin(self, tests: int = 1) -> float | None:
        """Half the 95% interval by Welch's t, widened for so many tests. One seed has none."""
        if not all(freedom for _, freedom in self.parts):
            return None
        if not (variance := sum(part for part, _ in self.parts)):
            return 0.0
        freedom = 1 / sum((part / variance) ** 2 / freedom for part, freedom in self.parts)
        return float(stdtrit(freedom, 1 - 0.025 / tests) * math.sqrt(variance))


def main(options: Options) -> None:
    if options.out:
        charts.check_png(options.out)
    runs = read_runs(options.runs)
    tag = options.tag or (EVALUATION if all(EVALUATION in run.curves for run in runs) else TRAINING)
    by_env = {env: [run for run in runs if run.env == env] for env in sorted({run.env for run in runs})}
    varied = sorted({name for theirs in by_env.values() for name in _differing(theirs)})
    groups: dict[str, dict[str, list[Run]]] = {env: {} for env in by_env}
    for run in runs:
        groups[run.env].setdefault(_label(run, varied), []).append(run)

    scores = {env: {label: _by_seed(group, tag) for label, group in theirs.items()} for env, theirs in groups.items()}
    result: dict[str, Any] = {"tag": tag, "varied": varied, "envs": {}, "across_envs": []}
    for env, theirs in scores.items():
        rows = result["envs"][env] = _ranked({k: Estimate.of(list(v.values())) for k, v in theirs.items()}, options)
        for row in rows:
            group, values = groups[env][row["settings"]], theirs[row["settings"]]
            worst = (max if options.lowest else min)(values, key=values.__getitem__)
            row |= {"flags": {name: group[0].flags.get(name) for name in varied}, "seeds": values, "worst_seed": worst}
            row["runs"] = [str(run.folder) for run in group]
    if len(scores) > 1:
        result["across_envs"] = _ranked(_normalised(scores, by_env, tag, options), options, lowest=False)
    print(msgspec.json.format(msgspec.json.encode(result)).decode() if options.json else _report(result))
    if options.out:
        drawn = options.tag or TRAINING
        panels = {
            env: {
                label: [charts.curve(run.curves, drawn, run.folder) for run in group] for label, group in theirs.items()
            }
            for env, theirs in groups.items()
        }
        charts.write_png(options.out, panels, drawn)


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """The finished runs. A run that stopped early would pass for a bad seed."""
    folders: dict[Path, Path] = {}
    for path in paths:
        found = [path] if (path / "args.json").exists() else sorted(file.parent for file in path.glob("*/args.json"))
        if not found and path.suffix != ".log":  # a sweep's logs lie among its runs
            raise PpomuxError(f"{path} is neither a run folder nor a folder of runs")
        folders |= {folder.resolve(): folder for folder in found}
    runs = []
    for folder in folders.values():
        if run := finished(folder):
            runs.append(run)
        else:
            warn(f"{folder} has not finished, and is left out")
    if not runs:
        raise PpomuxError("name at least one finished run, or a folder of runs")
    return runs


def finished(folder: Path) -> Run | None:
    if not (folder / "last.pt").exists():
        return None
    saved, curves = checkpoint.load(folder / "last.pt"), read_curves(folder)
    args, origin, last = saved["args"], saved["origin"], curves.get(EVALUATION, [Point(-1, 0, 0)])[-1]
    judged = last.step == saved["step"]
    reached = judged and args.get("stop_at_return") is not None and last.value >= args["stop_at_return"]
    if not reached and (saved["step"] < args["total_timesteps"] or (args["eval_interval"] and not judged)):
        return None
    flags = {name: value for name, value in args.items() if name not in (*settings.HOUSEKEEPING, "env_id", "seed")}
    flags |= {name: sorted(f"{k}={v!r}" for k, v in parse_pairs(flags.get(name, ()), name).items()) for name in PAIRS}
    flags["algorithm"] = name = saved["algorithm"] if origin["stock"] else origin["file"].removesuffix(".py")
    flags[f"{name}.py"] = str(origin["sha256"])[:6]  # it shows only if that file was edited between the runs
    return Run(folder, env_name(args["env_id"]), args["seed"], flags, curves)


def _differing(runs: Sequence[Run]) -> set[str]:
    """A flag that an algorithm lacks does not count: that they are different algorithms says as much."""
    names = {name for run in runs for name in run.flags}
    return {name for name in names if len({_shown(run.flags[name]) for run in runs if name in run.flags}) > 1}


def _label(run: Run, varied: Sequence[str]) -> str:
    return " ".join(f"{name}={_shown(run.flags[name])}" for name in varied if name in run.flags)


def _shown(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _by_seed(runs: Sequence[Run], tag: str) -> dict[int, float]:
    """Runs of one seed count once, with their mean."""
    values = [(run.seed, charts.curve(run.curves, tag, run.folder)[-1].value) for run in runs]
    groups = itertools.groupby(sorted(values), lambda pair: pair[0])
    return {seed: float(np.mean([value for _, value in pairs])) for seed, pairs in groups}


def _normalised(
    scores: Mapping[str, Mapping[str, Mapping[int, float]]], runs: Mapping[str, list[Run]], tag: str, options: Options
) -> dict[str, Estimate]:
    """The mean over the envs, with 0 at the start of training and 1 at the reference, for settings that all have."""
    references = {env_name(env): score for env, _, score in (item.partition("=") for item in options.reference)}
    if unknown := references.keys() - scores.keys():
        raise PpomuxError(f"--reference names {min(unknown)}, and the runs are of {', '.join(scores)}")
    weights, offset = {}, 0.0
    for env, theirs in scores.items():
        rising = TRAINING if tag == EVALUATION else tag
        start = float(np.mean([run.curves.get(rising, run.curves[tag])[0].value for run in runs[env]]))
        means = [float(np.mean(list(values.values()))) for values in theirs.values()]
        try:
            top = msgspec.convert(references.get(env, (min if options.lowest else max)(means)), float, strict=False)
        except msgspec.ValidationError:
            raise PpomuxError(f"--reference takes ENV=SCORE, got {env}={references[env]}") from None
        span = max(abs(top - start), *(mean - start if options.lowest else start - mean for mean in means)) or 1.0
        weights[env] = (-1 if options.lowest else 1) / (span * len(scores))
        offset -= weights[env] * start
    shared = [label for label in next(iter(scores.values())) if all(label in theirs for theirs in scores.values())]
    return {
        label: Estimate.total(
            [(weights[env], Estimate.of(list(scores[env][label].values()))) for env in scores], offset
        )
        for label in shared
    }


def _ranked(estimates: Mapping[str, Estimate], options: Options, lowest: bool | None = None) -> list[dict[str, Any]]:
    """The best first, and each other one held against it. Any pair could have been the first two, so all count."""
    sign = 1 if (options.lowest if lowest is None else lowest) else -1
    order, rows = sorted(estimates, key=lambda label: sign * estimates[label].mean), list[dict[str, Any]]()
    for label in order:
        gap = Estimate.total([(1, estimates[order[0]]), (-1, estimates[label])])
        margin = gap.margin(max(1, math.comb(len(order), 2)))
        verdict = "too few seeds" if margin is None else "worse" if abs(gap.mean) > margin else "cannot be told apart"
        rows.append({"settings": label, "mean": estimates[label].mean, "ci95": estimates[label].margin()})
        rows[-1]["verdict"] = verdict if len(rows) > 1 else "best"
    return rows


def _report(result: Mapping[str, Any]) -> str:
    words = {
        "best": "the best mean",
        "worse": "worse than the best",
        "cannot be told apart": "cannot be told apart from the best",
        "too few seeds": "cannot be told apart from the best: one seed says too little",
    }
    tables = [(f"{env}, by the last {result['tag']}", rows) for env, rows in result["envs"].items()]
    if len(tables) > 1:
        tables.append(("Across envs, where 0 is the start of training and 1 the reference", result["across_envs"]))
    parts = []
    for title, rows in tables:
        cells = [{"Settings": row["settings"]} if result["varied"] else {} for row in rows]
        for cell, row in zip(cells, rows, strict=True):
            cell["Mean ± 95%"] = number(row["mean"]) + ("" if row["ci95"] is None else f" ± {number(row['ci95'])}")
            if seeds := row.get("seeds"):
                cell |= {"Seeds": len(seeds), "Worst": f"{number(seeds[row['worst_seed']])} (seed {row['worst_seed']})"}
            cell |= {"": words[row["verdict"]]} if len(rows) > 1 else {}
        table = tabulate(cells, "keys", "plain", disable_numparse=True) if rows else "No settings ran on every env."
        parts.append(f"{title}\n{table}")
    if changed := [name for name in CHANGE_THE_ENV if name in result["varied"]]:
        parts.append(f"The runs differ in {' and '.join(changed)}, so their returns may not measure the same thing.")
    return "\n\n".join(parts)
