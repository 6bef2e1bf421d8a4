"""Serves a table of envs to each connection. Which env is fixed when the server starts; no client can choose it."""

import contextlib
import functools
import itertools
import json
import logging
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import gymnasium as gym
import msgspec
import numpy as np

from ppomux.envs import seats, values
from ppomux.envs.batches import take
from ppomux.envs.remote import wire
from ppomux.envs.remote.maker import EnvMaker, seed_globals
from ppomux.envs.remote.native import Native
from ppomux.envs.remote.separate import Separate, close_all
from ppomux.envs.remote.table import Answer, Table
from ppomux.envs.remote.worlds import Worlds
from ppomux.net.errors import PpomuxError, ProtocolError
from ppomux.net.mux import Connection, Mux
from ppomux.net.pool import MORE

logger = logging.getLogger("ppomux")  # unlike print, it outlives a closed pipe and a full disk
_Seed = Annotated[int, msgspec.Meta(ge=0)]


class Wishes(msgspec.Struct):
    """What a greeting asks for."""

    seats: Annotated[int, msgspec.Meta(ge=1)] = 1
    repeat: Annotated[int, msgspec.Meta(ge=1, lt=1 << 16)] = 1  # how often to apply each action
    settings: list[tuple[int, str]] = []  # seats, each with a call that `set_attr` made on an earlier connection
    # For a game of several agents: who learns, whether the others have opponents, and how many seats a world has.
    agents: list[str] = []
    opposed: bool = False
    together: Annotated[int, msgspec.Meta(ge=1)] | None = None  # if None, the client only wants the game's lineup
    # Only the process that started a server may number its envs, and seed the global generators that make them.
    number: int = 0
    seed: _Seed | None = None

    def seed_of(self, number: int) -> int | None:
        return None if self.seed is None else int(np.random.SeedSequence([self.seed, number]).generate_state(1)[0])


# Opens a table for some wishes, with these numbers for its envs. It calls the last argument as a sign of life.
Opener = Callable[[Wishes, Sequence[int], Callable[[], None]], Table]


def open_table(maker: EnvMaker, wishes: Wishes, numbers: Sequence[int], still_busy: Callable[[], None]) -> Table:
    envs: list[Any] = []
    if maker.kind == "game":
        numbers = (
            [number // wishes.together for number in numbers[:: wishes.together]] if wishes.together else numbers[:1]
        )
    if maker.makes_table:
        if (seed := wishes.seed_of(numbers[0])) is not None:
            seed_globals(seed)
        return maker.make(numbers[0], count=len(numbers), agents=wishes.agents, opposed=wishes.opposed)
    try:
        for number in numbers[: 1 if maker.kind == "native" else None]:
            if (seed := wishes.seed_of(number)) is not None:
                seed_globals(seed)
            envs.append(maker.make(number, len(numbers)))
            still_busy()
        if maker.kind == "native":
            return Native(envs[0], maker.name)
        if maker.kind == "game":
            return Worlds(envs, numbers, maker.name, wishes.agents, wishes.opposed)
        return Separate(envs, maker.name, wishes.repeat)
    except BaseException:
        close_all(envs)
        raise


@dataclass
class _Guest:
    table: Table
    numbers: Sequence[int]
    seated: bool


class Server:
    def __init__(
        self, opener: Opener, limit: int, *, own: bool = False, hello: dict[str, Any] | None = None, game: bool = False
    ) -> None:
        """It has at most `limit` seats. With `own`, the client started us. `hello` overrides what tables announce."""
        self._game = game
        self._opener, self._limit, self._own, self._hello = opener, limit, own, hello or {}
        self._guests: dict[Connection, _Guest] = {}

    @staticmethod
    def of(maker: EnvMaker, *, own: bool = False, allow_calls: bool = False) -> "Server":
        hello: dict[str, Any] = {} if own or allow_calls else {"calls": False}
        if not own:  # its client stores these, to make the same env later
            kwargs = [f"{key}={value!r}" for key, value in maker.kwargs.items() if key != "render_mode"]
            hello["served"] = {"env_kwargs": kwargs, "wrappers": list(maker.wrappers)}
            hello |= {} if maker.kwargs.get("render_mode") == "rgb_array" else {"draws": False}
        opener = functools.partial(open_table, maker)
        return Server(opener, maker.seats_per_server, own=own, hello=hello, game=maker.kind == "game")

    def serve(self, listener: socket.socket) -> None:
        """Serve until SIGTERM or Ctrl-C, then close every env."""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        self._mux = Mux(wire.MAX_FRAME, listener)
        try:
            while True:
                for connection, requests in self._mux.next_requests():
                    if isinstance(requests, list):
                        self._serve(connection, requests)
                    if connection.closed:
                        self._close(connection)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            for connection in list(self._guests):
                self._close(connection)

    def _serve(self, connection: Connection, requests: list[bytes]) -> None:
        send, answer = functools.partial(self._mux.send, connection), None
        try:
            for request in requests:
                if connection.closed:
                    return
                guest = self._guests.get(connection)
                if not guest or (not guest.seated and request.startswith(wire.GREETINGS[wire.SEATED])):
                    send(self._greet(connection, request))
                    continue
                if request[:1] == wire.PROGRESS and len(request) > wire.PROGRESS_HEAD.size:
                    guest.table.set_progress(wire.PROGRESS_HEAD.unpack_from(request)[1])
                    request = request[wire.PROGRESS_HEAD.size :]
                if guest.seated:
                    answer = answer or Answer(guest.table.size, send)
                    answer.finish(_for_seats(guest.table, request, answer))
                else:
                    send(_for_one_env(guest.table, request))
            if answer:
                answer.flush()
        except Exception as error:
            send(bad_news(error))
            self._mux.drop(connection)

    def _greet(self, connection: Connection, request: bytes) -> bytes:
        """A client that was told of seats greets again, to have them in place of its one env."""
        self._close(connection)
        version, asked = wire.read_greeting(request)
        seated = version == wire.SEATED
        if self._game and not seated:  # its spaces depend on who learns, which only a greeting for seats can say
            return wire.GREETINGS[version] + json.dumps({"seats": True}).encode()
        wishes = _checked(asked if seated else {}, Wishes)
        taken = {number for guest in self._guests.values() for number in guest.numbers}
        if len(taken) + wishes.seats > self._limit:
            raise PpomuxError(f"a server has at most {self._limit:,} seats")
        if not self._own:
            wishes.number, wishes.seed = 0, None
        free = (number for number in itertools.count(wishes.number) if number not in taken)
        numbers = list(itertools.islice(free, wishes.seats))
        table = self._opener(wishes, numbers, lambda: self._mux.send(connection, MORE) if seated else None)
        self._guests[connection] = _Guest(table, numbers, seated)
        table.hello |= self._hello | {"seats": True}
        connection.backlog += table.size * (table.observations.size + (1 << 20))  # an answer or a picture for each
        for seat, setting in wishes.settings if table.hello.get("calls") else ():
            table.call(seat, values.decode(setting))
        return wire.GREETINGS[version] + json.dumps(values.plain(table.hello, "the env's metadata")).encode()

    def _close(self, connection: Connection) -> None:
        if guest := self._guests.pop(connection, None):
            with _undisturbed():
                close_all([guest.table])


def _for_seats(table: Table, request: bytes, answer: Answer) -> bytes | None:
    """Carry a request out. Return its answer, unless that is made of outcomes."""
    mark = request[:1]
    if mark == wire.STEP:
        where, count, at = seats.read_head(request, table.size)
        actions = table.actions.rows(request, at, count)
        if len(request) == at + actions.size + count:
            restart = np.frombuffer(request, np.uint8, count, at + actions.size) != 0
            if wrong := [words for row, words in table.actions.not_finite(actions).items() if not restart[row]]:
                raise ProtocolError(wrong[0])
            table.step(where, actions, restart, answer)
            return None
    elif mark == wire.RESET:
        where, count, at = seats.read_head(request, table.size)
        starts = _checked(wire.parse_json(request[at:]).get("starts"), list[tuple[_Seed | None, dict | None]])
        if len(starts) == count > 0:
            table.reset(seats.listed(where, table.size), starts, answer)
            return None
    elif len(request) >= wire.QUESTION_HEAD.size and (seat := wire.QUESTION_HEAD.unpack_from(request)[1]) < table.size:
        if mark == wire.PICTURE:
            return table.picture(seat)
        if mark == wire.CALL and table.hello.get("calls"):
            return wire.CALL + table.call(seat, values.decode(request[wire.QUESTION_HEAD.size :]))
    raise ProtocolError(f"sent an unknown request: {request[:20]!r}")


def _for_one_env(table: Table, request: bytes) -> bytes:
    """The answer in version 1 of the protocol."""
    if not isinstance(table, Separate):
        raise PpomuxError("these envs move together, so they need seats: greet with version 2")
    mark = request[:1]
    if request == wire.PICTURE:
        return table.picture(0)
    if mark == wire.STEP and len(request) == wire.STEP_HEAD.size + table.actions.size:
        table.repeat = max(1, wire.STEP_HEAD.unpack_from(request)[1])
        action = table.actions.rows(request, wire.STEP_HEAD.size, 1)
        if wrong := table.actions.not_finite(action):
            raise ProtocolError(wrong[0])
        observation, reward, *endings, info = table.step_one(0, take(table.actions.unpack(action), 0))
    elif mark == wire.RESET and len(request) >= wire.RESET_HEAD.size:
        _, seeded, seed = wire.RESET_HEAD.unpack_from(request)
        options = wire.parse_json(text) if (text := request[wire.RESET_HEAD.size :]) else None
        observation, reward, *endings, info = table.reset_one(0, (seed if seeded else None, options))
    else:
        raise ProtocolError(f"sent an unknown request: {request[:20]!r}")
    return wire.OUTCOME_HEAD.pack(wire.OUTCOME, *endings, reward) + observation + wire.pack_info(info)


def _checked(value: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ProtocolError(f"sent a bad request: {error}") from None


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Put SIGTERM off. A client hangs up and then stops its server, which must not cut `close` short."""
    noted: list[int] = []
    previous = signal.signal(signal.SIGTERM, lambda number, _: noted.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
        if noted:
            signal.raise_signal(signal.SIGTERM)


def bad_news(error: Exception) -> bytes:
    if isinstance(error, ProtocolError):
        mark, text = wire.REFUSAL, f"this server is for a Gymnasium env (see --env-id), and the client {error}"
    elif isinstance(error, PpomuxError | gym.error.DependencyNotInstalled):
        mark, text = wire.REFUSAL, str(error)
    else:
        mark, text = wire.EXCEPTION, "".join(traceback.format_exception(error)).rstrip()
    logger.warning("%s", text)
    return mark + text.encode(errors="replace")
