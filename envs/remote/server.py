"""Serves one Gymnasium env per connection. Which env is fixed when the server starts; no client can choose it."""

import contextlib
import itertools
import logging
import signal
import socket
import sys
import time
import traceback
from collections.abc import Iterator

import gymnasium as gym

from ppomux.envs.registry import env_name
from ppomux.envs.remote import wire
from ppomux.envs.remote.maker import EnvMaker, seed_globals
from ppomux.envs.remote.session import Session
from ppomux.net.errors import PpomuxError, ProtocolError
from ppomux.net.mux import Line, Mux

# Seconds that answers may be held back. Cheap envs run faster in a row than with a send after each.
HOLD = 0.003

logger = logging.getLogger("ppomux")  # unlike print, it outlives a closed pipe and a full disk


class Server:
    """With `own`, the client is the process that started us: its greetings number and seed the envs."""

    def __init__(self, maker: EnvMaker, *, own: bool = False, allow_calls: bool = False) -> None:
        self._maker, self._own, self._allow_calls = maker, own, own or allow_calls
        self._sessions: dict[Line, tuple[int, Session]] = {}  # each with its env's number
        self._held: list[tuple[Line, bytes]] = []

    def serve(self, listener: socket.socket) -> None:
        """Serve until SIGTERM or Ctrl-C, then close every env."""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        self._mux = Mux(wire.MAX_FRAME, listener)
        try:
            while True:
                self._serve_once()
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            for line in list(self._sessions):
                self._close(line)

    def open(self, number: int) -> Session:
        env = self._maker.make(number)
        try:
            return Session(env, env_name(self._maker.env_id), allow_calls=self._allow_calls)
        except BaseException:
            env.close()
            raise

    def _serve_once(self) -> None:
        events = self._mux.poll(1.0)  # a SIGTERM that comes just before the wait is only seen after it
        release_at = time.monotonic() + HOLD
        for line, requests in events:
            try:
                for request in requests if isinstance(requests, list) and not line.closed else ():
                    self._held.append((line, self._answer(line, request)))
                    if time.monotonic() > release_at:
                        release_at = self._release()
            except Exception as error:
                self._held.append((line, bad_news(error)))
                self._release()
                self._mux.drop(line)
            if line.closed and line in self._sessions:
                self._close(line)
        self._release()

    def _answer(self, line: Line, request: bytes) -> bytes:
        if known := self._sessions.get(line):
            return known[1].answer(request)
        rest = wire.check_greeting(request)
        if self._own and rest:
            wishes = wire.parse_json(rest)
            number = wishes["number"]
            for earlier in [other for other, (taken, _) in self._sessions.items() if taken == number]:
                self._mux.drop(earlier)  # the client has given it up, and its successor may need its port
                self._close(earlier)
            if wishes["seed"] is not None:
                seed_globals(wishes["seed"])
        else:
            taken = {number for number, _ in self._sessions.values()}
            number = next(free for free in itertools.count() if free not in taken)
        self._sessions[line] = number, self.open(number)
        return self._sessions[line][1].hello(None if self._own else self._made_with())

    def _made_with(self) -> dict[str, list[str]]:
        """The env's arguments and wrappers. A client that did not start us stores them, to make the same env later."""
        kwargs = [f"{key}={value!r}" for key, value in self._maker.kwargs.items() if key != "render_mode"]
        return {"env_kwargs": kwargs, "wrappers": list(self._maker.wrappers)}

    def _release(self) -> float:
        for line, message in self._held:
            self._mux.send(line, message)
        self._held.clear()
        self._mux.flush()
        return time.monotonic() + HOLD

    def _close(self, line: Line) -> None:
        with _undisturbed():
            try:
                self._sessions.pop(line)[1].env.close()
            except Exception:  # one env's failure to close must not cost the others
                logger.exception("an env failed to close")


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
