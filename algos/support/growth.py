"""--init-from for an env whose observation has grown. The new inputs start without any effect."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from ppomux.algos.support import checkpoint, ranks
from ppomux.algos.support.agent import AgentPolicy
from ppomux.envs import SocketVectorEnv
from ppomux.envs.batches import take

MEASURED_STEPS = 200  # of each env


def old_places(saved: checkpoint.Checkpoint, envs: SocketVectorEnv) -> np.ndarray | None:
    """Where the checkpoint's inputs are in this env's observation, or None unless that is a longer vector.

    A robot task names its parts, so new ones may lie anywhere. In any other env they must come last.
    """
    old, new = checkpoint.spaces(saved)[0], envs.single_observation_space
    if not (isinstance(old, gym.spaces.Box) and isinstance(new, gym.spaces.Box)):
        return None
    if not (len(old.shape) == len(new.shape) == 1 and old.shape < new.shape):
        return None
    theirs, ours = (description.get("observation_layout") for description in (saved["description"], envs.description))
    if not (theirs and ours):
        return np.arange(old.shape[0])
    if any(ours.get(name, 0) < width for name, width in theirs.items()):
        return None
    starts = dict(zip(ours, np.cumsum([0, *ours.values()]), strict=False))
    return np.concatenate([starts[name] + np.arange(width) for name, width in theirs.items()])


def widened(theirs: Mapping[str, torch.Tensor], agent: Any, places: np.ndarray, size: int) -> dict[str, torch.Tensor]:
    """The old weights for an observation of `size` values, which every layer that reads it takes before all else."""
    weights, added = dict(theirs), size - len(places)
    for name, ours in agent.state_dict().items():
        if ours.ndim and name in theirs and theirs[name].shape == (*ours.shape[:-1], ours.shape[-1] - added):
            weights[name] = ours.to("cpu", theirs[name].dtype, copy=True) * ("normalizer" in name)
            weights[name][..., np.r_[places, size : ours.shape[-1]]] = theirs[name]
    return weights


def measure(agent: Any, envs: SocketVectorEnv, first: tuple[Any, dict], places: np.ndarray) -> None:
    """Let the policy play for a moment, to find the new inputs' mean and spread.

    The running statistics count all the earlier run's steps, and so would take as many again to follow them.
    """
    (observations, info), policy, seen = first, AgentPolicy(agent), []
    info = info | {"env_id": np.arange(envs.num_envs)}
    for _ in range(MEASURED_STEPS):
        ids = info["env_id"]
        seen.append(observations[idle := np.isin(ids, envs.idle)])
        actions = policy(observations, info | {"episode_start": np.zeros(len(ids), bool)})
        envs.send(take(actions, idle), ids[idle])
        observations, *_, info = envs.recv(envs.num_envs)
    new = np.delete(np.arange(observations.shape[1]), places)
    values = torch.from_numpy(np.concatenate(ranks.gather(np.concatenate(seen)[:, new].astype(float))))
    state = agent.state_dict()
    for name, tensor in state.items():
        if name.endswith(("obs_normalizer.mean", "obs_normalizer.var")):
            tensor[new] = (values.mean(0) if name.endswith("mean") else values.var(0)).to(tensor)
    agent.load_state_dict(state)
