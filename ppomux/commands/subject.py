"""What `eval` and `play` work on: a saved agent or a baseline, and the env to run it in."""

import sys
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import tyro

from ppomux.algos.support import checkpoint, foreign, loading
from ppomux.algos.support.actions import NO_BOUND, ActionLayout
from ppomux.algos.support.agent import Noiseless
from ppomux.algos.support.evaluation import Policy
from ppomux.algos.support.flags import Count, Natural, PairList, PathText, Positive
from ppomux.algos.support.options import SERVER_SIDE, RunArgs, env_options
from ppomux.algos.support.settings import from_values
from ppomux.algos.support.spaces import action_mask
from ppomux.envs import PpomuxError, SocketVectorEnv, make
from ppomux.envs.registry import env_name, robot_task, tuned_defaults

EXPORTED_FLAGS = ("env_id", "env_kwargs", "wrappers", "action_repeat")


@dataclass
class SubjectOptions:
    run: tyro.conf.Positional[PathText | None] = None
    """a checkpoint, a run folder (its best.pt, or else its last.pt), or an .onnx policy"""
    algorithm: PathText | None = None
    """the file that trained the run, if that was not a stock one"""
    policy: Literal["trained", "random", "zero"] = "trained"
    """the checkpoint's policy, or a baseline, for which --env-id is enough"""
    env_id: str | None = None
    """another env with the same spaces (if None: the one it was trained on)"""
    env_kwargs: PairList = ()
    """arguments for the env, as KEY=VALUE ... or one JSON object; they add to the saved ones"""
    reward_weights: PairList = ()
    """other weights for a robot task's reward terms; they add to the saved ones"""
    wrappers: tuple[str, ...] | None = None
    """if None: as in training"""
    env_index: str | None = None
    """if None: as in training"""
    action_repeat: Count | None = None
    """if None: as in training"""
    envs_per_server: Count | None = None
    """if None: as in training"""
    step_timeout: Positive | None = None
    """if None: as in training"""
    connect: str | None = None
    """use servers that run already, such as host:3100-3103"""
    seed: Natural = 0
    """seeds the episodes"""


class Subject:
    def __init__(self, options: SubjectOptions) -> None:
        if options.run is None and (options.policy == "trained" or options.env_id is None):
            raise PpomuxError("name a run or a checkpoint, or give --env-id with --policy random or zero")
        torch.set_num_threads(1)
        self._options = options
        self._graph = foreign.Graph(str(options.run)) if foreign.is_onnx(options.run) else None
        self.path = None if options.run is None or self._graph else checkpoint.locate(options.run)
        self.saved = checkpoint.load(self.path) if self.path else {}
        if self.path and options.policy == "trained":
            self._agent = loading.load_agent(self.saved, self.path, options.algorithm)
            print(f"Using {loading.provenance(self.saved, self.path)}", file=sys.stderr)
        trained = self.saved.get("args", {})
        if self._graph:
            trained = self._exported_flags(self._graph)
        self.env_id: str = options.env_id or trained["env_id"]
        self.task = robot_task(self.env_id)
        if env_name(self.env_id) != env_name(trained.get("env_id", "")):
            trained = tuned_defaults(self.env_id)
        self.flags: dict[str, Any] = vars(from_values(RunArgs, trained))
        self.flags |= {"env_id": self.env_id, "connect": options.connect}
        for name in ("env_kwargs", "reward_weights"):
            self.flags[name] += getattr(options, name)
        for name in ("wrappers", "env_index", "action_repeat", "envs_per_server", "step_timeout"):
            if getattr(options, name) is not None:
                self.flags[name] = getattr(options, name)

    def _exported_flags(self, graph: foreign.Graph) -> dict[str, Any]:
        """Our exports name their env, and hold its arguments."""
        flags = {name: graph.metadata[name] for name in EXPORTED_FLAGS if name in graph.metadata}
        if "env_id" not in flags and not self._options.env_id:
            raise PpomuxError(f"{graph.path} does not say which env it is for: give --env-id")
        return flags

    def make_envs(self, count: int, server: str, render_mode: str | None = None) -> SocketVectorEnv:
        chosen = [name for name in SERVER_SIDE if getattr(self._options, name)]
        options = env_options(self.flags | {"server": server}, chosen)
        return make(self.env_id, count, seed=self._options.seed, render_mode=render_mode, **options)

    def policy(self, envs: SocketVectorEnv) -> Policy:
        if self._options.policy != "trained":
            return _baseline(ActionLayout(envs.single_action_space), self._options)
        if self._graph:
            return foreign.GraphPolicy(self._graph, envs.single_observation_space, envs.single_action_space)
        checkpoint.check_spaces(self.saved, self.env_id, envs.single_observation_space, envs.single_action_space)
        return Noiseless(self._agent)


def _baseline(layout: ActionLayout, options: SubjectOptions) -> Policy:
    """Uniformly random legal actions (from -1 to 1 where there is no bound), or the legal ones closest to zero."""
    rng = np.random.default_rng(options.seed)
    low = np.where(np.abs(layout.low) < NO_BOUND, layout.low, np.minimum(layout.high, 1) - 2) - layout.whole / 2
    high = np.where(np.abs(layout.high) < NO_BOUND, layout.high, low + 2) + layout.whole / 2
    values = [start + np.arange(count) for start, count in zip(layout.starts, layout.options, strict=True)]

    def policy(observations: Any, info: dict[str, Any]) -> Any:
        count, random = len(info["env_id"]), options.policy == "random"
        legal = action_mask(info, count, layout)
        columns, at = [], 0
        for choice in values:
            scores = rng.random((count, len(choice))) if random else np.tile(-np.abs(choice), (count, 1))
            columns.append(choice[np.where(legal[:, at : at + len(choice)], scores, -np.inf).argmax(1), None])
            at += len(choice)
        return layout.for_env(np.hstack([*columns, rng.uniform(low, high, (count, len(low))) * random]))

    return policy
