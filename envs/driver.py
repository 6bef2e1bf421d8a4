"""What `SocketVectorEnv` needs to know about a kind of simulator."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from ppomux.net.errors import PpomuxError

Info = dict[str, Any]
Results = tuple[Any, np.ndarray, np.ndarray, np.ndarray, Info]  # observations, rewards, terminated, truncated, info
CRITIC_INPUTS = "critic_inputs"  # the info key of the values that only the critic may see


class SimulatorError(PpomuxError):
    """The user's env raised an exception in its server. The message holds its traceback."""


def cannot_draw(error: Exception) -> str:
    cause = " ".join(str(error).split())[:120]
    return f"MuJoCo cannot draw here: install OSMesa (apt install libosmesa6), and leave MUJOCO_GL unset ({cause})"


class Driver(ABC):
    """Speaks one protocol for all of a vector env's connections. It does no I/O: bytes in, bytes out.

    Each message gets one answer. A method that is given an answer raises `ProtocolError` if it is not a good one.
    It also has the `LinkRules` that a pool asks for.
    """

    observation_space: gym.Space
    action_space: gym.Space
    description: dict[str, Any]  # JSON that checkpoints and exports carry
    max_episode_steps: int | None = None  # where the env is known to have a time limit

    max_frame: int
    timeout: float  # default seconds to wait for an answer
    stop_grace: float
    greeting_delay = 0.0

    @abstractmethod
    def greeting(self, env: int) -> bytes: ...

    @abstractmethod
    def takes_trunks(self, answer: bytes | None) -> bool: ...

    @abstractmethod
    def hint(self, reason: str) -> str: ...

    @abstractmethod
    def welcome(self, env: int, answer: bytes) -> None:
        """Take the answer to the greeting."""

    @abstractmethod
    def reset_messages(self, env: int, seed: int | None, options: Info | None) -> Sequence[bytes]:
        """All the messages of a reset. They are sent at once."""

    @abstractmethod
    def step_messages(self, ids: np.ndarray, actions: Any) -> Sequence[bytes]:
        """One message per env."""

    @abstractmethod
    def read_reset(self, env: int, answers: Sequence[bytes]) -> None:
        """Take the answers to a reset."""

    @abstractmethod
    def read_step(self, env: int, answer: bytes) -> None:
        """Take the answer to a step. A bad one must leave the last good one in place."""

    @abstractmethod
    def results(self, ids: np.ndarray, stepped: np.ndarray) -> Results:
        """The outcome for `ids`, in new arrays. Where `stepped` is false there is no reward and no ending."""

    @abstractmethod
    def render_message(self) -> bytes | None:
        """The message that asks the server for a picture, or None if the driver draws it alone."""

    @abstractmethod
    def render(self, env: int, answer: bytes | None) -> np.ndarray:
        """An RGB picture of one env."""

    def call_message(self, env: int, request: Info) -> bytes:
        """The message that calls a method of an env, or gets or sets an attribute."""
        raise PpomuxError("call, get_attr and set_attr are for Gymnasium envs")

    def call_result(self, env: int, request: Info, answer: bytes) -> Any:
        raise NotImplementedError

    def set_progress(self, share: float) -> None:  # noqa: B027 (most simulators have no use for it)
        """Take the share of training that is done."""

    def close(self) -> None:  # noqa: B027 (most drivers hold nothing)
        """Free what the driver holds."""
