"""Playing whole episodes with a fixed policy, and summing them up."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ppomux.algos.support.console import warn
from ppomux.algos.support.episodes import episode_metrics
from ppomux.envs import ServerError, SocketVectorEnv
from ppomux.envs.batches import take
from ppomux.envs.trials import Episode

# A batch of observations and its info → a batch of actions. The info has `env_id` and `episode_start`.
Policy = Callable[[Any, dict[str, Any]], Any]
Options = Mapping[str, Any] | None  # of a reset
MAX_CUT_EPISODES = 10  # in a row on one env
MAX_STEPS = 10_000  # of an episode, in an env that has no time limit of its own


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
    ordered = [played[n % envs.num_envs][n // envs.num_envs] for n in range(len(wanted))]
    if max_steps and (cut := sum(episode.length == max_steps for episode in ordered)):
        warn(f"{cut} of {len(ordered)} episodes were cut at {max_steps:,} steps (see --eval-max-steps)")
    return ordered


def play(
    envs: SocketVectorEnv,
    policy: Policy,
    plans: Sequence[Sequence[Options]],
    seeds: Sequence[int],
    max_steps: int | None = None,
) -> Iterator[list[Episode]]:
    """Play each env's planned episodes. Yield, at every step, those that ended.

    An episode that a server's fault cuts short is played again. Envs that share a world all play on to the end.
    """
    count = envs.num_envs
    totals, (lengths, cuts, done) = np.zeros(count), np.zeros((3, count), int)
    left = np.array([len(plan) for plan in plans])
    starting = np.ones(count, bool)  # as opposed to stepping

    def reset(env: int, seed: int | None = None) -> None:
        options = {**((plans[env][done[env]] if left[env] else None) or {}), "reset_mask": np.arange(count) == env}
        envs.async_reset(seed=[seed] * count, options=options)
        totals[env], lengths[env], starting[env] = 0, 0, True

    for env in np.flatnonzero((left > 0) | envs.coupled).tolist():
        reset(env, seeds[env])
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
        for env in ids[ended & ((left[ids] > 0) | envs.coupled)].tolist():
            reset(env)
    envs.settle()


def _metrics(envs: SocketVectorEnv, info: dict[str, Any], row: int) -> dict[str, float]:
    metrics, objectives = episode_metrics(info, row), envs.description.get("objectives", ())
    if objectives and "success" in metrics and "objective" in info:
        metrics[f"success_{objectives[int(info['objective'][row])]}"] = metrics["success"]
    return metrics


def summarize(episodes: Sequence[Episode]) -> dict[str, Any]:
    """The mean return with its 95% confidence interval (Student's t; None for one episode), and the other means."""
    totals = np.array([episode.total for episode in episodes])
    half_width = None
    if len(totals) > 1:
        from scipy.special import stdtrit  # slow to import, and not needed before the first evaluation

        half_width = float(stdtrit(len(totals) - 1, 0.975) * totals.std(ddof=1) / np.sqrt(len(totals)))
    names = sorted({name for episode in episodes for name in episode.metrics})
    return {
        "episodes": len(episodes),
        "mean_return": float(totals.mean()),
        "ci95": half_width,
        "min_return": float(totals.min()),
        "max_return": float(totals.max()),
        "mean_length": float(np.mean([episode.length for episode in episodes])),
        "metrics": {name: float(np.mean([e.metrics[name] for e in episodes if name in e.metrics])) for name in names},
    }
