"""The part of a run that only rank 0 does: curves, progress, evaluations and checkpoints, each when it is due."""

import contextlib
import textwrap
import time
from collections.abc import Callable
from typing import Any

from ppomux.algos.support import checkpoint, evaluation
from ppomux.algos.support.agent import Agent, Noiseless
from ppomux.algos.support.console import say
from ppomux.algos.support.curves import CurveWriter
from ppomux.algos.support.folder import RunFolder
from ppomux.algos.support.options import RunArgs
from ppomux.algos.support.progress import Progress
from ppomux.algos.support.saving import Saver
from ppomux.algos.support.stopping import Stop
from ppomux.envs import SocketVectorEnv


class Reporter:
    def __init__(
        self,
        args: RunArgs,
        folder: RunFolder,
        agent: Agent,
        eval_envs: SocketVectorEnv | None,
        contents: Callable[[], checkpoint.Checkpoint],
        exits: contextlib.ExitStack,
    ) -> None:
        self._args, self._folder, self._agent, self._eval_envs = args, folder, agent, eval_envs
        self._step: int = contents()["step"]
        self.evaluation: dict[str, Any] | None = None  # the latest
        self._curves = exits.enter_context(CurveWriter(folder.path, self._step, args))
        self.saver = Saver(folder, contents)
        self.saver.save()
        flags = "  ".join(f"{name}={value}".replace(" ", "") for name, value in contents()["args"].items())
        say(f"{textwrap.fill(flags, 118, break_on_hyphens=False)}\nRun folder: {folder.path}")
        if self._step >= args.total_timesteps:
            say(f"This run has done its {args.total_timesteps:,} steps: raise --total-timesteps to go on.")
        self.progress = exits.enter_context(contextlib.closing(Progress(self._step, args.total_timesteps)))

    def catch_up(self) -> None:
        """Make up for an evaluation that a stop cut short."""
        if self._step and self._due(self._args.eval_interval, self._folder.last_evaluation(self._step), at_end=True):
            self._evaluate()

    def report(self, step: int, scalars: dict[str, float]) -> None:
        before, self._step = self._step, step
        self._curves.add(step, scalars)
        self.progress.show(step, scalars)
        if self._due(self._args.checkpoint_interval, before):
            self.saver.save(numbered=True)
        if self._due(self._args.eval_interval, before, at_end=True):
            self._evaluate()

    def _due(self, interval: int, before: int, *, at_end: bool = False) -> bool:
        if not interval or before == self._step:
            return False
        return self._step // interval > before // interval or (at_end and self._step >= self._args.total_timesteps)

    def _evaluate(self) -> None:
        assert self._eval_envs
        args, began = self._args, time.monotonic()
        policy = Noiseless(self._agent)
        episodes = evaluation.evaluate(self._eval_envs, policy, args.eval_episodes, args.seed, args.eval_max_steps)
        self.evaluation = summary = evaluation.summarize(episodes)
        mean, length = summary["mean_return"], summary["mean_length"]
        best = self.saver.save_evaluated(mean)
        row = {name: value for name, value in summary.items() if name != "metrics"}
        self._folder.add_evaluation({"step": self._step, **row, "ci95": row["ci95"] or 0.0})
        scalars = {"episodic_return": mean, "episodic_length": length, **summary["metrics"]}
        scalars = {f"eval/{name}": value for name, value in scalars.items()}
        self._curves.add(self._step, scalars | {"time/evaluating": time.monotonic() - began})
        say(f"Evaluation at step {self._step:,}: return {mean:.1f}, length {length:.0f}" + best * ", best")
        if args.stop_at_return is not None and mean >= args.stop_at_return:
            raise Stop(f"Reached --stop-at-return {args.stop_at_return:g}")
