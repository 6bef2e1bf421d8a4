"""`ppomux eval`"""

import csv
import io
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from tabulate import tabulate

from ppomux.algos.support.evaluation import against, evaluate, needs_noise, summarize, tally
from ppomux.algos.support.flags import Count, FilePath
from ppomux.algos.support.folder import RUNS, check_output, write_output
from ppomux.algos.support.log import number, warn
from ppomux.commands.player import Player, PlayerOptions
from ppomux.envs import PpomuxError, SocketVectorEnv, Trials
from ppomux.envs.opposed import Policy
from ppomux.envs.recipe import PAIRS
from ppomux.envs.trials import Episode
from ppomux.net.address import parse_addresses


@dataclass
class Options(PlayerOptions):
    """Play episodes without action noise, and report the returns. A task that has trials also gets their table."""

    # --- evaluation
    episodes: Count | None = None
    """if None: 20; 100 against each opponent of a game; or what the task's trials ask for, which is 100 for a skill"""
    eval_max_steps: Count | None = None
    """cut episodes at this length (if None: as in training, or the env's time limit, or else 10,000)"""
    num_envs: Count | None = None
    """if None: 10; 4 on official servers; one per address with --connect"""
    json: bool = False
    """print the result as JSON"""
    csv: FilePath | None = None
    """where to write the episodes (if None: a new file in the run folder, or in runs/)"""


def main(options: Options) -> None:
    player = Player(options)
    recipe, saved, trials = player.recipe, player.saved, player.task.eval_trials if player.task else None
    count = options.episodes or (trials.episodes if trials else 100 if player.opposed else 20)
    if options.csv:
        check_output(options.csv, ".csv", ".txt")
    usual = len(parse_addresses(recipe.connect)) if recipe.connect else 4 if recipe.server == "official" else 10
    max_steps = options.eval_max_steps or saved.get("args", {}).get("eval_max_steps")
    with player.make_envs(min(options.num_envs or usual, max(count, len(trials.rows) if trials else 0))) as envs:
        policy, episodes, matches = player.policy(envs), [], []
        for opponent in player.opponents(envs):
            episodes += (games := against(envs, opponent, policy, count, options.seed, max_steps))
            matches.append({"opponent": opponent.name} | tally(games, envs.description["lineup"]["sides"]))
        if not matches:
            episodes = evaluate(envs, policy, [trials.options if trials else None] * count, options.seed, max_steps)
        rows = _play_trials(trials, envs, policy, episodes, options) if trials else []

    result = {"env_id": recipe.env_id, "policy": options.policy, **summarize(episodes), "faults": envs.faults}
    result |= {"opponents": matches} if matches else {}
    if options.policy == "trained":
        result |= {"checkpoint": str(saved["path"]), "step": saved["step"]} if saved else {"file": options.run}
    try:
        result["csv"] = None
        result["csv"] = str(_write_episodes(episodes, options.csv or _new_csv_path(saved.get("path"))))
    except (OSError, PpomuxError) as error:
        if options.csv:
            raise
        warn(f"the episodes were not written, so name a file for them with --csv: {error}")
    finally:
        as_json = msgspec.json.encode(result | ({trials.name: rows} if trials else {}))  # in which NaN is null
        print(msgspec.json.format(as_json).decode() if options.json else _report(result, rows))
    as_trained = "checkpoint" in result and not options.sample and not options.named & {"env_id", *PAIRS}
    if as_trained and not (options.json or matches) and (advice := needs_noise(result, saved["recent_episodes"])):
        print(advice)


def _play_trials(
    trials: Trials, envs: SocketVectorEnv, policy: Policy, ordinary: Sequence[Episode], options: Options
) -> list[dict[str, Any]]:
    """One row per trial. Those that have episodes of their own also get the means of their metrics."""
    counts = [0 if t.options is None else min(t.episodes, options.episodes or t.episodes) for t in trials.rows]
    wanted = [trial.options for trial, count in zip(trials.rows, counts, strict=True) for _ in range(count)]
    played, rows = iter(evaluate(envs, policy, wanted, options.seed)), []
    for trial, count in zip(trials.rows, counts, strict=True):
        episodes = ordinary if trial.options is None else [next(played) for _ in range(count)]
        measured, passed = trial.judge(episodes)
        metrics = {} if trial.options is None else summarize(episodes)["metrics"]
        rows.append(metrics | {"command": trial.name, "goal": trial.goal, "measured": measured, "passed": bool(passed)})
    return rows


def _new_csv_path(checkpoint: Path | None) -> Path:
    folder = checkpoint.parent if checkpoint and (checkpoint.parent / "args.json").exists() else RUNS
    folder.mkdir(exist_ok=True)
    return folder / f"eval-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.csv"


def _write_episodes(episodes: Sequence[Episode], path: Path) -> Path:
    own, names = ["env", "return", "length"], list(dict.fromkeys(name for e in episodes for name in e.metrics))
    # A metric's name must neither repeat a column's, nor begin as a spreadsheet's formulas do.
    plain = [name[:1].isalnum() and name not in own and not name.startswith("metric_") for name in names]
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(own + [name if good else f"metric_{name}" for name, good in zip(names, plain, strict=True)])
    writer.writerows([e.env, e.total, e.length, *map(e.metrics.get, names)] for e in episodes)
    write_output(path, text.getvalue().encode())
    return path


def _report(result: dict[str, Any], trials: list[dict[str, Any]]) -> str:
    interval = "" if result["ci95"] is None else f" ± {number(result['ci95'])} (95% confidence)"
    rows = [
        ("mean return", f"{number(result['mean_return'])}{interval}"),
        ("min, max", f"{number(result['min_return'])}, {number(result['max_return'])}"),
        ("mean length", f"{result['mean_length']:.1f}"),
        *((name, number(value)) for name, value in result["metrics"].items()),
        *[("faults", f"{result['faults']}; the episodes that they cut short were played again")]
        * (result["faults"] > 0),
    ]
    lines = [f"{result['env_id']}, {result['policy']} policy, {result['episodes']} episodes"]
    width = max(14, *(len(name) for name, _ in rows))
    lines += [f"  {name:<{width}} {value}" for name, value in rows]
    if trials:
        cells = [(row["command"], row["goal"], row["measured"], "pass" if row["passed"] else "FAIL") for row in trials]
        lines += ["", tabulate(cells, ("Trial", "Must reach", "Measured", ""), "plain", disable_numparse=True), ""]
    for match in result.get("opponents", ()):
        low, high = match["score_ci95"]
        lines.append(
            f"Against {match['opponent']}: {match['wins']} wins, {match['draws']} draws, {match['losses']} losses; "
            f"score {match['score']:.1%} ({low:.1%} to {high:.1%}, 95% confidence)"
        )
        if match["independent_games"] < match["wins"] + match["draws"] + match["losses"]:
            lines.append(
                "  Each side played the same game every time. --sample lets trained policies vary their moves."
            )
    return "\n".join(lines + [f"Episodes: {result['csv']}"] * bool(result["csv"]))
