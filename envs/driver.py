"""What `SocketVectorEnv` needs to know about a kind of simulator."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from ppomux.envs.seats import MAX_SEATS, Rows
from ppomux.net.errors import PpomuxError
from ppomux.net.pool import Link

Info = dict[str, Any]
Results = tuple[Any, np.ndarray, np.ndarray, np.ndarray, Info]  # observations, rewards, terminated, truncated, info
Start = tuple[int | None, Info | None]  # a reset's seed and options
PLAIN_START: Start = (None, None)
CRITIC_INPUTS = "critic_inputs"  # the info key of the values that only the critic may see


class SimulatorError(PpomuxError):
    """The user's env raised an exception in its server. The message holds its traceback."""


class Arrival(NamedTuple):
    """The envs whose results have come with an answer."""

    envs: Rows
    spoiled: Mapping[int, str] = {}  # those of them whose values were no good, each with the reason


class Driver(ABC):
    """Speaks one protocol for all of a vector env's links. It does no I/O: bytes in, bytes out.

    A method that is given an answer raises `ProtocolError` if it is not a good one. The first few are the `LinkRules`
    that a pool asks for.
    """

    observation_space: gym.Space
    action_space: gym.Space
    description: dict[str, Any]  # JSON that checkpoints and exports carry
    max_episode_steps: int | None = None  # where the env is known to have a time limit
    can_draw = False  # an env like these would give pictures, if it were made to
    coupled = False  # the envs of a link share worlds, so one that is given no action holds the others up
    same_step = False  # a world cannot go on before an env whose episode has ended has its next first action
    seats_per_server = MAX_SEATS  # in a server that we start. 0 if it takes one env, and has no seats

    max_frame: int
    timeout: float  # default seconds to wait for an answer
    stop_grace: float
    greeting_delay = 0.0

    @abstractmethod
    def greeting(self, link: Link) -> bytes: ...

    @abstractmethod
    def offers_seats(self, answer: bytes) -> bool: ...

    @abstractmethod
    def welcome(self, link: Link, answer: bytes) -> None: ...

    @abstractmethod
    def hint(self, reason: str) -> str: ...

    @abstractmethod
    def reset_messages(self, link: Link, envs: np.ndarray, starts: Sequence[Start]) -> list[bytes]:
        """The messages that reset some of a link's envs."""

    @abstractmethod
    def encode(self, ids: np.ndarray, actions: Any, restart: np.ndarray | None) -> np.ndarray:
        """A row for each action. Those of the envs that `restart`, as their episode has ended, are ignored."""

    @abstractmethod
    def step_messages(self, link: Link, envs: np.ndarray, rows: np.ndarray, restart: np.ndarray | None) -> list[bytes]:
        """The messages that step some of a link's envs with their encoded actions, or restart them."""

    @abstractmethod
    def read(self, link: Link, answer: bytes) -> Arrival | None:
        """Take an answer to a step or a reset. Bad values must leave the last good ones in place."""

    @abstractmethod
    def results(self, ids: np.ndarray, stepped: np.ndarray) -> Results:
        """The outcome for `ids`, in new arrays. Where `stepped` is false there is no reward and no ending.

        The ids include every env that has arrived since the last call.
        """

    @abstractmethod
    def render_message(self, link: Link, env: int) -> bytes | None:
        """The message that asks the server for a picture, or None if the driver draws it alone."""

    @abstractmethod
    def render(self, env: int, answer: bytes | None) -> np.ndarray:
        """An RGB picture of one env."""

    def call_message(self, link: Link, env: int, request: Info) -> bytes:
        """The message that calls a method of an env, or gets or sets an attribute."""
        raise PpomuxError("call, get_attr and set_attr are for Gymnasium envs")

    def call_result(self, env: int, request: Info, answer: bytes) -> Any:
        raise NotImplementedError

    def set_progress(self, share: float) -> None:  # noqa: B027 (most simulators have no use for it)
        """Take the share of training that is done."""

    def close(self) -> None:  # noqa: B027 (most drivers hold nothing)
        """Free what the driver holds."""
