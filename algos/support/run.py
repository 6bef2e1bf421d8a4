"""The lifecycle of a run: all that must be started before an algorithm's loop, and ended after it."""

import contextlib
import inspect
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ppomux.algos.support import checkpoint, evaluation, flags, hardware, origin, ranks, search
from ppomux.algos.support.console import warn
from ppomux.algos.support.episodes import Episodes
from ppomux.algos.support.failure import optional
from ppomux.algos.support.folder import RunFolder
from ppomux.algos.support.options import RunArgs
from ppomux.algos.support.reporter import Reporter
from ppomux.algos.support.settings import tuned_for
from ppomux.algos.support.spaces import action_mask
from ppomux.algos.support.start import Start
from ppomux.algos.support.stopping import Stop, Watch
from ppomux.envs import PpomuxError, ServerError, SimulatorError, SocketVectorEnv, make
from ppomux.envs.registry import find_spec, robot_task
from ppomux.envs.spaces_json import space_to_json
from ppomux.envs.values import plain

EVAL_ENVS = 4


@dataclass(frozen=True)
class Result:
    """How a run ended. Under torchrun, the ranks above 0 have no folder and no evaluations."""

    folder: Path | None
    step: int
    train_return: float | None  # the mean of the last 100 training episodes
    eval_return: float | None  # of the last evaluation
    best_return: float | None  # of the evaluation that best.pt holds
    metrics: dict[str, float]  # of the last evaluation
    signal: int | None  # that stopped it


class Run:
    """A context that starts the envs and the run folder, and on leaving saves and stops them.

    Under torchrun every rank has one. They stop together, and only rank 0 evaluates and writes.
    """

    def __init__(self, args: RunArgs) -> None:
        flags.check(args, relations=False)
        if args.given is None and (skipped := [n for n in tuned_for(type(args), args.env_id) if _is_default(args, n)]):
            warn(f"main(Args(...)) does not use {args.env_id}'s tuned {', '.join(skipped)}; ppomux.train(...) does")
        self.args = args
        self._algorithm_file = inspect.stack(0)[1].filename  # whoever holds the loop
        self._folder: RunFolder | None = None
        self._reporter: Reporter | None = None
        self._eval_envs: SocketVectorEnv | None = None
        self._whole = False  # the weights are between two updates, and so fit to be saved
        self._seconds: dict[str, float] = {}

    def __enter__(self) -> "Run":
        with contextlib.ExitStack() as self._exits:
            self._open()
            self._exits = self._exits.pop_all()
        return self

    def _open(self) -> None:
        args = self.args
        if args.connect is None:
            find_spec(args.env_id)
        if args.track:
            optional("wandb", "track")
        self.device = hardware.choose_device(args.device)
        hardware.confine(args.cpus, self._exits)
        self._watch = self._exits.enter_context(contextlib.closing(Watch(flags.parse_size(args.memory_limit))))
        self._start = Start(args, self._algorithm_file)
        self.step = self._start.step  # env steps so far, over all ranks
        if ranks.rank() == 0:
            self._folder = self._exits.enter_context(contextlib.closing(RunFolder(args)))
        search.complete(args, self._folder.path if self._folder else None, self._watch)
        self.envs = self._make_envs(args.num_envs, args.num_envs * ranks.rank(), "servers", args.env_options())
        if self._folder and args.eval_interval:
            self._open_eval_envs()
        # Each rank, and each resumption, gets noise and episodes of its own.
        *env_seeds, self._noise_seed = evaluation.seeds(args.num_envs + 1, args.seed, ranks.rank() + 1, self.step)
        self.envs.set_progress(min(1.0, self.step / args.total_timesteps))
        self._first = self.envs.reset(seed=env_seeds)
        self._start.wire(self.envs, self._first[1])
        self.episodes = Episodes(args.num_envs, self.envs.description.get("objectives", ()))
        hardware.make_way_for_servers(self._exits)
        torch.manual_seed(args.seed)  # the same on every rank, so all start with the same weights

    def begin(self, agent: Any, optimizer: torch.optim.Optimizer) -> tuple[Any, dict[str, Any]]:
        """Load what --resume or --init-from names, start the logs, and return the envs' first observations and info."""
        args = self.args
        self._agent, self._optimizer = agent, optimizer
        self._threads = args.threads or hardware.update_threads(agent)
        self._signature = origin.signature(agent, self.envs.single_observation_space)
        self._start.restore(agent, optimizer, self._signature)
        self.episodes.recent.extend(self._start.saved["recent_episodes"] if args.resume else ())
        action_mask(self._first[1], args.num_envs, agent.actions)  # refuses a mask that the agent could not follow
        torch.manual_seed(self._noise_seed)
        if self._folder:
            self._folder.record_setup(self.step, self._algorithm_file)
            self._reporter = Reporter(args, self._folder, agent, self._eval_envs, self._contents, self._exits)
        self._whole = True
        if self._reporter:
            with self._watch.holding():
                self._reporter.catch_up()
        self._began = (time.monotonic(), self.step)
        return self._first

    def unfinished(self) -> bool:
        with self._watch.holding():
            self._tick()
        self._watch.agree()
        return self.step < self.args.total_timesteps

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Time a rollout. A signal or a failure abandons it at once, and ends the run on every rank."""
        began, waited = time.monotonic(), self.envs.seconds_waited
        self.envs.set_progress(self.step / self.args.total_timesteps)
        with self._watch.holding():
            yield
        self._seconds["time/collecting"] = time.monotonic() - began
        self._seconds["time/waiting"] = self.envs.seconds_waited - waited
        self._watch.agree()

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
        if not all(map(math.isfinite, scalars.values())) or not checkpoint.finite(self._agent.state_dict()):
            raise PpomuxError(
                f"the loss is not finite after step {self.step:,}. The last checkpoint is from before that: "
                "resume it with a lower --learning-rate"
            )
        self.step += self.args.num_envs * self.args.num_steps * ranks.size()
        self._whole = True
        scalars = scalars | self.episodes.summarize() | self._seconds
        faults = self.envs.faults + (self._eval_envs.faults if self._eval_envs else 0)
        scalars["faults/total"] = sum(ranks.gather(faults))
        scalars["charts/SPS"] = (self.step - self._began[1]) / (time.monotonic() - self._began[0])
        if self._reporter:
            with self._watch.holding():
                self._reporter.report(self.step, scalars)

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, traceback: Any) -> bool:
        stopped = isinstance(error, Stop) and self._whole
        with self._exits:
            if self._reporter and self._whole:
                self._reporter.progress.close()
                self._reporter.saver.save(announce=f"{error}. " if stopped else "")
            if error and not stopped:
                raise error  # through the exits, so that they know that the run has failed
        return stopped

    @property
    def result(self) -> Result:
        latest = (self._reporter and self._reporter.evaluation) or {}
        return Result(
            folder=self._folder.path if self._folder else None,
            step=self.step,
            train_return=self.episodes.recent_means()[0] if self.episodes.recent else None,
            eval_return=latest.get("mean_return"),
            best_return=self._reporter.saver.best_return if self._reporter else None,
            metrics=latest.get("metrics", {}),
            signal=self._watch.signal,
        )

    def _make_envs(self, count: int, first_index: int, logs: str, options: dict[str, Any]) -> SocketVectorEnv:
        options |= {"first_index": first_index, "seed": self.args.seed, "on_tick": self._tick}
        log_dir = Path(self._folder.path, logs) if self._folder else None
        return self._exits.enter_context(make(self.args.env_id, count, log_dir=log_dir, **options))

    def _open_eval_envs(self) -> None:
        """Now, and not when they are first needed: if they cannot be had, that must not cost any training."""
        args, options = self.args, self.args.env_options()
        if robot_task(args.env_id):
            options |= {"physics": "exact", "connect": None}  # an official server has no room for a second robot
        try:
            count, first_index = min(EVAL_ENVS, args.eval_episodes), args.num_envs * ranks.size()
            self._eval_envs = self._make_envs(count, first_index, "servers/eval", options)
        except (ServerError, SimulatorError) as error:
            raise type(error)(
                f"{error}\nThat env is one of those for evaluations. If each instance needs a number of its own, "
                "use --env-index; if there can be no more of them, --eval-interval 0"
            ) from None

    def _tick(self) -> None:
        """Runs between iterations, and many times a second while any env is waited for."""
        self._watch.check()
        if self._reporter and self._whole:
            if self._watch.take_save_request():
                self._reporter.saver.save(announce="")
            self._reporter.saver.save_if_stale()

    def _contents(self) -> checkpoint.Checkpoint:
        return {
            "algorithm": self.args.algorithm,
            "origin": self._start.origin,
            "signature": self._signature,
            "args": plain(self.args, "args"),
            "step": self.step,
            "agent": self._agent.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "observation_space": space_to_json(self.envs.single_observation_space),
            "action_space": space_to_json(self.envs.single_action_space),
            "description": self.envs.description,
            "recent_episodes": list(self.episodes.recent),
        }


def _is_default(args: RunArgs, name: str) -> bool:
    return hasattr(args, name) and not args.chose(name)
