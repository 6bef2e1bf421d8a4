"""Playing whole episodes with a fixed policy, and judging by them."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ppomux.algos.support import checkpoint
from ppomux.algos.support.episodes import episode_metrics
from ppomux.algos.support.folder import RunFolder
from ppomux.algos.support.log import number, say, warn
from ppomux.envs import PpomuxError, ServerError, SocketVectorEnv, Task
from ppomux.envs.batches import take
from ppomux.envs.lineup import GAME, GAME_OVER, GAME_RETURN, OUTCOMES, SIDE
from ppomux.envs.opposed import Opponent, Policy
from ppomux.envs.trials import Episode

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
    envs move in lockstep, so a seed fixes the result. Where learners share a world, an episode is the whole world's.
    """
    wanted = [None] * episodes if isinstance(episodes, int) else episodes
    count = envs.num_envs // (team_size(envs) or 1)
    if team_size(envs):
        wanted = [{SIDE: n, **(options or {})} for n, options in enumerate(wanted)]
    plans = [wanted[env::count] for env in range(count)]
    max_steps = max_steps or (None if envs.max_episode_steps else MAX_STEPS)
    played: list[list[Episode]] = [[] for _ in plans]
    for finished in play(envs, policy, plans, seeds(count, seed), max_steps):
        for episode in finished:
            played[episode.env].append(episode)
    if envs.description.get("scores"):
        _finish_games(envs, policy, [episodes[-1] for episodes in played if episodes], max_steps)
    ordered = [played[n % count][n // count] for n in range(len(wanted))]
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
    If its worlds have episodes of their own, as PettingZoo's games do, each has one plan and one seed.
    """
    if team_size(envs):
        yield from _play_games(envs, policy, plans, seeds, max_steps)
        return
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


def team_size(envs: SocketVectorEnv) -> int:
    """How many envs a world has, if it has episodes of its own, and else 0."""
    lineup = envs.description.get("lineup", {})
    return lineup["home"] if lineup.get("agents") else 0


def _play_games(
    envs: SocketVectorEnv,
    policy: Policy,
    plans: Sequence[Sequence[Options]],
    seeds: Sequence[int | None],
    max_steps: int | None,
) -> Iterator[list[Episode]]:
    """A game's return is the mean of its home agents', and its length is the longest of theirs."""
    size, done, cuts = team_size(envs), [0] * len(plans), [0] * len(plans)
    totals, lengths = np.zeros((len(plans), size)), np.zeros((len(plans), size), int)

    def begin(worlds: Sequence[int], seeds: Sequence[int | None] = (None,) * len(plans)) -> None:
        starts = {w: (seeds[w], dict(plans[w][done[w]] or {})) for w in worlds if done[w] < len(plans[w])}
        envs.start({world * size + seat: start for world, start in starts.items() for seat in range(size)})
        totals[worlds] = lengths[worlds] = 0

    begin(list(range(len(plans))), seeds)
    while sum(done) < sum(map(len, plans)):
        observations, rewards, _, _, info = envs.recv(envs.num_envs)
        ids, nobody = info["env_id"], np.zeros(len(rewards), bool)
        info["episode_start"], worlds = info.get(f"_{GAME}", nobody), ids // size
        totals.flat[ids] += rewards
        lengths.flat[ids] += ~info["episode_start"]
        last_rows = {int(worlds[row]): int(row) for row in np.flatnonzero(info.get(f"_{GAME_OVER}", nobody))}
        faulted = set(worlds[info.get("fault", nobody)].tolist())
        over = sorted({*last_rows, *faulted, *worlds[lengths.flat[ids] == max_steps].tolist()})
        finished = []
        for world in over:
            cuts[world] = (cuts[world] + 1) * (world in faulted)
            if cuts[world] == MAX_CUT_EPISODES:
                raise ServerError(f"faults cut {MAX_CUT_EPISODES} games in a row short in world {world}")
            if not cuts[world]:
                episode = Episode(world, float(totals[world].mean()), int(lengths[world].max()), {})
                if (row := last_rows.get(world)) is not None:
                    total = float(info[GAME_RETURN][row]) if GAME_RETURN in info else episode.total
                    episode = Episode(
                        world, total, episode.length, episode_metrics(info, row), int(info[GAME_OVER][row])
                    )
                finished.append(episode)
                done[world] += 1
        yield finished
        if over:
            begin(over)
        if (going := ~np.isin(worlds, over)).any():
            envs.send(take(policy(observations, info), going), ids[going])


def against(
    envs: Any, opponent: Opponent, policy: Policy, episodes: int, seed: int, max_steps: int | None
) -> list[Episode]:
    """`evaluate`, in an `Opposed` env. A game that is cut at `max_steps` is a draw."""
    envs.choose = lambda: opponent
    played, envs.results = evaluate(envs, policy, episodes, seed, max_steps), []
    return [episode._replace(metrics={"win": 0.0, "draw": 1.0, "loss": 0.0} | episode.metrics) for episode in played]


def scores(episodes: Sequence[Episode]) -> list[float]:
    return [episode.metrics["win"] + episode.metrics["draw"] / 2 for episode in episodes]


def tally(episodes: Sequence[Episode], sides: int) -> dict[str, Any]:
    """Wins, draws and losses, and the score with its 95% interval.

    The interval is Wilson's, which holds even with no loss at all. Where nothing varied from game to game, each side's
    games count as one.
    """
    games = {episode.game for episode in episodes}
    count = len(games) if None not in games and len(games) <= sides else len(episodes)
    score, z = float(np.mean(scores(episodes))), 1.96
    margin = z * math.sqrt(score * (1 - score) / count + (z / count / 2) ** 2)
    interval = [(score + z * z / count / 2 + sign * margin) / (1 + z * z / count) for sign in (-1, 1)]
    counts = [int(sum(episode.metrics[name] for episode in episodes)) for name in OUTCOMES]
    named = dict(zip(("wins", "draws", "losses"), counts, strict=True))
    return named | {"score": score, "score_ci95": np.clip(interval, 0, 1).tolist(), "independent_games": count}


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
        self.ahead, self.tries, self._rating = False, 0, record.get("rating")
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

    def challenge(self, step: int, returns: list[float], rating: float | None = None) -> bool:
        """Take in an evaluation. Return whether it is the best so far.

        In self-play, fixed opponents soon cannot tell two policies apart. The rating then decides.
        """
        self.tries += 1
        won = not self.returns or bool(np.mean(returns) >= np.mean(self.returns))
        if self.returns and rating is not None and self._rating is not None:
            ahead, behind = (returns, self.returns) if won else (self.returns, returns)
            won = won if clearly_better(ahead, behind, 1) else rating >= self._rating
        if won:
            self.step, self.returns, self._rating = step, returns, rating
        self.mean, self.ahead = float(np.mean(self.returns)), clearly_better(self.returns, returns, self.tries)
        return won

    def record(self) -> dict[str, Any] | None:
        record = {"step": self.step, "ahead": self.ahead, "tries": self.tries, "rating": self._rating}
        return None if self.step is None else record
