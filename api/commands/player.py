"""What `eval` and `play` share: a saved policy or a baseline, and the env to play it in."""

import sys
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import tyro

from ppomux.algos.support import checkpoint, foreign, settings
from ppomux.algos.support.actions import NO_BOUND, ActionLayout
from ppomux.algos.support.agent import AgentPolicy, load_agent
from ppomux.algos.support.evaluation import Policy
from ppomux.algos.support.flags import Natural, PathText
from ppomux.algos.support.spaces import action_mask
from ppomux.envs import PpomuxError, SocketVectorEnv
from ppomux.envs.recipe import Recipe, inherit
from ppomux.envs.registry import robot_task, tuned_defaults


@dataclass
class PlayerOptions(Recipe):
    # --- policy
    run: tyro.conf.Positional[PathText | None] = None
    """a checkpoint, a run folder or an .onnx policy. Its env's settings replace the defaults shown here"""
    algorithm: PathText | None = None
    """the file that trained the run, if that was not a stock one"""
    policy: Literal["trained", "random", "zero"] = "trained"
    """the checkpoint's policy, or a baseline, for which --env-id is enough"""
    sample: bool = False
    """act with the policy's noise, as in training"""
    seed: Natural = 0
    """seeds the episodes, and the noise"""


class Player:
    def __init__(self, options: PlayerOptions) -> None:
        if options.run is None and (options.policy == "trained" or not options.env_id):
            raise PpomuxError("name a run or a checkpoint, or give --env-id with --policy random or zero")
        torch.set_num_threads(1)
        self._options = options
        self._graph = foreign.Graph(str(options.run)) if foreign.is_onnx(options.run) else None
        self.saved = {} if options.run is None or self._graph else checkpoint.choose(options.run)
        if options.sample and not (self.saved and options.policy == "trained"):
            raise PpomuxError("--sample needs a checkpoint's policy: an export or a baseline has no noise to add")
        if self.saved and options.policy == "trained":
            self._agent = load_agent(self.saved, options.algorithm)
            print(f"Using {checkpoint.describe(self.saved)}", file=sys.stderr)

        stored = checkpoint.with_todays_names(self._graph.metadata) if self._graph else self.saved.get("args", {})
        if "env_id" not in stored and not options.env_id:
            raise PpomuxError(f"{options.run} does not say which env it is for: give --env-id")
        given = {name: getattr(options, name) for name in options.named}
        inherited = inherit(stored, given) if "env_id" in stored else {}
        tuned = tuned_defaults(options.env_id or stored["env_id"])
        layers: settings.Layers = {"tuned": tuned, "stored": inherited | {"physics": "exact"}, "given": given}
        self.recipe = Recipe(**settings.merge(Recipe, layers)[0])
        self._knows_env = checkpoint.knows_env(self.saved) if self.saved else "reward_weights" in stored
        self.task = robot_task(self.recipe.env_id)

    def make_envs(self, count: int, **options: Any) -> SocketVectorEnv:
        envs = self.recipe.make(count, inherited=self._knows_env, seed=self._options.seed, **options)
        envs.set_progress(1.0)
        return envs

    def policy(self, envs: SocketVectorEnv) -> Policy:
        spaces = envs.single_observation_space, envs.single_action_space
        if self._options.policy != "trained":
            return _baseline(ActionLayout(spaces[1]), self._options)
        if self._graph:
            return foreign.GraphPolicy(self._graph, *spaces)
        checkpoint.check_spaces(self.saved, self.recipe.env_id, *spaces)
        torch.manual_seed(self._options.seed)
        return AgentPolicy(self._agent, sample=self._options.sample)


def _baseline(layout: ActionLayout, options: PlayerOptions) -> Policy:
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
