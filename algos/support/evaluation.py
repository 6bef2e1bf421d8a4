"""Playing whole episodes with a fixed policy, and summing them up."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ppomux.algos.support.episodes import episode_metrics
from ppomux.envs import ServerError, SocketVectorEnv
from ppomux.envs.batches import take

Policy = Callable[[Any, dict[str, Any]], Any]  # a batch of observations and its info → a batch of actions
MAX_CUT_EPISODES = 10  # in a row on one env


class Episode(NamedTuple):
    env: int
    total: float
    length: int
    metrics: dict[str, float]


def noiseless(agent: Any) -> Policy:
    """The deterministic policy of either algorithm's `Agent`."""
    device = next(agent.parameters()).device

    @torch.inference_mode()
    def policy(observations: Any, info: dict[str, Any]) -> Any:
        inputs = {name: torch.from_numpy(rows).to(device) for name, rows in agent.inputs(observations, info).items()}
        return agent.actions.for_env(agent(**inputs).cpu().numpy())

    return policy


def seeds(count: int, *entropy: int) -> list[int]:
    """A seed per env. Unlike `seed + i`, neighbouring seeds share none."""
    return np.random.SeedSequence(entropy).generate_state(count).tolist()


def evaluate(envs: SocketVectorEnv, policy: Policy, episodes: int, seed: int) -> list[Episode]:
    """Play `episodes` episodes, shared out among the envs beforehand.

    Taking the first ones to finish would favour short episodes. The envs move in lockstep, so a seed fixes the result.
    """
    quotas = [len(range(env, episodes, envs.num_envs)) for env in range(envs.num_envs)]
    envs.async_reset(seed=seeds(envs.num_envs, seed))
    return [episode for finished in play(envs, policy, quotas) for episode in finished]


def play(envs: SocketVectorEnv, policy: Policy, quotas: Sequence[int]) -> Iterator[list[Episode]]:
    """After `async_reset`, step each env until it has met its quota. Yield, at every step, the episodes that ended.

    An episode that a server's fault cuts short is played again.
    """
    left = np.array(quotas)
    totals, lengths, cuts = np.zeros(envs.num_envs), np.zeros(envs.num_envs, int), np.zeros(envs.num_envs, int)
    stepping = np.zeros(envs.num_envs, bool)  # as opposed to resetting
    objectives = envs.description.get("objectives", ())
    while left.any():
        observations, rewards, terminated, truncated, info = envs.recv(envs.num_envs)
        ids, ended = info["env_id"], terminated | truncated
        totals[ids] += rewards
        lengths[ids] += stepping[ids]
        stepping[ids] = ~ended
        finished = []
        for row in ended.nonzero()[0].tolist():
            env = int(ids[row])
            if "fault" in info and info["fault"][row]:
                cuts[env] += 1
                if cuts[env] == MAX_CUT_EPISODES:
                    raise ServerError(f"faults cut {MAX_CUT_EPISODES} episodes in a row short in env {env}")
            else:
                metrics = episode_metrics(info, row)
                if objectives and "success" in metrics and "objective" in info:
                    metrics[f"success_{objectives[int(info['objective'][row])]}"] = metrics["success"]
                finished.append(Episode(env, float(totals[env]), int(lengths[env]), metrics))
                left[env], cuts[env] = left[env] - 1, 0
            totals[env] = lengths[env] = 0
        yield finished
        if (active := left[ids] > 0).any():
            envs.send(take(policy(observations, info), active), ids[active])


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
