"""What `eval` and `play` share: a saved policy or a baseline, and the env to play it in."""

import sys
from dataclasses import dataclass
from typing import Any, Literal

import torch
import tyro

from ppomux.algos.support import checkpoint, foreign, opponents, settings
from ppomux.algos.support.agent import AgentPolicy, load_agent
from ppomux.algos.support.flags import Natural, PathText
from ppomux.envs import PpomuxError, SocketVectorEnv
from ppomux.envs.opposed import Opponent, Policy
from ppomux.envs.recipe import Recipe, inherit
from ppomux.envs.registry import env_name, robot_task, tuned_defaults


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
    """act with the policy's noise, as in training, and so does an opponent that is a run"""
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
        same_game = "env_id" in stored and env_name(stored["env_id"]) == env_name(self.recipe.env_id)
        self.self_play = same_game and bool(stored.get("self_play"))
        judges = stored.get("eval_opponent") if same_game and "opponent" not in given else ()
        self._opponents = judges or self.recipe.opponent or [opponents.RANDOM] * self.self_play
        self.opposed = bool(self._opponents)

    def make_envs(self, count: int, **options: Any) -> SocketVectorEnv:
        envs = self.recipe.make(
            count, inherited=self._knows_env, seed=self._options.seed, opposed=self.opposed, **options
        )
        envs.set_progress(1.0)
        return envs

    def opponents(self, envs: SocketVectorEnv) -> list[Opponent]:
        """Those of --opponent, or else of the run's own evaluations. There are none unless the env is opposed."""
        if not self.opposed:
            return []
        options = self._options
        return opponents.Fixed(self._opponents, envs, options.algorithm, sample=options.sample).fresh(options.seed + 1)

    def policy(self, envs: SocketVectorEnv) -> Policy:
        spaces = envs.single_observation_space, envs.single_action_space
        if self._options.policy != "trained":
            return foreign.baseline(spaces[1], self._options.seed, random=self._options.policy == "random")
        if self._graph:
            return foreign.GraphPolicy(self._graph, *spaces)
        checkpoint.check_spaces(self.saved, self.recipe.env_id, *spaces)
        torch.manual_seed(self._options.seed)
        return AgentPolicy(self._agent, sample=self._options.sample)
