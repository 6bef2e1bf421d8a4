"""What a run starts from: nothing, its own last checkpoint, or another run's weights."""

import dataclasses
import math
from typing import Any

import torch

from ppomux.algos.support import checkpoint, origin, ranks, wiring
from ppomux.algos.support.agent import Agent
from ppomux.algos.support.console import say, warn
from ppomux.algos.support.flags import flag
from ppomux.algos.support.options import RunArgs
from ppomux.algos.support.wiring import Wiring
from ppomux.envs import PpomuxError, SocketVectorEnv
from ppomux.envs.driver import CRITIC_INPUTS
from ppomux.envs.registry import robot_task


class Start:
    def __init__(self, args: RunArgs, algorithm_file: str) -> None:
        self._args = args
        self.origin = origin.identify(algorithm_file, args.algorithm)
        self.saved: checkpoint.Checkpoint = {}
        if earlier := args.resume or args.init_from:
            self._path = checkpoint.latest(earlier) if args.resume else checkpoint.locate(earlier)
            self.saved = checkpoint.load_on_all_ranks(self._path)
        if args.resume:
            origin.check_resumption(self._path, self.saved, self.origin)
            if args.given and "init_log_std" in args.given and not ranks.job_id():
                self._refuse_change("init_log_std", self.saved["args"].get("init_log_std"))
        self.step: int = self.saved["step"] if args.resume else 0

    def wire(self, envs: SocketVectorEnv, first_info: dict[str, Any]) -> None:
        """Put into the envs' description how the agent is to be joined to them. Old weights keep their wiring."""
        args = self._args
        extra = math.prod(first_info[CRITIC_INPUTS].shape[1:]) if CRITIC_INPUTS in first_info else 0
        if self.saved:
            checkpoint.check_spaces(self.saved, args.env_id, envs.single_observation_space, envs.single_action_space)
            chosen = Wiring.of(self.saved["description"])
            for name in ("scale_actions", "critic_norm"):
                if getattr(args, name, None) is not None and args.chose(name):
                    self._refuse_change(name, getattr(chosen, name))
            self._keeps_critic = bool(args.resume) or extra == chosen.critic_inputs
            chosen = chosen if self._keeps_critic else dataclasses.replace(chosen, critic_inputs=extra)
        else:
            scaled = not robot_task(args.env_id) if args.scale_actions is None else args.scale_actions
            clipped, normed = getattr(args, "norm_obs", True), getattr(args, "critic_norm", False)
            chosen = Wiring(scaled, clip_observations=clipped, critic_inputs=extra, critic_norm=normed)
        envs.description[wiring.KEY] = dataclasses.asdict(chosen)

    def restore(self, agent: Agent, optimizer: torch.optim.Optimizer, signature: list[list[float]]) -> None:
        args = self._args
        if args.resume:
            checkpoint.restore_weights(agent, self.saved)
            if not origin.same_signature(signature, self.saved):
                raise checkpoint.another_network(self._path, self.saved)
            optimizer.load_state_dict(self.saved["optimizer"])
        elif args.init_from:
            new_noise = hasattr(args, "init_log_std") and args.chose("init_log_std")
            fresh = [*["log_std"] * new_noise, *["critic"] * (not self._keeps_critic)]
            checkpoint.restore_weights(agent, self.saved, but=fresh)
            if not origin.same_signature(signature, self.saved):
                warn(f"this network does not compute what the one that trained {self._path} did")
            if not self._keeps_critic:
                warn("the critic starts afresh, as this env gives it other inputs")
        if self.saved and ranks.rank() == 0:
            say(f"Starting from {self._path}, at its step {self.saved['step']:,}.")
        if ranks.size() > 1:  # hosts may differ in how they round the same initialisation
            agent.load_state_dict(ranks.gather({name: t.cpu() for name, t in agent.state_dict().items()})[0])

    def _refuse_change(self, name: str, before: object) -> None:
        if getattr(self._args, name) != before:
            advice = "use --init-from" if name == "init_log_std" else "start a new run"
            raise PpomuxError(f"{self._path} began with {flag(name)} {before}, and to change that you must {advice}")
