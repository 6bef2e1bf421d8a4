"""The flags that are not about learning."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from ppomux.algos.support.console import warn_once
from ppomux.algos.support.flags import Count, Finite, Natural, PairList, PathText, Positive, Relation, flag, parse_size
from ppomux.envs.literals import parse_pairs
from ppomux.envs.registry import robot_task

# With --connect, the server has its own.
SERVER_SIDE = ("env_kwargs", "wrappers", "env_index")


def _needs_evaluations(value: float | None, args: "RunArgs") -> str | None:
    return "needs evaluations, but --eval-interval is 0" if value is not None and not args.eval_interval else None


def _excludes_resume(value: str | None, args: "RunArgs") -> str | None:
    return "starts a new run and --resume continues one: give only one" if value and args.resume else None


@dataclass
class RunArgs:
    algorithm: ClassVar[str]
    tuned: ClassVar[tuple[str, ...] | None] = None  # if not None, the only tuned flags of its own that it takes
    given: ClassVar[frozenset[str] | None] = None  # set on an instance: the flags that its user chose, where known

    # Each algorithm file gives these four their defaults and their help.
    env_id: str = ""
    total_timesteps: Count = 1
    num_envs: Count = 1
    num_steps: Count = 1

    seed: Natural = 1
    """seeds the weights, the action noise and every env"""
    exp_name: str | None = None
    """a name for the run folder (if None: the algorithm's)"""
    run_dir: PathText | None = None
    """the run folder, new or empty (if None: runs/ENV__NAME__SEED__TIME)"""
    resume: PathText | None = None
    """continue this run folder; flags given here override its saved ones"""
    init_from: Annotated[PathText | None, Relation(_excludes_resume)] = None
    """start a new run from the weights of this checkpoint or run"""
    env_kwargs: PairList = ()
    """arguments for the env, as KEY=VALUE ... or one JSON object"""
    server: Literal["fast", "official"] = "fast"
    """which server to start for a robot task"""
    connect: str | None = None
    """use servers that run already, such as host:3100-3119,host2:3100"""
    envs_per_server: Count | None = None
    """envs that share a server process (if None: at most one process per core)"""
    action_repeat: Count = 1
    """hold each action of a Gymnasium env for this many steps, and sum their rewards"""
    step_timeout: Positive | None = None
    """seconds after which a silent server counts as frozen (if None: 10 for robots, else 60)"""
    server_memory_limit: str | None = None
    """restart a server that grows past this size, such as 2G"""
    physics: Literal["draft", "exact"] = "exact"
    """draft leaves out what a robot task says it can do without; evaluations are always exact"""
    wrappers: tuple[str, ...] = ()
    """put these around a Gymnasium env, innermost first, as module:Name or 'module:Name(ARGUMENTS)'"""
    env_index: str | None = None
    """give each instance of a Gymnasium env its own number in this argument, as KEY or KEY=FIRST"""
    reward_weights: PairList = ()
    """other weights for a robot task's reward terms, as NAME=WEIGHT ..."""
    scale_actions: bool | None = None
    """map the policy's -1 to 1 onto the action's bounds (if None: yes, except for robot tasks)"""
    config: PathText | None = None
    """a TOML file of flags, or a run's args.json; flags given here override it"""
    eval_interval: Natural = 250_000
    """steps between evaluations; 0 turns them off"""
    eval_episodes: Count = 8
    """episodes in an evaluation"""
    eval_max_steps: Count | None = None
    """cut an evaluation's episodes at this length (if None: the env's time limit, or else 10,000)"""
    stop_at_return: Annotated[Finite | None, Relation(_needs_evaluations)] = None
    """end the run when an evaluation's mean return reaches this"""
    checkpoint_interval: Natural = 250_000
    """steps between numbered checkpoints; 0 turns them off"""
    keep_checkpoints: Count = 5
    """how many numbered checkpoints to keep"""
    device: str = "cpu"
    """where the networks run: cpu, cuda or cuda:N"""
    cpus: Count | None = None
    """confine the trainer and its servers to this many cores"""
    threads: Count | None = None
    """torch's threads during updates (if None: by the network's size, at most the cores)"""
    memory_limit: str | None = None
    """save and stop before the trainer and its servers together pass this size, such as 8G"""
    track: bool = False
    """mirror the TensorBoard data to Weights & Biases"""
    wandb_project_name: str = "ppomux"
    """the Weights & Biases project"""
    wandb_entity: str | None = None
    """the Weights & Biases team"""

    def chose(self, name: str) -> bool:
        """Whether the user set a flag, rather than a default or an earlier run."""
        return getattr(self, name) != getattr(type(self), name, None) if self.given is None else name in self.given

    def env_options(self) -> dict[str, Any]:
        options = env_options(vars(self), [name for name in SERVER_SIDE if self.chose(name)])
        return options | {"physics": self.physics}


def env_options(flags: Mapping[str, Any], chosen: list[str]) -> dict[str, Any]:
    """The arguments of `ppomux.make` that say what the env is and where it runs.

    Where `--connect` leaves making the env to the server, only those that the user has `chosen` stay, to be refused.
    """
    options = {name: flags[name] for name in ("server", "connect", "envs_per_server", "action_repeat", "step_timeout")}
    options |= {
        "env_kwargs": parse_pairs(flags["env_kwargs"], "--env-kwargs"),
        "wrappers": flags["wrappers"],
        "env_index": flags["env_index"],
        "reward_weights": parse_pairs(flags["reward_weights"], "--reward-weights"),
        "server_memory_limit": parse_size(flags["server_memory_limit"]),
    }
    if flags["connect"] is not None and not robot_task(flags["env_id"]):
        for name in SERVER_SIDE:
            if name not in chosen and options.pop(name):
                warn_once(f"the servers of --connect make their own envs, and so need {flag(name)} {flags[name]}")
    return options
