"""Playing whole episodes with a fixed policy, and judging by them."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ppomux.algos.support import checkpoint
from ppomux.algos.support.episodes import episode_metrics
from ppomux.algos.support.folder import RunFolder
from ppomux.algos.support.log import number, say, warn
from ppomux.envs import PpomuxError, ServerError, SocketVectorEnv, Task
from ppomux.envs.batches import take
from ppomux.envs.trials import Episode

# A batch of observations and its info → a batch of actions. The info has `env_id` and `episode_start`.
Policy = Callable[[Any, dict[str, Any]], Any]
Options = Mapping[str, Any] | None  # a reset's options
MAX_CUT_EPISODES = 10  # the most episodes in a row that faults may cut short in one env
MAX_STEPS = 10_000  # the longest episode in an env that has no time limit of its own
MAX_LIVES = 20  # further episodes that an evaluation plays to reach the end of a game
SEARCH_REPORT_SECONDS = 10


def seeds(count: int, *entropy: int) -> list[int]:
    """A seed per env. Unlike `seed + i`, neighbouring seeds share none."""
    return np.random.SeedSequence(entropy).generate_state(count).tolist()


def evaluate(
    envs: SocketVectorEnv, policy: Policy, episodes: int | Sequence[Options], seed: int, max_steps: int | None = None
) -> list[Episode]:
    """Play so many episodes, or one for each set of reset options, and return them in that order.

    They are shared out among the envs beforehand, as taking the first ones to finish would favour short episodes. The
    envs move in lockstep, so a seed fixes the result.
    """
    wanted = [None] * episodes if isinstance(episodes, int) else episodes
    plans = [wanted[env :: envs.num_envs] for env in range(envs.num_envs)]
    max_steps = max_steps or (None if envs.max_episode_steps else MAX_STEPS)
    played: list[list[Episode]] = [[] for _ in plans]
    for finished in play(envs, policy, plans, seeds(envs.num_envs, seed), max_steps):
        for episode in finished:
            played[episode.env].append(episode)
    if envs.description.get("scores"):
        _finish_games(envs, policy, [episodes[-1] for episodes in played if episodes], max_steps)
    ordered = [played[n % envs.num_envs][n // envs.num_envs] for n in range(len(wanted))]
    if max_steps and (cut := sum(episode.length == max_steps for episode in ordered)):
        warn(f"{cut} of {len(ordered)} episodes were cut at {max_steps:,} steps (see --eval-max-steps)")
    return ordered


def _finish_games(envs: SocketVectorEnv, policy: Policy, last: Sequence[Episode], max_steps: int | None) -> None:
    """Where an episode is one life of a game, play the other lives too, and give the last episode the game's score."""
    for _ in range(MAX_LIVES):
        waiting = {e.env: e for e in last if "score" not in e.metrics and e.length != max_steps}
        plans = [[None] * (env in waiting) for env in range(envs.num_envs)]
        for finished in play(envs, policy, plans, [None] * envs.num_envs, max_steps):
            for episode in (episode for episode in finished if "score" in episode.metrics):
                waiting[episode.env].metrics["score"] = episode.metrics["score"]


def play(
    envs: SocketVectorEnv,
    policy: Policy,
    plans: Sequence[Sequence[Options]],
    seeds: Sequence[int | None],
    max_steps: int | None = None,
) -> Iterator[list[Episode]]:
    """Play each env's planned episodes. Yield, at every step, those that ended.

    An episode that a server's fault cuts short is played again. Envs that share a world all play on to the end.
    """
    count = envs.num_envs
    totals, (lengths, cuts, done) = np.zeros(count), np.zeros((3, count), int)
    left = np.array([len(plan) for plan in plans])
    starting = np.ones(count, bool)  # the env is resetting, and not stepping

    def reset(ids: np.ndarray, seeds: Sequence[int | None] = (None,) * count) -> None:
        ids = ids[(left[ids] > 0) | envs.coupled]
        envs.start(
            {env: (seeds[env], dict((plans[env][done[env]] if left[env] else None) or {})) for env in ids.tolist()}
        )
        totals[ids], lengths[ids], starting[ids] = 0, 0, True

    reset(np.arange(count), seeds)
    while left.any():
        observations, rewards, terminated, truncated, info = envs.recv(count)
        ids = info["env_id"]
        info["episode_start"], starting[ids] = starting[ids], False
        totals[ids] += rewards
        lengths[ids] += ~info["episode_start"]
        ended = terminated | truncated | (lengths[ids] == max_steps)
        finished = []
        for row, env in zip(ended.nonzero()[0].tolist(), ids[ended].tolist(), strict=True):
            if "fault" in info and info["fault"][row]:
                cuts[env] += 1
                if cuts[env] == MAX_CUT_EPISODES:
                    raise ServerError(f"faults cut {MAX_CUT_EPISODES} episodes in a row short in env {env}")
            elif left[env]:
                finished.append(Episode(env, float(totals[env]), int(lengths[env]), _metrics(envs, info, row)))
                left[env], done[env], cuts[env] = left[env] - 1, done[env] + 1, 0
        yield finished
        if not ended.all():
            envs.send(take(policy(observations, info), ~ended), ids[~ended])
        if ended.any():
            reset(ids[ended])
    envs.settle()


def _metrics(envs: SocketVectorEnv, info: dict[str, Any], row: int) -> dict[str, float]:
    metrics, objectives = episode_metrics(info, row), envs.description.get("objectives", ())
    if objectives and "success" in metrics and "objective" in info:
        metrics[f"success_{objectives[int(info['objective'][row])]}"] = metrics["success"]
    return metrics


def summarize(episodes: Sequence[Episode]) -> dict[str, Any]:
    """The mean return with its 95% confidence interval (Student's t; None for one episode), and the other means."""
    totals = np.array([episode.total for episode in episodes])
    names = sorted({name for episode in episodes for name in episode.metrics})
    return {
        "episodes": len(episodes),
        "mean_return": float(totals.mean()),
        "ci95": half_width(totals),
        "min_return": float(totals.min()),
        "max_return": float(totals.max()),
        "mean_length": float(np.mean([episode.length for episode in episodes])),
        "metrics": {name: float(np.mean([e.metrics[name] for e in episodes if name in e.metrics])) for name in names},
    }


def half_width(values: Sequence[float] | np.ndarray, confidence: float = 0.95) -> float | None:
    """Half the width of the confidence interval of the values' mean, by Student's t. One value has none."""
    from scipy.special import stdtrit  # slow to import, and not needed before the first evaluation

    if len(values) < 2:
        return None
    return float(stdtrit(len(values) - 1, (1 + confidence) / 2) * np.std(values, ddof=1) / np.sqrt(len(values)))


def clearly_better(first: Sequence[float], second: Sequence[float], tries: int) -> bool:
    """Whether the first returns beat the second, which had the same seeds, by more than luck would explain.

    The first were the best of so many `tries`, each of which was a chance to be lucky.
    """
    gains = np.subtract(first, second)
    margin = half_width(gains, 1 - 0.05 / tries)
    return margin is not None and bool(gains.mean() > margin)


def search(task: type[Task], envs: SocketVectorEnv, seed: int) -> Any:
    """Let a task find one of its arguments before training, as the get-up does its motion."""
    rng, steps, report_at = np.random.default_rng(seed), 0, 0.0
    envs.set_progress(0.0)

    def idle(observations: np.ndarray, info: dict[str, Any]) -> np.ndarray:
        return np.zeros((len(observations), task.action_size))

    def play_all(resets: Sequence[Mapping[str, Any]]) -> list[Episode]:
        nonlocal steps, report_at
        episodes = evaluate(envs, idle, resets, int(rng.integers(2**32)))
        steps += sum(episode.length for episode in episodes)
        if time.monotonic() > report_at:
            report_at, returns = time.monotonic() + SEARCH_REPORT_SECONDS, [episode.total for episode in episodes]
            scores = f"return {number(float(np.mean(returns)))}  best {number(max(returns))}"
            say(f"search for {task.searched}: step {steps:,}  {scores}")
        return episodes

    return task.search(play_all, rng)


def needs_noise(summary: Mapping[str, Any], training_episodes: Sequence[tuple[float, float]]) -> str | None:
    """A line of advice if a policy does clearly worse without its noise than it did in training."""
    returns = [total for total, _ in training_episodes]
    if len(returns) < 10 or summary["mean_return"] + (summary["ci95"] or 0) >= np.quantile(returns, 0.1):
        return None
    return (
        f"Training episodes returned {number(float(np.mean(returns)))}, so this policy may need its noise: "
        "try --sample with eval and play, or sample=True with ppomux.load."
    )


class Best:
    """A run's best evaluation so far, whose weights are in best.pt, and whether it is clearly ahead of the latest."""

    def __init__(self, folder: RunFolder, resumed: checkpoint.Checkpoint) -> None:
        record, path = resumed.get("best") or {"step": -1}, folder.path / "best.pt"
        self.step: int | None = None
        self.mean: float | None = None
        self.ahead, self.tries = False, 0
        self.returns: list[float] = []  # the best evaluation's, which a resumed run has to measure again
        self._weights: checkpoint.Checkpoint = {}
        with contextlib.suppress(PpomuxError):  # there is none, or a damaged one
            saved = checkpoint.load(path)
            if record["step"] in (None, saved["step"]) and saved["step"] <= resumed["step"]:
                self._weights, self.step, self.mean = saved, saved["step"], resumed["best_return"]
                self.ahead, self.tries = record["ahead"], record.get("tries", 1)
        if self.step is None and path.exists():  # it is from a history that a rollback has left
            folder.set_aside(path.name)

    def to_judge_again(self) -> checkpoint.Checkpoint:
        """After a resume the reward or the env may have changed, so best.pt must be evaluated anew."""
        return {} if self.returns else self._weights

    def weights_changed(self) -> None:
        self.ahead &= bool(self.returns)

    def challenge(self, step: int, returns: list[float]) -> bool:
        """Take in an evaluation. Return whether it is the best so far."""
        self.tries += 1
        if won := not self.returns or bool(np.mean(returns) >= np.mean(self.returns)):
            self.step, self.returns = step, returns
        self.mean, self.ahead = float(np.mean(self.returns)), clearly_better(self.returns, returns, self.tries)
        return won

    def record(self) -> dict[str, Any] | None:
        return None if self.step is None else {"step": self.step, "ahead": self.ahead, "tries": self.tries}
