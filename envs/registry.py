"""Env ids: registering robot tasks, and finding what an id stands for."""

import contextlib
import copy
import difflib
import importlib
import importlib.util
import inspect
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from ppomux.envs.robocup.controller import Controller
from ppomux.envs.robocup.task import Task
from ppomux.net.errors import PpomuxError, install_advice

_DEFAULTS: dict[str, dict[str, Any]] = {}
_TASKS: dict[str, type[Task]] = {}
_CLASSES: dict[str, type] = {}  # env classes that were given in place of an id
_GAME_DEFAULTS = {"eval_episodes": 100}  # a win or a loss says much less than a return does
_ROBOT_ENV = "ppomux.envs.robocup.single:RobotEnv"


class UnknownEnvError(PpomuxError):
    pass


class GameSpec(EnvSpec):
    """Its entry point makes a PettingZoo env."""

    def make(self, **kwargs: Any) -> Any:
        try:
            creator: Any = load_env_creator(self.entry_point) if isinstance(self.entry_point, str) else self.entry_point
        except ModuleNotFoundError as error:
            advice = f": run pip install 'pettingzoo[{self.namespace}]'" * str(self.entry_point).startswith(
                "pettingzoo."
            )
            raise PpomuxError(f"{self.id} needs the module {error.name}{advice}") from None
        return creator(**copy.deepcopy(self.kwargs) | kwargs)


class TableSpec(GameSpec):
    """Its entry point makes the table for all the worlds of a server, from their number, --agents and `opposed`.

    It also takes `physics` and `reward_weights`. Gymnasium has no form for such an env, and does not know its id.
    """


TABLES: dict[str, TableSpec] = {}


def register_task(env_id: str, task: type[Task]) -> None:
    """Make a robot task known to `--env-id`, `ppomux.make`, `gym.make` and `gym.make_vec`."""
    gym.register(
        env_id,
        _ROBOT_ENV,
        vector_entry_point="ppomux.envs.factory:make_robots",
        max_episode_steps=task.max_episode_steps,
        kwargs={"task": env_id},
    )
    _TASKS[env_id] = task
    set_defaults(env_id, **{"scale_actions": False} | task.defaults)  # a task has its own action_scale


def id_of(env: str | type) -> str:
    """An id as it is, and a class as module:Class, by which it is found again."""
    if not isinstance(env, type):
        return env
    _CLASSES[env_id := f"{env.__module__}:{env.__name__}"] = env
    return env_id


def set_defaults(env_id: str, **flags: Any) -> None:
    """Give an env tuned values for the trainers' flags. They add to those that it has."""
    _DEFAULTS.setdefault(env_name(env_id), {}).update(flags)


def env_name(env_id: str) -> str:
    """The id without its `module:`."""
    return env_id.rpartition(":")[2]


def import_users_module(name: str) -> ModuleType:
    """Import from the working directory if the module is there, even if an installed package has the same name."""
    if name.endswith(".__main__"):  # a stored file can name modules, and importing such a one would run a program
        raise PpomuxError(f"{name} is a program, and not a module to import")
    here, top = os.getcwd(), name.partition(".")[0]
    ours = Path(here, *name.split("."))
    if top != name and top not in sys.modules and (ours.with_suffix(".py").is_file() or ours.is_dir()):
        # Python ranks a folder that has no __init__.py below any installed package, such as osim-rl's `envs`.
        spec = PathFinder.find_spec(top, [here])
        if spec and not spec.has_location and (other := PathFinder.find_spec(top)) and other.has_location:
            sys.modules[top] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, here)
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(here)
        if here not in sys.path:  # last, for what that module imports later: it must not hide what we import
            sys.path.append(here)


def find_spec(env_id: str) -> EnvSpec:
    """Look up `Name-v0`, `module:Name-v0` or `module:Class`. The module may lie in the working directory."""
    module, _, name = env_id.rpartition(":")
    if module == "envpool":
        if not importlib.util.find_spec("envpool"):
            raise PpomuxError(f"{env_id} needs EnvPool: run {install_advice('envpool')}")
        return EnvSpec(name, vector_entry_point="ppomux.envs.remote.native:EnvPool", kwargs={"task": name})
    if env_id in TABLES:
        return TABLES[env_id]
    found = _CLASSES.get(env_id)
    if module and not found:
        if not all(part.isidentifier() for part in module.split(".")) or module.endswith(".py"):
            raise UnknownEnvError(f"unknown env {env_id}: expected a module's name before the colon, not a file's")
        try:
            found = getattr(import_users_module(module), name, None)
        except ModuleNotFoundError as error:
            advice = f": run {install_advice('pettingzoo')}" * (error.name == "pettingzoo")
            raise UnknownEnvError(f"unknown env {env_id}: there is no module named {error.name!r}{advice}") from None
    if isinstance(found, type) and issubclass(found, gym.Env):
        return EnvSpec(name, cast(Any, found))
    if isinstance(found, type) and issubclass(found, gym.vector.VectorEnv):
        return EnvSpec(name, vector_entry_point=cast(Any, found))
    if isinstance(found, type) and issubclass(found, Task) and _TASKS.get(name) is not found:
        gym.registry.pop(name, None)
        register_task(name, found)
    games: dict[str, Any] = {}
    if zoo := sys.modules.get("pettingzoo"):  # a module that has a game has imported it
        if isinstance(found, type) and issubclass(found, zoo.AECEnv | zoo.ParallelEnv):
            return GameSpec(name, cast(Any, found))
        games = zoo.aec_registry | zoo.parallel_registry  # where a game has both forms, the parallel one is faster
        if name not in gym.registry and (game := games.get(name)):
            limit = {} if game.max_cycles in (None, -1) else {"max_cycles": game.max_cycles}
            return GameSpec(name, game.entry_point, kwargs=limit | game.kwargs)
    if name not in gym.registry:
        close = difflib.get_close_matches(name, [*gym.registry, *TABLES, *games], 1)
        raise UnknownEnvError(f"unknown env {env_id}" + (f": did you mean {close[0]}?" if close else ""))
    return gym.registry[name]


def robot_task(env_id: str) -> type[Task] | None:
    """The task behind an id, or None for any other env, also one that only a remote server knows."""
    try:
        spec = find_spec(env_id)
    except UnknownEnvError:
        return None
    return _TASKS.get(spec.kwargs["task"]) if spec.entry_point == _ROBOT_ENV else None


def is_game(env_id: str) -> bool:
    with contextlib.suppress(UnknownEnvError):
        return isinstance(find_spec(env_id), GameSpec)
    return False


def entry_point(env_id: str) -> Any:
    spec = find_spec(env_id)
    return spec.entry_point or spec.vector_entry_point


def tuned_defaults(env_id: str) -> dict[str, Any]:
    game = is_game(env_id)  # this imports the module that registers it
    return (_GAME_DEFAULTS if game else {}) | _DEFAULTS.get(env_name(env_id), {})


def source_files(env_id: str) -> list[Path]:
    """The files that define an env, as far as they can be found without importing its simulator."""
    files: list[str | None] = [getattr(sys.modules.get(env_id.rpartition(":")[0]), "__file__", None)]
    with contextlib.suppress(UnknownEnvError, ImportError, OSError, TypeError, ValueError):
        entry = entry_point(env_id)
        if task := robot_task(env_id):
            classes = [*task.__mro__, *getattr(task, "controller_class", object).__mro__]
            for base in classes:
                with contextlib.suppress(OSError, TypeError):  # a class from a notebook has no file
                    files += [inspect.getsourcefile(base)] if issubclass(base, Task | Controller) else []
        elif isinstance(entry, str):
            spec = importlib.util.find_spec(entry.partition(":")[0])
            files.append(spec.origin if spec else None)
        elif entry:
            files.append(inspect.getsourcefile(entry))
    return list(dict.fromkeys(Path(file).resolve() for file in files if file and Path(file).is_file()))
