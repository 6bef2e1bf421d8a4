"""What `eval`, `play` and `export` work on: a saved agent, and the env to run it in."""

import importlib
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import tyro

from ppomux.algos.support import checkpoint
from ppomux.algos.support.evaluation import Policy, noiseless
from ppomux.algos.support.launch import from_values
from ppomux.algos.support.options import parse_env_kwargs
from ppomux.algos.support.spaces import ActionLayout
from ppomux.envs import PpomuxError, SocketVectorEnv, make
from ppomux.envs.registry import env_name, tuned_defaults

ALGORITHMS = ("ppo_continuous", "ppo_hybrid")


def load_agent(saved: checkpoint.Checkpoint) -> Any:
    """The checkpoint's `Agent`, on the CPU."""
    if saved["algorithm"] not in ALGORITHMS:
        raise PpomuxError(f"the checkpoint is from an unknown algorithm, {saved['algorithm']!r}")
    module = importlib.import_module(f"ppomux.algos.{saved['algorithm']}")
    agent = module.Agent(*checkpoint.spaces(saved), saved["description"], from_values(module.Args, saved["args"]))
    checkpoint.restore_weights(agent, saved)
    return agent.eval()


@dataclass
class SubjectOptions:
    run: tyro.conf.Positional[str | None] = None
    """a checkpoint, or a run folder (its best.pt, or else its last.pt)"""
    policy: Literal["trained", "random", "zero"] = "trained"
    """the checkpoint's policy, or a baseline, for which --env-id is enough"""
    env_id: str | None = None
    """another env with the same spaces (if None: the one it was trained on)"""
    env_kwargs: tuple[str, ...] = ()
    """arguments for the env, as KEY=VALUE ... or one JSON object; they add to the saved ones"""
    action_repeat: int | None = None
    """if None: as in training"""
    connect: str | None = None
    """use servers that run already, such as host:3100-3103"""
    seed: int = 0
    """seeds the episodes"""


class Subject:
    def __init__(self, options: SubjectOptions) -> None:
        if options.run is None and (options.policy == "trained" or options.env_id is None):
            raise PpomuxError("name a run or a checkpoint, or give --env-id with --policy random or zero")
        if options.seed < 0:
            raise PpomuxError(f"--seed must be 0 or more, got {options.seed}")
        torch.set_num_threads(1)
        self._options = options
        self.path = None if options.run is None else checkpoint.locate(options.run)
        self._saved = checkpoint.load(self.path) if self.path else None
        trained = self._saved["args"] if self._saved else {}
        self.env_id: str = options.env_id or trained["env_id"]
        if env_name(self.env_id) != env_name(trained.get("env_id", "")):
            trained = tuned_defaults(self.env_id)
        self.env_kwargs = parse_env_kwargs((*trained.get("env_kwargs", ()), *options.env_kwargs))
        self._action_repeat = (
            trained.get("action_repeat", 1) if options.action_repeat is None else options.action_repeat
        )

    def make_envs(self, count: int, server: str, render_mode: str | None = None, **env_kwargs: Any) -> SocketVectorEnv:
        return make(
            self.env_id,
            count,
            env_kwargs=self.env_kwargs | env_kwargs,
            action_repeat=self._action_repeat,
            connect=self._options.connect,
            server=server,
            render_mode=render_mode,
        )

    def policy(self, envs: SocketVectorEnv) -> Policy:
        if self._options.policy != "trained":
            return _baseline(ActionLayout(envs.single_action_space), self._options)
        assert self._saved
        checkpoint.check_spaces(self._saved, self.env_id, envs.single_observation_space, envs.single_action_space)
        return noiseless(load_agent(self._saved))


def _baseline(layout: ActionLayout, options: SubjectOptions) -> Policy:
    """Uniformly random legal actions (from -1 to 1 where there is no bound), or the legal ones closest to zero."""
    rng = np.random.default_rng(options.seed)
    low = np.where(np.isfinite(layout.low), layout.low, np.minimum(layout.high, 1) - 2)
    high = np.where(np.isfinite(layout.high), layout.high, low + 2)
    values = [start + np.arange(count) for start, count in zip(layout.starts, layout.options, strict=True)]

    def policy(observations: Any, info: dict[str, Any]) -> Any:
        count, random = len(info["env_id"]), options.policy == "random"
        legal = info["action_mask"].reshape(count, -1) != 0 if "action_mask" in info else None
        columns, at = [], 0
        for choice in values:
            scores = rng.random((count, len(choice))) if random else np.tile(-np.abs(choice), (count, 1))
            if legal is not None:
                scores = np.where(legal[:, at : at + len(choice)], scores, -np.inf)
            columns.append(choice[scores.argmax(1), None])
            at += len(choice)
        return layout.for_env(np.hstack([*columns, rng.uniform(low, high, (count, len(low))) * random]))

    return policy
