"""A run from its start to its end: all that surrounds an algorithm's loop."""

import contextlib
import copy
import dataclasses
import math
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from ppomux.algos.support import agent as agents
from ppomux.algos.support import checkpoint, evaluation, growth, hardware, insight, opponents, ranks, settings, wiring
from ppomux.algos.support.board import Board
from ppomux.algos.support.curves import read_curves
from ppomux.algos.support.episodes import Episodes
from ppomux.algos.support.evaluation import Best
from ppomux.algos.support.flags import flag
from ppomux.algos.support.folder import RunFolder
from ppomux.algos.support.log import Progress, number, say, warn
from ppomux.algos.support.options import RunArgs
from ppomux.algos.support.spaces import action_mask
from ppomux.algos.support.stopping import Stop, Watch
from ppomux.envs import PpomuxError, ServerError, SimulatorError, Skill, SocketVectorEnv
from ppomux.envs.driver import CRITIC_INPUTS
from ppomux.envs.factory import make_task
from ppomux.envs.lineup import OUTCOMES
from ppomux.envs.literals import parse_size
from ppomux.envs.opposed import Opposed
from ppomux.envs.registry import find_spec, robot_task
from ppomux.envs.spaces_json import space_to_json
from ppomux.envs.trials import Episode
from ppomux.net.errors import optional

EVAL_ENVS = 4
SAVE_SECONDS = 30.0  # last.pt is saved this often, so a SIGKILL costs at most this and one iteration
_ONE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class Result:
    """How a run ended. Under torchrun, the ranks above 0 have no folder and no evaluations."""

    folder: Path | None
    step: int
    train_return: float | None  # the mean of the last 100 training episodes
    eval_return: float | None  # of the last evaluation
    best_return: float | None  # of the evaluation that best.pt holds
    metrics: dict[str, float]  # of the last evaluation
    signal: int | None  # the signal that stopped the run, if one did


class Run:
    """A context that starts the envs and the run folder, and on leaving saves and stops them.

    Under torchrun every rank has one. They stop together, and only rank 0 has a folder, evaluates and writes.
    """

    _old_places: np.ndarray | None  # of the inputs of --init-from's weights, if the observation has grown since
    _judges: opponents.Fixed  # the opponents in evaluations, if the run has a league

    def __init__(self, args: RunArgs) -> None:
        self.args = args
        self._algorithm_file = sys._getframe(1).f_code.co_filename  # the caller's file, which holds the loop
        self._folder: RunFolder | None = None
        self._eval_envs: SocketVectorEnv | None = None
        self._animator: insight.Animator | None = None
        self._best: Best | None = None
        self._league: opponents.League | None = None
        self._evaluation: dict[str, Any] = {}  # the latest
        self._whole = False  # the weights are between two updates, and so fit to be saved
        self._seconds: dict[str, float] = {}

    def __enter__(self) -> "Run":
        with contextlib.ExitStack() as self._exits:
            self._borrow_the_process()
            self._read_earlier_run()
            if ranks.rank() == 0:
                self._folder = self._exits.enter_context(contextlib.closing(RunFolder(self.args)))
                if not self.args.resume:  # before the servers start, whose own trouble would hide a full disk
                    self._folder.write_json("args", settings.to_store(self.args))
            self._open_envs()
            hardware.make_way_for_servers(self._exits)
            torch.manual_seed(self.args.seed)  # the same on every rank, so all start with the same weights
            self._exits = self._exits.pop_all()
        return self

    def begin(self, agent: Any, optimizer: torch.optim.Optimizer) -> tuple[Any, dict[str, Any]]:
        """Load what --resume or --init-from names, start the logs, and return the envs' first observations and info."""
        args = self.args
        self._agent, self._optimizer = agent, optimizer
        self._threads = hardware.UpdateThreads(agent, args.threads or int(getattr(args, "lockstep", False)))
        self._signature = agents.signature(agent, self.envs.single_observation_space)
        self._restore()
        action_mask(self._first[1], args.num_envs, agent.actions)  # refuses a mask that the agent could not follow
        if self._league:
            self._league.begin(agent, self.step, self._saved if args.resume else {})
        torch.manual_seed(self._noise_seed)
        if self._folder:
            self._start_logs(self._folder)
        self._whole = True
        if self._eval_envs and self.step:  # make up for an evaluation that a stop cut short
            with self._watch.holding():
                if self._due(args.eval_interval, self._evaluated_at) or self.step >= args.total_timesteps:
                    self._evaluate()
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
        with self._threads:
            yield
        self._seconds["time/updating"] = time.monotonic() - began

    def report(self, scalars: dict[str, float], batch: Mapping[str, torch.Tensor] | None = None) -> None:
        """End an iteration: count its steps, log, and evaluate and save where that is due.

        `batch` has the rollout's "actions" and "advantages", with a row for each transition.
        """
        args, before = self.args, self.step
        if not all(map(math.isfinite, scalars.values())) or not checkpoint.finite(self._agent.state_dict()):
            raise PpomuxError(
                f"the loss is not finite after step {self.step:,}. The last checkpoint is from before that: "
                "resume it with a lower --learning-rate"
            )
        self.step += args.num_envs * args.num_steps * ranks.size()
        self._whole = True
        scalars = scalars | self.episodes.summarize() | self._seconds | insight.noise(self._agent)
        scalars |= {f"losses/{kl}": limit for kl in ("desired_kl", "target_kl") if (limit := getattr(args, kl, None))}
        scalars |= self._league.report(self.step) if self._league else {}
        histograms = {}
        if batch is not None:
            scalars |= insight.at_bounds(self._agent, batch["actions"])
            if self._due(math.ceil(args.total_timesteps / insight.HISTOGRAMS), before):
                histograms = insight.distributions(self._agent, batch)
        faults = self.envs.faults + (self._eval_envs.faults if self._eval_envs else 0)
        scalars["faults/total"] = sum(ranks.gather(faults))
        scalars["charts/SPS"] = speed = (self.step - self._began[1]) / (time.monotonic() - self._began[0])
        if self._best:
            with self._watch.holding():
                self._best.weights_changed()
                self._board.add(self.step, scalars)
                self._board.add_histograms(self.step, histograms)
                self._progress.show(self.step, _progress_line(self.step, scalars), speed)
                if self._due(args.checkpoint_interval, before):
                    self._save(numbered=self.step)
                if self._eval_envs and (self._due(args.eval_interval, before) or self.step >= args.total_timesteps):
                    self._evaluate()

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, traceback: Any) -> bool:
        stopped, self._watch.ending = isinstance(error, Stop) and self._whole, True
        with self._exits:
            if self._best and self._whole:
                self._progress.close()
                self._save(announce=f"{error}. " if stopped else "")
                finals = {f"Final/{n}": getattr(self.result, n) for n in ("eval_return", "best_return", "train_return")}
                self._board.add(self.step, {tag: value for tag, value in finals.items() if value is not None})
            if error and not stopped:
                raise error  # through the exits, so that they know that the run has failed
        return stopped

    @property
    def result(self) -> Result:
        return Result(
            folder=self._folder.path if self._folder else None,
            step=self.step,
            train_return=self.episodes.recent_means()[0] if self.episodes.recent else None,
            eval_return=self._evaluation.get("mean_return"),
            best_return=self._best.mean if self._best else None,
            metrics=self._evaluation.get("metrics", {}),
            signal=self._watch.signal,
        )

    # Starting

    def _borrow_the_process(self) -> None:
        """Take the flags, torch's generator, the cores and the signals, each to be given back as it was."""
        args, exits = self.args, self._exits
        if not _ONE_AT_A_TIME.acquire(blocking=False):
            raise PpomuxError("two runs in one process would share torch's random numbers: give each a process")
        exits.callback(_ONE_AT_A_TIME.release)
        exits.callback(vars(args).update, vars(args) | {"sources": args.sources})
        if args.sources is None:  # built by hand, and so still without the tuned and the saved values
            vars(args).update(vars(settings.resolve(type(args), settings.given_to(args))))
        if args.connect is None:
            find_spec(args.env_id)
        if args.track:
            optional("wandb", "track")
        self.device = hardware.choose_device(args.device)
        exits.enter_context(
            torch.random.fork_rng(range(torch.cuda.device_count() if self.device.type == "cuda" else 0))
        )
        hardware.confine(args.cpus, exits)
        self._watch = exits.enter_context(contextlib.closing(Watch(parse_size(args.memory_limit))))

    def _read_earlier_run(self) -> None:
        args = self.args
        self._origin = agents.origin(self._algorithm_file, args.algorithm)
        self._saved = saved = checkpoint.to_start_from(args.resume, args.init_from)
        self.step: int = saved["step"] if args.resume else 0  # env steps so far, over all ranks
        if args.resume:
            agents.check_origin(saved, self._origin)
        now = settings.to_store(args)
        fixed_by_resume = ("init_log_std", "optimizer") if args.resume else ()
        for name in (*settings.NETWORK, *fixed_by_resume) if saved else ():
            if name in now and now[name] != (before := saved["args"].get(name, now[name])):
                if name == "norm_obs" and before:  # switching it off only holds the statistics where they are
                    continue
                advice = "use --init-from" if name in fixed_by_resume else "start a new run"
                shown = " ".join(map(str, before)) if isinstance(before, tuple) else before
                raise PpomuxError(
                    f"{saved['path']} began with {flag(name)} {shown}, and to change that you must {advice}"
                )

    def _open_envs(self) -> None:
        args, saved = self.args, self._saved
        self.envs = self._make_envs(args.num_envs, args.num_envs * ranks.rank(), "servers")
        args.num_envs = self.envs.num_envs  # a game rounds it up to whole worlds
        if saved:
            self._old_places = None if args.resume else growth.old_places(saved, self.envs)
            observed = self.envs.single_observation_space if self._old_places is None else checkpoint.spaces(saved)[0]
            checkpoint.check_spaces(saved, args.env_id, observed, self.envs.single_action_space)
        elif wrappers := self.envs.description.get("running_statistics"):
            raise PpomuxError(
                f"the wrapper {wrappers[0]} keeps statistics that no checkpoint or export would have: leave it out, "
                "as ppomux standardises observations and rewards itself"
            )
        task = robot_task(args.env_id)
        if task and task.searched and task.searched not in args.env_options()["env_kwargs"]:
            self._search(task)
        if task and issubclass(task, Skill):
            self.envs.description["fingerprint"] = make_task(task, 1, args.env_options()["env_kwargs"]).fingerprint()
        if self._folder and args.eval_interval:
            self._open_eval_envs()
        # Each rank, and each resumption, gets noise and episodes of its own.
        *self._env_seeds, self._noise_seed = evaluation.seeds(args.num_envs + 1, args.seed, ranks.rank() + 1, self.step)
        self.envs.set_progress(min(1.0, self.step / args.total_timesteps))
        if isinstance(self.envs, Opposed):
            self._league = opponents.League(self.envs, args, self._algorithm_file, self._noise_seed)
        self._first = self.envs.reset(seed=self._env_seeds)
        self.envs.description[wiring.KEY] = dataclasses.asdict(self._wiring())
        self.episodes = Episodes(args.num_envs, self.envs.description.get("objectives", ()))

    def _make_envs(self, count: int, first_index: int, logs: str, **options: Any) -> SocketVectorEnv:
        options |= {"first_index": first_index, "seed": self.args.seed, "on_tick": self._tick}
        options["opposed"] = self.args.self_play or bool(self.args.opponent)
        options["log_dir"] = self._folder.path / logs if self._folder else None
        return self._exits.enter_context(self.args.make(count, inherited=checkpoint.knows_env(self._saved), **options))

    def _search(self, task: Any) -> None:
        """What the search finds joins the run's --env-kwargs, which every checkpoint and export carries."""
        args, found = self.args, None
        with self._watch.holding(), self.envs:
            found = evaluation.search(task, self.envs, args.seed) if self._folder else None
        self._watch.agree()
        args.env_kwargs = (*args.env_kwargs, f"{task.searched}={ranks.gather(found)[0]!r}")
        if self._folder:
            self._folder.write_json("args", settings.to_store(args))
            self._folder.worth_keeping = True
        self.envs = self._make_envs(args.num_envs, args.num_envs * ranks.rank(), "servers")

    def _open_eval_envs(self) -> None:
        """They open at the start, so that a failure to open them does not end the run after hours of training."""
        args = self.args
        # Robots get local servers even under --connect, as an official server there would take no second env.
        own = {"physics": "exact"} | ({"connect": None} if robot_task(args.env_id) else {})
        try:
            team = evaluation.team_size(self.envs) or 1
            count, first_index = team * min(EVAL_ENVS, args.eval_episodes), args.num_envs * ranks.size()
            self._eval_envs = self._make_envs(count, first_index, "servers/eval", **own)
        except (ServerError, SimulatorError) as error:
            raise type(error)(
                f"{error}\nThat env is one of those for evaluations. If each instance needs a number of its own, "
                "use --env-index; if there can be no more of them, --eval-interval 0"
            ) from None
        self._eval_envs.set_progress(1.0)
        if isinstance(self._eval_envs, Opposed):
            names = args.eval_opponent or args.opponent or [opponents.RANDOM]
            self._judges = opponents.Fixed(names, self._eval_envs, self._algorithm_file)
        if args.animate and self._eval_envs.can_draw:
            own |= {"render_mode": "rgb_array"} | ({"server": "fast"} if own else {})

            def make_env() -> SocketVectorEnv:
                envs = self._make_envs(1, first_index + count, "servers/animation", **own)
                if isinstance(envs, Opposed):
                    envs.choose = lambda: self._judges.fresh(args.seed)[0]
                return envs

            self._animator = insight.Animator(make_env)

    def _wiring(self) -> wiring.Wiring:
        """Old weights keep theirs. Only a critic that starts afresh can take other inputs."""
        args, info = self.args, self._first[1]
        extra = math.prod(info[CRITIC_INPUTS].shape[1:]) if CRITIC_INPUTS in info else 0
        if self._saved:
            kept = wiring.Wiring.of(self._saved["description"])
            return kept if args.resume else dataclasses.replace(kept, critic_inputs=extra)
        objectives = len(self.envs.description.get("objectives", ()))
        recorded = args.scale_actions, getattr(args, "norm_obs", True), getattr(args, "critic_norm", False)
        lineup = self.envs.description.get("lineup", {})
        several = lineup and lineup["home"] * lineup["sides"] > 1 and not lineup["anonymous"]
        named = len(lineup["agents"]) if several and args.agent_ids else 0
        return wiring.Wiring(extra, objectives if objectives > 1 else 0, named, *recorded)

    def _restore(self) -> None:
        args, saved, agent = self.args, self._saved, self._agent
        if args.resume:
            agents.restore_weights(agent, saved)
            agents.check_signature(self._signature, saved)
            self._optimizer.load_state_dict(saved["optimizer"])
            self.episodes.recent.extend(saved["recent_episodes"])
        elif saved:
            new_critic = wiring.Wiring.of(saved["description"]) != wiring.Wiring.of(self.envs.description)
            fresh = [*["log_std"] * (not settings.keeps_noise(args)), *["critic"] * new_critic]
            if (places := self._old_places) is not None:
                size = gym.spaces.flatdim(self.envs.single_observation_space)
                saved = saved | {"agent": growth.widened(saved["agent"], agent, places, size), "signature": None}
            agents.restore_weights(agent, saved, but=fresh)
            if places is not None and getattr(args, "norm_obs", True):
                growth.measure(agent, self.envs, self._first, places)
                self._first = self.envs.reset(seed=self._env_seeds)
            try:
                agents.check_signature(self._signature, saved)
            except PpomuxError:  # old weights in a changed network may be just what the user wants
                warn(f"this network does not compute what the one that trained {saved['path']} did")
            if new_critic:
                warn("the critic starts afresh, as this env gives it other inputs")
        if ranks.size() > 1:  # hosts may differ in how they round the same initialisation
            agent.load_state_dict(ranks.gather({name: t.cpu() for name, t in agent.state_dict().items()})[0])

    def _start_logs(self, folder: RunFolder) -> None:
        args = self.args
        folder.record_setup(self.step, settings.to_store(args), self._algorithm_file)
        self._board = self._exits.enter_context(Board(folder.path, self.step, args))
        earlier = read_curves(folder.path).get("eval/episodic_return") if args.resume and self._eval_envs else None
        self._evaluated_at = earlier[-1].step if earlier else 0
        self._best = Best(folder, self._saved if args.resume else {})
        self._save()
        say(settings.describe(args))
        if self._saved:
            say(f"Starting from {checkpoint.describe(self._saved)}.")
        say(f"Run folder: {folder.path}")
        if self.step >= args.total_timesteps:
            say(f"This run has done its {args.total_timesteps:,} steps: raise --total-timesteps to go on.")
        self._progress = self._exits.enter_context(Progress(self.step, args.total_timesteps))

    # Evaluating and saving

    def _tick(self) -> None:
        """Runs between iterations, and many times a second while any env is waited for."""
        self._watch.check()
        if self._best and self._whole:
            if self._watch.take_save_request():
                self._save(announce="")
            elif time.monotonic() - self._saved_at > SAVE_SECONDS:
                self._save()

    def _due(self, interval: int, since: int) -> bool:
        return bool(interval) and self.step // interval > since // interval

    def _play(self, agent: Any) -> tuple[list[Episode], list[float], dict[str, float]]:
        """An evaluation's episodes, the figure of each that chooses best.pt, and the win rate against each opponent."""
        assert self._eval_envs
        args, envs, wins = self.args, self._eval_envs, {}
        how = agents.AgentPolicy(agent), args.eval_episodes, args.seed, args.eval_max_steps
        episodes = [] if self._league else evaluation.evaluate(envs, *how)
        for place, judge in enumerate(self._judges.fresh(args.seed) if self._league else ()):
            episodes += (games := evaluation.against(envs, judge, *how))
            wins[f"{opponents.label(place, judge)}/win_rate"] = float(np.mean([game.metrics["win"] for game in games]))
        rivals = self._league and not args.agents  # the others of --agents may as well be partners
        return episodes, evaluation.scores(episodes) if rivals else [episode.total for episode in episodes], wins

    def _evaluate(self) -> None:
        assert self._folder and self._best
        args, began = self.args, time.monotonic()
        if weights := self._best.to_judge_again():
            agents.restore_weights(earlier := copy.deepcopy(self._agent), weights)
            self._best.returns = self._play(earlier)[1]
        episodes, figures, wins = self._play(self._agent)
        self._evaluation = summary = evaluation.summarize(episodes)
        mean, length = summary["mean_return"], summary["mean_length"]
        rating = self._league.rating if self._league and args.self_play else None
        self._save(best=(best := self._best.challenge(self.step, figures, rating)))
        if self._evaluated_at != self.step:
            self._evaluated_at, row = self.step, {name: summary[name] or 0 for name in summary if name != "metrics"}
            self._folder.add_evaluation({"step": self.step, **row})
            metrics = {f"metric_{n}" if n.startswith("episodic_") else n: v for n, v in summary["metrics"].items()}
            metrics |= {f"episodic_{n}": summary[n] for n in ("min_return", "max_return")}
            metrics |= {"episodic_return": mean, "episodic_length": length} | wins
            scalars = {f"eval/{name}": value for name, value in metrics.items()}
            self._board.add(self.step, scalars | {"time/evaluating": time.monotonic() - began})
        shares = "".join(f", {name} {summary['metrics'][name]:.0%}" for name in OUTCOMES if wins)
        say(f"Evaluation at step {self.step:,}: return {number(mean)}, length {length:.0f}{shares}" + best * ", best")
        last = self.step >= args.total_timesteps
        if last and not self._league and (advice := evaluation.needs_noise(summary, self.episodes.recent)):
            say(advice)
        reached = args.stop_at_return is not None and mean >= args.stop_at_return
        if self._animator:
            began, last = time.monotonic(), reached or last
            if animation := self._animator.record(agents.AgentPolicy(self._agent), args.seed, last=last):
                self._board.add_animation(self.step, "eval/episode", *animation)
                self._board.add(self.step, {"time/animating": time.monotonic() - began})
        if reached:
            raise Stop(f"Reached --stop-at-return {args.stop_at_return:g}")

    def _save(self, *, best: bool = False, numbered: int | None = None, announce: str | None = None) -> None:
        """Write `last.pt`, and the other copies that are asked for. `announce` begins a line that says so."""
        assert self._folder and self._best
        contents = {
            "algorithm": self.args.algorithm,
            "origin": self._origin,
            "signature": self._signature,
            "args": settings.to_store(self.args),
            "step": self.step,
            "agent": self._agent.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "observation_space": space_to_json(self.envs.single_observation_space),
            "action_space": space_to_json(self.envs.single_action_space),
            "description": self.envs.description,
            "recent_episodes": list(self.episodes.recent),
            "best_return": self._best.mean,
            "best": self._best.record(),
            "league": self._league and self._league.state(),
        }
        self._saved_at = time.monotonic()
        self._folder.save(checkpoint.serialize(contents), best=best, numbered=numbered)
        if announce is not None:
            say(f"{announce}Saved {self._folder.path / 'last.pt'} at step {self.step:,}.")


def _progress_line(step: int, scalars: dict[str, float]) -> str:
    line = f"step {step:,}  {scalars['charts/SPS']:,.0f} steps/s"
    if "self_play/rating" in scalars:
        return (
            f"{line}  rating {scalars['self_play/rating']:.0f}  length {scalars.get('charts/length_last_100', 0):.0f}"
        )
    if "charts/return_last_100" in scalars:
        total, length = scalars["charts/return_last_100"], scalars["charts/length_last_100"]
        return f"{line}  return {number(total)}  length {length:.0f}"
    return f"{line}  reward {number(scalars.get('charts/reward_per_step', np.nan))} per step"
