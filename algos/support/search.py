"""The stage before training of a task that searches for one of its arguments, as the get-up does for its motion."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ppomux.algos.support import ranks
from ppomux.algos.support.console import say
from ppomux.algos.support.evaluation import evaluate
from ppomux.algos.support.options import RunArgs
from ppomux.algos.support.stopping import Watch
from ppomux.envs import Task, make
from ppomux.envs.registry import robot_task
from ppomux.envs.trials import Episode

REPORT_SECONDS = 10


def complete(args: RunArgs, folder: Path | None, watch: Watch) -> None:
    """Add what the search finds to the run's --env-kwargs, which every checkpoint and export carries."""
    task = robot_task(args.env_id)
    if task and task.searched and task.searched not in args.env_options()["env_kwargs"]:
        found = None
        with watch.holding():
            found = _search(task, args, folder, watch) if folder else None
        watch.agree()
        args.env_kwargs = (*args.env_kwargs, f"{task.searched}={ranks.gather(found)[0]!r}")


def _search(task: type[Task], args: RunArgs, folder: Path, watch: Watch) -> Any:
    rng, steps, report_at = np.random.default_rng(args.seed), 0, 0.0
    options: dict[str, Any] = args.env_options() | {"log_dir": folder / "servers" / "search", "on_tick": watch.check}
    with make(args.env_id, args.num_envs, **options) as envs:
        envs.set_progress(0.0)

        def idle(observations: np.ndarray, info: dict[str, Any]) -> np.ndarray:
            return np.zeros((len(observations), task.action_size))

        def play(resets: Sequence[Mapping[str, Any]]) -> list[Episode]:
            nonlocal steps, report_at
            watch.check()
            episodes = evaluate(envs, idle, resets, int(rng.integers(2**32)))
            steps += sum(episode.length for episode in episodes)
            if time.monotonic() > report_at:
                report_at, returns = time.monotonic() + REPORT_SECONDS, [episode.total for episode in episodes]
                scores = f"return {np.mean(returns):.1f}  best {max(returns):.1f}"
                say(f"search for {task.searched}: step {steps:,}  {scores}")
            return episodes

        return task.search(play, rng)
