"""The settings that make an env what it is, and the one rule by which they pass from a run to whatever follows it."""

import inspect
import logging
import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Annotated, Any, ClassVar, Literal, cast

from gymnasium.envs.registration import load_env_creator
from msgspec import Meta

from ppomux.envs.factory import make
from ppomux.envs.literals import parse_pairs, parse_size
from ppomux.envs.opposed import Opposed
from ppomux.envs.registry import entry_point, env_name, robot_task
from ppomux.envs.unity.settings import ENV_ID as UNITY
from ppomux.envs.vector import SocketVectorEnv
from ppomux.net.errors import PpomuxError

PAIRS = ("env_kwargs", "reward_weights")  # KEY=VALUE items, where later ones add to earlier ones
_Count = Annotated[int, Meta(ge=1, description="a whole number of at least 1")]
_Seconds = Annotated[float, Meta(gt=0, le=1e9, description="a number of seconds above 0")]


@dataclass
class Recipe:
    """Its fields are flags of every command that makes an env. Checkpoints and exports store them as they are here."""

    named: ClassVar[frozenset[str]]  # on an instance: the flags that its constructor was given

    # --- env
    env_id: str = ""
    """a robot task or any Gymnasium env, as Name-v0 or module:Name-v0"""
    _: KW_ONLY
    env_kwargs: tuple[str, ...] = ()
    """arguments for the env, as KEY=VALUE ... or one JSON object"""
    wrappers: tuple[str, ...] = ()
    """put these around a Gymnasium env, innermost first, as module:Name or 'module:Name(ARGUMENTS)'"""
    action_repeat: _Count = 1
    """hold each action of a Gymnasium env for this many steps, and sum their rewards"""
    reward_weights: tuple[str, ...] = ()
    """other weights for a robot task's reward terms, as NAME=WEIGHT ..."""
    physics: Literal["draft", "exact"] = "exact"
    """draft leaves out what a robot task says it can do without; a run's evaluations are always exact"""

    # --- game
    agents: tuple[str, ...] = ()
    """the agents of a PettingZoo game that learn, by name or by group, as red for red_0 and red_1 (if none: all)"""
    opponent: tuple[str, ...] = ()
    """who plays the other agents: a run, an .onnx file, module:function or random. Each game draws one of these"""

    # --- server
    server: Literal["fast", "official", "native"] = "fast"
    """official is for a robot task; native gives each server one vector env, made by the id's vector_entry_point"""
    connect: str | None = None
    """use servers that run already, such as host:3100-3119,host2:3100"""
    envs_per_server: _Count | None = None
    """envs that share a server process (if None: at most one process per core)"""
    env_index: str | None = None
    """give each instance of a Gymnasium env its own number in this argument, as KEY or KEY=FIRST"""
    step_timeout: _Seconds | None = None
    """seconds after which a silent server counts as frozen (if None: 10 for robots, else 60)"""
    server_memory_limit: str | None = None
    """restart a server that grows past this size, such as 2G"""

    def __new__(cls, *_: Any, **flags: Any) -> Any:
        """Note which flags were named: one of those beats a tuned or saved value, even if it equals its default."""
        args = super().__new__(cls)
        vars(args)["named"] = frozenset(flags)
        return args

    def env_options(self) -> dict[str, Any]:
        """The recipe as keyword arguments of `ppomux.make`."""
        return {name: getattr(self, name) for name in SETTINGS if name != "opponent"} | {
            "env_kwargs": parse_pairs(self.env_kwargs, "--env-kwargs"),
            "reward_weights": parse_pairs(self.reward_weights, "--reward-weights"),
            "server_memory_limit": parse_size(self.server_memory_limit),
        }

    def make(self, num_envs: int, *, inherited: bool = False, **options: Any) -> SocketVectorEnv:
        """The servers of --connect make their own envs, and a new recipe takes their arguments and wrappers over.

        An `inherited` one must have the same, even where it has none. With `opposed=True`, the result is an `Opposed`.
        """
        envs = make(self.env_id, num_envs, **self.env_options() | options)
        if served := envs.description.get("served"):
            if inherited:
                envs.expect_served(self.env_options()["env_kwargs"], self.wrappers)
            self.env_kwargs, self.wrappers = tuple(served["env_kwargs"]), tuple(served["wrappers"])
        return cast(SocketVectorEnv, Opposed(envs)) if options.get("opposed") else envs


SETTINGS = tuple(field.name for field in fields(Recipe) if field.name != "env_id")


def inherit(earlier: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that pass from a stored recipe to a command that was `given` some flags, which then override them.

    All pass but `connect`, which says where servers happened to be. Another env gets those that it can take.
    """
    env_id = given.get("env_id") or earlier["env_id"]
    kept = {name: earlier[name] for name in SETTINGS if name in earlier and name != "connect"}
    if env_name(env_id) != env_name(earlier["env_id"]):
        kept = _for_another_env(env_id, kept)
    ours = parse_pairs(given.get("env_kwargs", ()), "--env-kwargs")
    for key, value in parse_pairs(kept.get("env_kwargs", ()), "env_kwargs").items():
        if key not in ours and (_names_a_program(value) or (key == "path" and value and env_name(env_id) == UNITY)):
            raise PpomuxError(
                f"the stored settings name a program, which only you can have started: add --env-kwargs {key}={value!r}"
            )
    return {"env_id": env_id} | kept


def _for_another_env(env_id: str, settings: dict[str, Any]) -> dict[str, Any]:
    task = robot_task(env_id)
    own = ("reward_weights", "server") if task else ("wrappers", "action_repeat", "env_index")
    fitting = ("env_kwargs", "envs_per_server", "step_timeout", "server_memory_limit", *own)
    kept = {name: settings[name] for name in fitting if settings.get(name) and settings[name] != getattr(Recipe, name)}
    if kept.get("server") == "native":
        del kept["server"]
    if "env_kwargs" in kept or "env_index" in kept:
        entry: Any = task or entry_point(env_id)
        parameters = inspect.signature(load_env_creator(entry) if isinstance(entry, str) else entry).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            takes = {*parameters, "max_episode_steps", task and task.searched}
            _keep_only(takes, kept, "env_kwargs", env_id)
            if kept.get("env_index", "").partition("=")[0] not in takes:
                kept.pop("env_index", None)
    _keep_only(set(getattr(task, "weights", ())), kept, "reward_weights", env_id)
    return kept


def _keep_only(keys: set, settings: dict[str, Any], name: str, env_id: str) -> None:
    pairs = parse_pairs(settings.get(name, ()), name)
    if unknown := sorted(pairs.keys() - keys):
        logging.getLogger("ppomux").warning("%s has no %s, so that is left out of %s", env_id, ", ".join(unknown), name)
        settings[name] = tuple(f"{key}={value!r}" for key, value in pairs.items() if key in keys)


def _names_a_program(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_names_a_program, value.values() if isinstance(value, dict) else value))
    paths = [os.path.expanduser(text) for text in (value, *value.split()[:1])] if isinstance(value, str) else []
    return any(os.path.isfile(path) and os.access(path, os.X_OK) for path in paths)
