"""What is learned: simulators behind sockets, as one Gymnasium vector env. Nothing here imports torch."""

import ppomux.envs.catalog  # noqa: F401
from ppomux.envs.driver import SimulatorError
from ppomux.envs.factory import make
from ppomux.envs.registry import register_task, set_defaults
from ppomux.envs.robocup.controller import Controller, Mirror
from ppomux.envs.robocup.draft import Draft
from ppomux.envs.robocup.noise import Noise
from ppomux.envs.robocup.scene import Change
from ppomux.envs.robocup.skill import Skill
from ppomux.envs.robocup.t1 import Percept
from ppomux.envs.robocup.task import Robot, Task
from ppomux.envs.robocup.tasks.walk import Walk
from ppomux.envs.trials import Trial, Trials
from ppomux.envs.unity.side_channels import SideChannel
from ppomux.envs.vector import SocketVectorEnv
from ppomux.net.errors import PpomuxError, ServerError

__all__ = [
    "Change",
    "Controller",
    "Draft",
    "Mirror",
    "Noise",
    "Percept",
    "PpomuxError",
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
    "make",
    "register_task",
    "set_defaults",
]
