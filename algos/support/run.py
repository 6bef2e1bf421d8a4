"""Everything around an algorithm's loop that is not learning."""

import contextlib
import dataclasses
import math
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ppomux.algos.support import checkpoint, evaluation, hardware, ranks
from ppomux.algos.support.curves import CurveWriter
from ppomux.algos.support.episodes import Episodes
from ppomux.algos.support.failure import optional
from ppomux.algos.support.folder import RunFolder
from ppomux.algos.support.options import RunArgs, parse_size
from ppomux.algos.support.progress import Progress, say
from ppomux.algos.support.stopping import Stop, Watch
from ppomux.envs import PpomuxError, SocketVectorEnv, make
from ppomux.envs.registry import find_spec, robot_task
from ppomux.envs.spaces_json import space_to_json
from ppomux.net.process import set_batch_scheduling

SAVE_SECONDS = 30.0  # between saves of last.pt: the most that a SIGKILL can cost, besides the iteration under way
EVAL_ENVS = 4


class Run:
    """A context that starts the envs and the run folder, and on leaving saves and stops them.

    Under torchrun every rank has one. They stop together, and only rank 0 evaluates and writes.
    """

    def __init__(self, args: RunArgs) -> None:
        self.args = args
        self.step = 0  # env steps so far, over all ranks
        self._exits = contextlib.ExitStack()
        self._folder: RunFolder | None = None
        self._eval_envs: SocketVectorEnv | None = None
        self._whole = False  # the weights are between two updates, and so fit to be saved
        self._ending: Exception | None = None  # why this rank wants to stop
        self._best_return: float | None = None
        self._saved_at = time.monotonic()
        self._seconds: dict[str, float] = {}

    def __enter__(self) -> "Run":
        with contextlib.ExitStack() as exits:
            self._exits = exits
            self._open()
            self._exits = exits.pop_all()
        return self

    def _open(self) -> None:
        args = self.args
        if args.connect is None:
            find_spec(args.env_id)
        if args.track:
            optional("wandb", "track")
        self.device = hardware.choose_device(args.device)
        hardware.confine(args.cpus, self._exits)
        self._watch = self._exits.enter_context(contextlib.closing(Watch(parse_size(args.memory_limit))))
        self._saved = None
        if args.resume:
            self._saved = checkpoint.load_on_all_ranks(checkpoint.latest(args.resume))
        elif args.init_from:
            self._saved = checkpoint.load_on_all_ranks(checkpoint.locate(args.init_from))
        if ranks.rank() == 0:
            self._folder = self._exits.enter_context(contextlib.closing(RunFolder(args)))
        self.envs = self._make_envs(args.num_envs, "servers", args.env_options())
        if self._saved:
            spaces = self.envs.single_observation_space, self.envs.single_action_space
            checkpoint.check_spaces(self._saved, args.env_id, *spaces)
        self.episodes = Episodes(args.num_envs, self.envs.description.get("objectives", ()))
        set_batch_scheduling(0, True)
        self._exits.callback(set_batch_scheduling, 0, False)
        self._exits.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        torch.manual_seed(args.seed)  # the same on every rank, so all start with the same weights

    def begin(self, agent: torch.nn.Module, optimizer: torch.optim.Optimizer) -> tuple[Any, dict[str, Any]]:
        """Load what --resume or --init-from names, start the logs, and return the envs' first observations and info."""
        args = self.args
        self._agent, self._optimizer = agent, optimizer
        self._threads = args.threads or hardware.update_threads(agent)
        if self._saved:
            checkpoint.restore_weights(agent, self._saved)
            if args.resume:
                optimizer.load_state_dict(self._saved["optimizer"])
                self.step = self._saved["step"]
                self._best_return = self._folder.best_return() if self._folder else None
                self.episodes.recent.extend(self._saved["recent_episodes"])
        if ranks.size() > 1:  # hosts may differ in how they round the same initialisation
            agent.load_state_dict(ranks.gather({name: t.cpu() for name, t in agent.state_dict().items()})[0])
        # Each rank, and each resumption, gets noise and episodes of its own.
        *env_seeds, torch_seed = evaluation.seeds(args.num_envs + 1, args.seed, ranks.rank() + 1, self.step)
        torch.manual_seed(torch_seed)
        first = self.envs.reset(seed=env_seeds)
        if self._folder:
            self._folder.record_setup(self.step)
            self._curves = self._exits.enter_context(
                contextlib.closing(CurveWriter(self._folder.path, self.step, args))
            )
            self._save()
            flags = "  ".join(f"{name}={value}".replace(" ", "") for name, value in dataclasses.asdict(args).items())
            say(f"{textwrap.fill(flags, 118, break_on_hyphens=False)}\nRun folder: {self._folder.path}")
            if self.step >= args.total_timesteps:
                say(f"This run has done its {args.total_timesteps:,} steps: raise --total-timesteps to go on.")
            self._progress = self._exits.enter_context(contextlib.closing(Progress(self.step, args.total_timesteps)))
        self._whole = True
        self._began = (time.monotonic(), self.step)
        return first

    def unfinished(self) -> bool:
        with self._interruptible():
            self._tick()
        self._stop_together()
        return self.step < self.args.total_timesteps

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Time a rollout. A signal or a failure abandons it at once, and ends the run on every rank."""
        began, waited = time.monotonic(), self.envs.seconds_waited
        with self._interruptible():
            yield
        self._seconds["time/collecting"] = time.monotonic() - began
        self._seconds["time/waiting"] = self.envs.seconds_waited - waited
        self._stop_together()

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Time an update. The servers are idle meanwhile, so torch may have their cores."""
        began, self._whole = time.monotonic(), False
        torch.set_num_threads(self._threads)
        yield
        torch.set_num_threads(1)
        self._seconds["time/updating"] = time.monotonic() - began

    def report(self, scalars: dict[str, float]) -> None:
        """End an iteration: count its steps, log, and evaluate and save where that is due."""
        args = self.args
        if not all(map(math.isfinite, scalars.values())) or not checkpoint.finite(self._agent.state_dict()):
            raise PpomuxError(
                f"the loss is not finite after step {self.step:,}. The last checkpoint is from before that: "
                "resume it with a lower --learning-rate"
            )
        before = self.step
        self.step += args.num_envs * args.num_steps * ranks.size()
        self._whole = True
        scalars = scalars | self.episodes.summarize() | self._seconds
        scalars["faults/total"] = sum(
            ranks.gather(self.envs.faults + (self._eval_envs.faults if self._eval_envs else 0))
        )
        scalars["charts/SPS"] = (self.step - self._began[1]) / (time.monotonic() - self._began[0])
        if not self._folder:
            return

        def due(interval: int) -> bool:
            return interval > 0 and self.step // interval > before // interval

        with self._interruptible():
            self._curves.add(self.step, scalars)
            self._progress.show(self.step, scalars)
            if due(args.checkpoint_interval):
                self._save(numbered=self.step)
            if due(args.eval_interval) or (args.eval_interval and self.step >= args.total_timesteps):
                self._evaluate()

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, traceback: object) -> bool:
        with self._exits:
            if self._folder and self._whole:
                self._progress.close()
                self._save()
                reason = f"{error}. " if isinstance(error, Stop) else ""
                say(f"{reason}Saved {self._folder.path / 'last.pt'} at step {self.step:,}.")
        return isinstance(error, Stop) and self._whole

    def _make_envs(self, count: int, logs: str, options: dict[str, Any]) -> SocketVectorEnv:
        log_dir = Path(self._folder.path, logs) if self._folder else None
        return self._exits.enter_context(make(self.args.env_id, count, log_dir=log_dir, on_tick=self._tick, **options))

    def _tick(self) -> None:
        """Runs between iterations, and many times a second while any env is waited for."""
        self._watch.check()
        if self._whole and (self._watch.save_requested or time.monotonic() - self._saved_at > SAVE_SECONDS):
            requested, self._watch.save_requested = self._watch.save_requested, False
            self._save()
            if requested and self._folder:
                say(f"Saved {self._folder.path / 'last.pt'} at step {self.step:,}.")

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        """Hold back a reason to stop until `_stop_together`, where the other ranks can hear of it."""
        try:
            yield
        except (Stop, PpomuxError) as reason:
            self._ending = self._ending or reason

    def _stop_together(self) -> None:
        reasons = [reason for reason in ranks.gather(self._ending) if reason]
        if reasons:
            raise max(reasons, key=lambda reason: isinstance(reason, PpomuxError))

    def _evaluate(self) -> None:
        assert self._folder
        args, began = self.args, time.monotonic()
        if self._eval_envs is None:
            options = args.env_options()
            if robot_task(args.env_id):
                options["connect"] = None  # an official server has no room for a second robot
            self._eval_envs = self._make_envs(min(EVAL_ENVS, args.eval_episodes), "servers/eval", options)
        episodes = evaluation.evaluate(
            self._eval_envs, evaluation.noiseless(self._agent), args.eval_episodes, args.seed
        )
        summary = evaluation.summarize(episodes)
        metrics, mean = summary.pop("metrics"), summary["mean_return"]
        best = self._best_return is None or mean >= self._best_return
        self._best_return = mean if best else self._best_return
        self._save(best=best)
        self._folder.add_evaluation({"step": self.step, **summary, "ci95": summary["ci95"] or 0.0})
        scalars = {"episodic_return": mean, "episodic_length": summary["mean_length"], **metrics}
        scalars = {f"eval/{name}": value for name, value in scalars.items()}
        self._curves.add(self.step, scalars | {"time/evaluating": time.monotonic() - began})
        say(
            f"Evaluation at step {self.step:,}: return {mean:.1f}, length {summary['mean_length']:.0f}"
            + best * ", best"
        )
        if args.stop_at_return is not None and mean >= args.stop_at_return:
            raise Stop(f"Reached --stop-at-return {args.stop_at_return:g}")

    def _save(self, *, best: bool = False, numbered: int | None = None) -> None:
        self._saved_at = time.monotonic()
        if self._folder:
            contents = {
                "algorithm": self.args.algorithm,
                "args": dataclasses.asdict(self.args),
                "step": self.step,
                "agent": self._agent.state_dict(),
                "optimizer": self._optimizer.state_dict(),
                "observation_space": space_to_json(self.envs.single_observation_space),
                "action_space": space_to_json(self.envs.single_action_space),
                "description": self.envs.description,
                "best_return": self._best_return,
                "recent_episodes": list(self.episodes.recent),
            }
            self._folder.save(checkpoint.serialize(contents), best=best, numbered=numbered)
