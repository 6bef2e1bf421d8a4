"""PPO over many simulator connections. docs/api.md describes these names. Importing them does not load torch."""

import importlib
from typing import TYPE_CHECKING, Any

from ppomux.envs import (
    Change,
    Controller,
    Draft,
    Mirror,
    Noise,
    Percept,
    PpomuxError,
    Robot,
    ServerError,
    SideChannel,
    SimulatorError,
    Skill,
    SocketVectorEnv,
    Task,
    Trial,
    Trials,
    Walk,
    make,
    register_task,
    set_defaults,
)

if TYPE_CHECKING:
    from ppomux.policy import Policy, load
    from ppomux.training import Result, train

_NEED_TORCH = {"Policy": "policy", "load": "policy", "Result": "training", "train": "training"}

__all__ = [
    "Change",
    "Controller",
    "Draft",
    "Mirror",
    "Noise",
    "Percept",
    "Policy",
    "PpomuxError",
    "Result",
    "Robot",
    "ServerError",
    "SideChannel",
    "SimulatorError",
    "Skill",
    "SocketVectorEnv",
    "Task",
    "Trial",
    "Trials",
    "Walk",
    "load",
    "make",
    "register_task",
    "set_defaults",
    "train",
]

if not TYPE_CHECKING:  # a type checker would take any name for granted

    def __getattr__(name: str) -> Any:
        if name not in _NEED_TORCH:
            raise AttributeError(f"module 'ppomux' has no attribute {name!r}")
        return getattr(importlib.import_module(f"ppomux.{_NEED_TORCH[name]}"), name)
