"""What `SocketVectorEnv` needs to know about a kind of simulator."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from ppomux.net.errors import PpomuxError

Info = dict[str, Any]
Results = tuple[Any, np.ndarray, np.ndarray, np.ndarray, Info]  # observations, rewards, terminated, truncated, info


class SimulatorError(PpomuxError):
    """The user's env raised an exception in its server. The message holds its traceback."""


class Driver(ABC):
    """Speaks one protocol for all of a vector env's connections. It does no I/O: bytes in, bytes out.

    Each message gets one answer. A method that is given an answer raises `ProtocolError` if it is not a good one.
    """

    observation_space: gym.Space
    action_space: gym.Space
    description: dict[str, Any]  # JSON that checkpoints and exports carry

    greeting: bytes  # the first message on a connection
    greeting_delay = 0.0  # seconds to hold it back from a server that we did not start
    refusal_hint: str  # added to the error when such a server hangs up on it
    max_frame: int
    timeout: float  # default seconds to wait for an answer

    @abstractmethod
    def welcome(self, env: int, answer: bytes) -> None:
        """Take the answer to the greeting."""

    @abstractmethod
    def reset_messages(self, env: int, seed: int | None, options: Info | None) -> Sequence[bytes]:
        """All the messages of a reset. They are sent at once, and only the last answer is read."""

    @abstractmethod
    def step_messages(self, ids: np.ndarray, actions: Any) -> Sequence[bytes]:
        """One message per env."""

    @abstractmethod
    def read(self, env: int, answer: bytes, *, reset: bool) -> None:
        """Take the answer to a step or a reset. A bad one must leave the last good one in place."""

    @abstractmethod
    def results(self, ids: np.ndarray, stepped: np.ndarray) -> Results:
        """The outcome for `ids`, in new arrays. Where `stepped` is false there is no reward and no ending."""

    @abstractmethod
    def render_message(self) -> bytes | None:
        """The message that asks the server for a picture, or None if the driver draws it alone."""

    @abstractmethod
    def render(self, env: int, answer: bytes | None) -> np.ndarray:
        """An RGB picture of one env."""

    def close(self) -> None:  # noqa: B027 (most drivers hold nothing)
        """Free what the driver holds."""
