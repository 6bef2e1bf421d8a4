"""How a server makes each of its Gymnasium or PettingZoo envs."""

import contextlib
import functools
import pickle
import random
import sys
import warnings
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from ppomux.envs import graphics
from ppomux.envs.literals import parse_call
from ppomux.envs.registry import GameSpec, TableSpec, env_name, find_spec, import_users_module, robot_task
from ppomux.envs.seats import MAX_NATIVE_SEATS, MAX_SEATS
from ppomux.net.errors import PpomuxError


@dataclass
class EnvMaker:
    env_id: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: tuple[str, ...] = ()
    index: str | None = None  # KEY or KEY=FIRST: the argument that numbers the instances
    native: bool = False  # one vector env for all its seats, even where the id has an ordinary env too
    spec: EnvSpec | None = None  # if None, the id is looked up
    classes: dict[str, Any] = field(default_factory=dict)  # wrappers that a server could not import

    def __post_init__(self) -> None:
        for text in self.wrappers:
            parse_call(text, "--wrappers")
        self._numbered(0)

    @property
    def name(self) -> str:
        return env_name(self.env_id)

    @functools.cached_property
    def kind(self) -> Literal["separate", "native", "game"]:
        spec = self.spec or find_spec(self.env_id)
        if isinstance(spec, GameSpec) and not self.native:
            if self.wrappers:
                raise PpomuxError(f"--wrappers is for Gymnasium envs: register a function that wraps {self.env_id}")
            return "game"
        if not self.native and spec.entry_point:
            return "separate"
        if not spec.vector_entry_point:
            raise PpomuxError(f"--server native needs an id with a vector_entry_point, and {self.env_id} has none")
        if self.wrappers:
            raise PpomuxError(f"--wrappers is for ordinary Gymnasium envs, and {self.env_id} is a native vector env")
        return "native"

    @property
    def seats_per_server(self) -> int:
        return MAX_NATIVE_SEATS if self.kind == "native" or self.makes_table else MAX_SEATS

    @functools.cached_property
    def makes_table(self) -> bool:
        return isinstance(self.spec or find_spec(self.env_id), TableSpec)

    def make(self, number: int, seats: int = 1, **table: Any) -> Any:
        """An env, one world of a game, a native vector env with so many seats, or a whole table."""
        kwargs: dict[str, Any] = self.kwargs | self._numbered(number) | table
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                spec = self.spec or find_spec(self.env_id)
                if self.kind == "native":
                    return gym.make_vec(spec, seats, "vector_entry_point", **kwargs)
                if isinstance(spec, GameSpec):
                    return spec.make(**kwargs)
                env = gym.make(spec, **kwargs)
        except TypeError as error:
            if "unexpected keyword argument" not in str(error):
                raise
            raise PpomuxError(f"bad --env-kwargs: {str(error).partition(' was raised from')[0]}") from None
        for text in self.wrappers:
            env = _wrap(env, text, self.classes.get(text))
        return env

    def packed(self) -> bytes:
        """For a server that this process starts, and no other: all it needs to make the env that we would make.

        That includes classes and registrations that exist only here, in a script or a notebook.
        """
        others = {}  # the other registered envs, as this one may make them in turn
        for name, spec in gym.registry.items():
            if (isinstance(spec.entry_point, str) or _is_local(spec.entry_point)) and not robot_task(name):
                with contextlib.suppress(Exception):
                    others[name] = cloudpickle.dumps(_portable(spec))
        classes = {text: _wrapper_class(text) for text in self.wrappers if text.startswith("__main__")}
        try:
            maker = cloudpickle.dumps(replace(self, spec=_portable(find_spec(self.env_id)), classes=classes))
        except (AttributeError, TypeError, pickle.PicklingError) as error:
            raise PpomuxError(f"{self.env_id} or its arguments cannot be sent to its servers: {error}") from None
        return pickle.dumps((self.env_id.rpartition(":")[0], self.kwargs.get("render_mode"), maker, others))

    @staticmethod
    def unpacked(data: bytes) -> "EnvMaker":
        module, render_mode, maker, others = pickle.loads(data)
        graphics.prepare_for(render_mode)
        with contextlib.suppress(ModuleNotFoundError):  # a script's classes need no import: they were pickled
            import_users_module(module or "gymnasium")
        for name in others.keys() - gym.registry.keys():
            with contextlib.suppress(Exception):
                gym.registry[name] = pickle.loads(others[name])
        return pickle.loads(maker)

    def _numbered(self, number: int) -> dict[str, int]:
        if self.index is None:
            return {}
        key, equals, first = (part.strip() for part in self.index.partition("="))
        if not key.isidentifier() or (equals and not first.isdecimal()):
            raise PpomuxError(f"bad --env-index {self.index!r}: expected an argument's name, or NAME=FIRST_NUMBER")
        if key in self.kwargs:
            raise PpomuxError(f"{key} is in both --env-kwargs and --env-index: use --env-index {key}=FIRST_NUMBER")
        return {key: int(first or 0) + number}


def _is_local(entry_point: Any) -> bool:
    return getattr(entry_point, "__module__", "") == "__main__"


def _portable(spec: EnvSpec) -> EnvSpec:
    """A server has another `__main__`, so an entry point there must travel as itself and not by its name."""
    entries = {key: str(getattr(spec, key)) for key in ("entry_point", "vector_entry_point")}
    local: dict[str, Any] = {
        key: load_env_creator(name) for key, name in entries.items() if name.startswith("__main__:")
    }
    return replace(spec, **local)


def _wrapper_class(text: str) -> Any:
    name = parse_call(text, "--wrappers")[0]
    module, _, attribute = name.replace(":", ".").rpartition(".")
    try:
        wrapper = getattr(import_users_module(module or "gymnasium.wrappers"), attribute)
    except (AttributeError, ModuleNotFoundError) as error:
        raise PpomuxError(f"unknown wrapper {name}: {error}") from None
    # A checkpoint names its wrappers, so this must not be a way to call any function at all.
    if not (isinstance(wrapper, type) and issubclass(wrapper, gym.Wrapper)):
        raise PpomuxError(f"bad --wrappers: {name} is not a subclass of gymnasium.Wrapper")
    return wrapper


def _wrap(env: gym.Env, text: str, wrapper: Any) -> gym.Env:
    wrapper, (_, args, kwargs) = wrapper or _wrapper_class(text), parse_call(text, "--wrappers")
    try:
        return wrapper(env, *args, **kwargs)
    except (AssertionError, TypeError, ValueError) as error:
        raise PpomuxError(f"bad --wrappers {text}: {' '.join(str(error).split()) or 'it rejects this env'}") from None


def seed_globals(seed: int) -> None:
    """Many envs draw from the process's own generators rather than from `np_random`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
