"""The flags that are not about learning, and the checks on all flags."""

import dataclasses
import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from ppomux.net.address import parse_addresses
from ppomux.net.errors import PpomuxError


@dataclass
class RunArgs:
    algorithm: ClassVar[str]

    # Each algorithm file gives these four their defaults and their help.
    env_id: str = ""
    total_timesteps: int = 0
    num_envs: int = 0
    num_steps: int = 0

    seed: int = 1
    """seeds the weights, the action noise and every env"""
    exp_name: str | None = None
    """a name for the run folder (if None: the algorithm's)"""
    run_dir: str | None = None
    """the run folder, new or empty (if None: runs/ENV__NAME__SEED__TIME)"""
    resume: str | None = None
    """continue this run folder; flags given here override its saved ones"""
    init_from: str | None = None
    """start a new run from the weights of this checkpoint or run"""
    env_kwargs: tuple[str, ...] = ()
    """arguments for the env, as KEY=VALUE ... or one JSON object"""
    server: Literal["fast", "official"] = "fast"
    """which server to start for a robot task"""
    connect: str | None = None
    """use servers that run already, such as host:3100-3119,host2:3100"""
    envs_per_server: int | None = None
    """envs that share a server process (if None: one process per core)"""
    action_repeat: int = 1
    """hold each action of a Gymnasium env for this many steps, and sum their rewards"""
    step_timeout: float | None = None
    """seconds after which a silent server counts as frozen (if None: 10 for robots, else 60)"""
    server_memory_limit: str | None = None
    """restart a server that grows past this size, such as 2G"""
    eval_interval: int = 250_000
    """steps between evaluations; 0 turns them off"""
    eval_episodes: int = 8
    """episodes in an evaluation"""
    stop_at_return: float | None = None
    """end the run when an evaluation's mean return reaches this"""
    checkpoint_interval: int = 250_000
    """steps between numbered checkpoints; 0 turns them off"""
    keep_checkpoints: int = 5
    """how many numbered checkpoints to keep"""
    device: str = "cpu"
    """where the networks run: cpu, cuda or cuda:N"""
    cpus: int | None = None
    """confine the trainer and its servers to this many cores"""
    threads: int | None = None
    """torch's threads during updates (if None: by the network's size, at most the cores)"""
    memory_limit: str | None = None
    """save and stop before the trainer and its servers together pass this size, such as 8G"""
    track: bool = False
    """mirror the TensorBoard data to Weights & Biases"""
    wandb_project_name: str = "ppomux"
    """the Weights & Biases project"""
    wandb_entity: str | None = None
    """the Weights & Biases team"""

    def env_options(self) -> dict[str, Any]:
        """The arguments of `envs.make` that say what the env is and where it runs."""
        return {
            "env_kwargs": parse_env_kwargs(self.env_kwargs),
            "server": self.server,
            "connect": self.connect,
            "envs_per_server": self.envs_per_server,
            "action_repeat": self.action_repeat,
            "step_timeout": self.step_timeout,
            "server_memory_limit": parse_size(self.server_memory_limit),
        }


_RULES: list[tuple[str, Callable[[float], bool], str]] = [
    (
        "at least 1",
        lambda value: value >= 1,
        "total_timesteps num_envs num_steps num_minibatches update_epochs hidden envs_per_server action_repeat "
        "eval_episodes keep_checkpoints cpus threads",
    ),
    ("above 0", lambda value: value > 0, "clip_coef max_grad_norm target_kl step_timeout"),
    (
        "0 or more",
        lambda value: value >= 0,
        "seed learning_rate final_learning_rate policy_coef vf_coef eval_interval checkpoint_interval",
    ),
    ("from 0 to 1", lambda value: 0 <= value <= 1, "gamma gae_lambda"),
    ("a finite number", math.isfinite, "ent_coef init_log_std stop_at_return"),
]


def check(args: RunArgs) -> None:
    """Refuse impossible flags, before anything is started."""
    values = dataclasses.asdict(args)
    for wording, holds, names in _RULES:
        for name in names.split():
            given = values.get(name)
            for value in given if isinstance(given, tuple) else () if given is None else (given,):
                if not (math.isfinite(value) and holds(value)):
                    raise PpomuxError(f"--{name.replace('_', '-')} must be {wording}, got {value}")
    if values.get("num_minibatches", 1) > (rows := args.num_envs * args.num_steps):
        raise PpomuxError(
            f"--num-minibatches {values['num_minibatches']} is more than a rollout's {rows} steps "
            "(--num-envs × --num-steps)"
        )
    if args.stop_at_return is not None and not args.eval_interval:
        raise PpomuxError("--stop-at-return needs evaluations, but --eval-interval is 0")
    if args.resume and args.init_from:
        raise PpomuxError("--resume continues a run and --init-from starts a new one: give only one")
    if args.connect is not None:
        parse_addresses(args.connect)
    parse_size(args.memory_limit)
    args.env_options()


def parse_size(text: str | None) -> int | None:
    """Bytes, from a size such as 8G, 1.5GiB or 500M."""
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]*\.?[0-9]+) ?([KMGT])(?:I?B)?", text.strip().upper())
    if not match or not float(match[1]):
        raise PpomuxError(f"bad size {text!r}: expected a number and a unit, such as 8G or 500M")
    return int(float(match[1]) * 1024 ** (1 + "KMGT".index(match[2])))


def parse_env_kwargs(items: Sequence[str]) -> dict[str, Any]:
    """Each item is a JSON object or KEY=VALUE, where a value that is not JSON or True, False or None is text."""
    kwargs: dict[str, Any] = {}
    for item in items:
        key, equals, value = item.partition("=")
        if equals and key.isidentifier():
            try:
                kwargs[key] = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
            except ValueError:
                kwargs[key] = float(value) if re.fullmatch(r"[-+]?(\.[0-9]+|[0-9]+\.)", value) else value
            continue
        try:
            kwargs.update(**json.loads(item))
        except (TypeError, ValueError):
            raise PpomuxError(f"bad --env-kwargs {item!r}: expected KEY=VALUE or a JSON object") from None
    return kwargs
