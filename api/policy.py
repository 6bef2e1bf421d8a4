"""`ppomux.load`: a trained policy as a function."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ppomux.algos.support import checkpoint
from ppomux.algos.support.agent import Agent, AgentPolicy, load_agent
from ppomux.algos.support.spaces import probes
from ppomux.algos.support.wiring import Wiring
from ppomux.envs.batches import assemble, leaf_names, leaves, split, take
from ppomux.envs.lineup import AGENT
from ppomux.envs.masks import Masks
from ppomux.net.errors import PpomuxError


class Policy:
    """Gives the action for a raw observation, or a batch of actions for a batch, in the env's own form."""

    def __init__(self, agent: Agent, saved: checkpoint.Checkpoint, sample: bool) -> None:
        self.observation_space, self.action_space = checkpoint.spaces(saved)
        self.env_id: str = saved["args"]["env_id"]
        self.step: int = saved["step"]
        self._act, self._masks = AgentPolicy(agent, sample=sample), Masks(self.action_space)
        self._objectives = len(saved["description"].get("objectives") or ())
        # The names of its game's agents, if it must be told which it is playing.
        self._agents = saved["description"]["lineup"]["agents"] if Wiring.of(saved["description"]).agents else []
        self._by_objective = self._objectives > 1 and bool(
            Wiring.of(saved["description"]).objectives
            or "objective" in agent.inputs(probes(self.observation_space), {})
        )

    def __call__(self, observation: Any, info: Mapping[str, Any] | None = None) -> Any:
        """`info` came with the observation. It matters where it has an `action_mask`, an `objective` or `env_id`.

        For a game, its `agent` says who is to act, by name.
        """
        parts, single = self._parts(observation)
        count, info = len(parts[0]), dict(info or {})
        if isinstance(observation, Mapping) and "action_mask" in observation and self._masks.size:
            info.setdefault("action_mask", observation["action_mask"])
        ids = np.ravel(info.get("env_id", ()))  # a plain env may use this key for something of its own
        batch = {"env_id": ids if len(ids) == count else np.arange(count), "episode_start": np.zeros(count, bool)}
        if "action_mask" in info:
            mask = self._masks.flat(info["action_mask"], ended=True)[None] if single else info["action_mask"]
            batch |= {"action_mask": np.asarray(mask), "_action_mask": info.get("_action_mask", np.ones(count, bool))}
        if self._by_objective:
            if "objective" not in info:
                raise PpomuxError(f'this policy has {self._objectives} objectives: pass the info with its "objective"')
            batch["objective"] = np.reshape(info["objective"], count)
        if self._agents:
            batch[AGENT] = np.broadcast_to([self._place(agent) for agent in np.ravel(info.get(AGENT, ""))], count)
        actions = self._act(assemble(self.observation_space, parts), batch)
        return take(actions, 0) if single else actions

    def reset(self, envs: Any = None) -> None:
        """Clear a recurrent policy's memory before an episode: all of it, or that of some envs, by mask or by id."""
        if envs is not None:
            envs = np.atleast_1d(envs)
            envs = (np.flatnonzero(envs) if envs.dtype == bool else envs).tolist()
        self._act.forget(envs)

    def _place(self, agent: Any) -> int:
        """An agent's name gives its place, which is also what a vector env's info holds."""
        if isinstance(agent, np.integer) and str(agent) not in self._agents and 0 <= agent < len(self._agents):
            return int(agent)
        if str(agent) not in self._agents:
            names = ", ".join(self._agents)
            raise PpomuxError(
                f'say which of {names} is to act, as in policy(observation, {{"agent": "{self._agents[0]}"}})'
            )
        return self._agents.index(str(agent))

    def _parts(self, observation: Any) -> tuple[list[np.ndarray], bool]:
        """A batch of each leaf, and whether the observation was a single one."""
        space = self.observation_space
        try:
            parts = [np.asarray(part) for part in split(space, _with_text_keys(observation))]
        except (IndexError, KeyError, TypeError, ValueError):
            raise PpomuxError(f"the observation must have {', '.join(leaf_names(space, 'obs'))}") from None
        first = leaves(space)[0].shape or ()
        batch = () if parts[0].ndim <= len(first) else parts[0].shape[:1]
        for part, leaf, name in zip(parts, leaves(space), leaf_names(space, "the observation"), strict=True):
            if part.shape != batch + (leaf.shape or ()) or part.dtype.kind not in "biuf":
                raise PpomuxError(f"{name} has shape {part.shape}, not {leaf.shape} numbers or a batch of those")
        return [part if batch else part[None] for part in parts], not batch


def _with_text_keys(value: Any) -> Any:
    """A checkpoint holds its spaces as JSON, in which a Dict's keys are text even if the env's are numbers."""
    if isinstance(value, Mapping):
        return {str(key): _with_text_keys(part) for key, part in value.items()}
    return tuple(map(_with_text_keys, value)) if isinstance(value, tuple) else value


def load(run: str | os.PathLike, algorithm: str | os.PathLike | None = None, *, sample: bool = False) -> Policy:
    """The policy of a checkpoint or a run folder, with its action noise only if `sample`.

    A changed algorithm file must be named in `algorithm`.
    """
    saved = checkpoint.choose(run)
    return Policy(load_agent(saved, algorithm), saved, sample)
