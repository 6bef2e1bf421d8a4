"""How a server makes each of its Gymnasium envs."""

import random
import sys
import warnings
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from ppomux.envs.literals import parse_call
from ppomux.envs.registry import find_spec, import_users_module
from ppomux.net.errors import PpomuxError


@dataclass
class Recipe:
    env_id: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: tuple[str, ...] = ()
    index: str | None = None  # KEY or KEY=FIRST: the argument that numbers the instances

    def __post_init__(self) -> None:
        for text in self.wrappers:
            parse_call(text, "--wrappers")
        self._numbered(0)

    def make(self, number: int) -> gym.Env:
        kwargs: dict[str, Any] = self.kwargs | self._numbered(number)
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                env = gym.make(find_spec(self.env_id), **kwargs)
        except TypeError as error:
            if "unexpected keyword argument" not in str(error):
                raise
            raise PpomuxError(f"bad --env-kwargs: {str(error).partition(' was raised from')[0]}") from None
        for text in self.wrappers:
            env = _wrap(env, text)
        return env

    def _numbered(self, number: int) -> dict[str, int]:
        if self.index is None:
            return {}
        key, equals, first = (part.strip() for part in self.index.partition("="))
        if not key.isidentifier() or (equals and not first.isdecimal()):
            raise PpomuxError(f"bad --env-index {self.index!r}: expected an argument's name, or NAME=FIRST_NUMBER")
        if key in self.kwargs:
            raise PpomuxError(f"{key} is in both --env-kwargs and --env-index: use --env-index {key}=FIRST_NUMBER")
        return {key: int(first or 0) + number}


def _wrap(env: gym.Env, text: str) -> gym.Env:
    name, args, kwargs = parse_call(text, "--wrappers")
    module, _, attribute = name.replace(":", ".").rpartition(".")
    try:
        wrapper = getattr(import_users_module(module or "gymnasium.wrappers"), attribute)
    except (AttributeError, ModuleNotFoundError) as error:
        raise PpomuxError(f"unknown wrapper {name}: {error}") from None
    # A checkpoint names its wrappers, so this must not be a way to call any function at all.
    if not (isinstance(wrapper, type) and issubclass(wrapper, gym.Wrapper)):
        raise PpomuxError(f"bad --wrappers: {name} is not a subclass of gymnasium.Wrapper")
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
