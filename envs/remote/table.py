"""What lies behind the seats of a connection, and how it answers. No I/O."""

import operator
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from ppomux.envs import seats
from ppomux.envs.driver import Info, Start
from ppomux.envs.graphics import cannot_draw
from ppomux.envs.remote import wire
from ppomux.envs.spaces_json import space_to_json
from ppomux.net.errors import PpomuxError
from ppomux.net.pool import MORE

Outcome = tuple[bytes, float, bool, bool, Info]  # one seat's packed observation, reward, two endings and info
PART = 1 << 22  # bytes of observations, above which an answer is sent in parts


class Answer:
    """Gathers the outcomes of some requests. Cheap envs run faster in a row than with a send after each.

    What has been held for a few milliseconds goes out ahead. So a slow env does not keep those before it from the
    client, and the client can tell a busy server from a frozen one.
    """

    def __init__(self, size: int, send: Callable[..., None]) -> None:
        self._size, self._send = size, send
        self._messages: list[bytes] = []
        self._held: dict[tuple, list[tuple[int, Outcome]]] = {}  # by the keys of their infos
        self._bytes, self._due = 0, time.monotonic() + seats.HOLD

    def add(self, seat: int, outcome: Outcome) -> None:
        self._held.setdefault(tuple(outcome[4]), []).append((seat, outcome))
        self._bytes += len(outcome[0])

    def keep_up(self) -> None:
        """Call this before work that may take long."""
        if self._bytes and (self._bytes > PART or time.monotonic() > self._due):
            self.flush()

    def add_batch(self, those: Sequence[int] | np.ndarray, outcomes: wire.Outcomes) -> None:
        most = max(1, PART // outcomes.observations.shape[1])
        for first in range(0, len(those), most):
            part = outcomes if len(those) <= most else outcomes.only(slice(first, first + most))
            self._messages.append(b"".join([seats.head(MORE, those[first : first + most], self._size), *part.pack()]))

    def finish(self, last: bytes | None = None) -> None:
        """End one request's answer, with its outcomes or with some other message."""
        self._pack()
        if last is None and self._messages and self._messages[-1][:1] == MORE:
            last = wire.OUTCOME + memoryview(self._messages.pop())[1:]
        self._messages.append(last or seats.head(wire.OUTCOME, (), self._size))

    def flush(self) -> None:
        self._pack()
        self._send(*self._messages)
        self._messages, self._bytes, self._due = [], 0, time.monotonic() + seats.HOLD

    def _pack(self) -> None:
        held, self._held = self._held, {}
        for rows in held.values():
            self._pack_alike(sorted(rows, key=operator.itemgetter(0)))

    def _pack_alike(self, rows: Sequence[tuple[int, Outcome]]) -> None:
        """Rows share a message if their infos make columns. Text does not, nor do arrays that differ in shape."""
        those, outcomes = zip(*rows, strict=True)
        observations, rewards, terminated, truncated, infos = zip(*outcomes, strict=True)
        info: Info = {}
        for key, first in infos[0].items():
            values = [theirs[key] for theirs in infos]
            if (column := wire.as_numbers(values)) is not None:
                info[key] = column
            elif len(rows) > 1 and any(isinstance(v, str) or wire.as_numbers(v) is not None for v in values):
                for row in rows:
                    self._pack_alike([row])
                return
            elif isinstance(first, str):
                info[key] = first
        packed = np.frombuffer(b"".join(observations), np.uint8).reshape(len(rows), -1)
        endings = np.fromiter(map(bool, terminated), bool), np.fromiter(map(bool, truncated), bool)
        self.add_batch(those, wire.Outcomes(np.array(rewards), packed, *endings, info))


class Table(ABC):
    """The envs at a connection's seats. Every seat that is reset or stepped gets one outcome, now or later.

    It is later if the seat must wait for others of its world to act. It then comes with the answer to their request.
    """

    def __init__(self, size: int, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.size = size
        self.observations = wire.Layout(observation_space, "observation")
        self.actions = wire.Layout(action_space, "action")
        self.hello: dict[str, Any] = {
            "observation_space": space_to_json(observation_space),
            "action_space": space_to_json(action_space),
        }

    @abstractmethod
    def reset(self, those: Sequence[int], starts: Sequence[Start], answer: Answer) -> None: ...

    @abstractmethod
    def step(self, where: seats.Rows, actions: np.ndarray, restart: np.ndarray, answer: Answer) -> None:
        """`actions` are rows of bytes. A seat that is to `restart` is reset, and its action ignored."""

    @abstractmethod
    def close(self) -> None: ...

    def set_progress(self, share: float) -> None:  # noqa: B027 (it is asked only of a table whose hello has "progress")
        """Take the share of training that is done."""

    def picture(self, seat: int) -> bytes:
        raise PpomuxError(f"{self.hello['env_id']} does not draw pictures")

    def call(self, seat: int, request: Any) -> bytes:
        """It is asked only of a table whose hello has "calls"."""
        raise NotImplementedError


def picture_message(env: Any, name: str, draw: Callable[[], Any]) -> bytes:
    if env.render_mode != "rgb_array" or "rgb_array" not in env.metadata.get("render_modes", ()):
        raise PpomuxError(f"{name} does not draw pictures here: that needs render_mode=rgb_array")
    try:
        picture = np.asarray(draw())
    except Exception as error:
        if not hasattr(env.unwrapped, "mujoco_renderer"):
            raise
        raise PpomuxError(cannot_draw(error)) from None
    if picture.ndim not in (2, 3) or picture.dtype.kind not in "biuf":
        raise PpomuxError(f"{name} must draw an array of rows, columns and colours, got {picture!r:.60}")
    if picture.dtype.kind in "bf" and picture.max() <= 1:
        picture = np.round(255.0 * picture)
    picture = np.atleast_3d(picture.clip(0, 255).astype(np.uint8))
    picture = picture[..., [0, 0, 0]] if picture.shape[2] < 3 else picture
    return wire.PICTURE_HEAD.pack(wire.PICTURE, *picture.shape[:2]) + picture[..., :3].tobytes()
