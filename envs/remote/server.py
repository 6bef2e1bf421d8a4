"""Serves one Gymnasium env per connection. Which env is fixed when the server starts; no client can choose it."""

import json
import socket
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from ppomux.envs.registry import env_name, find_spec
from ppomux.envs.remote import wire
from ppomux.envs.spaces_json import space_to_json
from ppomux.net.errors import PpomuxError, ProtocolError
from ppomux.net.mux import Connection, Mux

# Seconds that answers may be held back. Cheap envs run faster in a row than with a send after each.
HOLD = 0.003


class Session:
    """One connection's env. It turns requests into answers, and does no I/O."""

    def __init__(self, env: gym.Env, name: str) -> None:
        self.env = env
        self.name = name
        self._observations, self._actions = wire.Layout(env.observation_space), wire.Layout(env.action_space)

    def hello(self) -> bytes:
        fps = self.env.metadata.get("render_fps")
        hello = {
            "env_id": self.name,
            "observation_space": space_to_json(self.env.observation_space),
            "action_space": space_to_json(self.env.action_space),
            "render_fps": fps and float(fps),
            "objectives": self.env.metadata.get("objectives"),
        }
        return wire.GREETING + json.dumps(hello).encode()

    def answer(self, request: bytes) -> bytes:
        kind = request[:1]
        if kind == wire.STEP and len(request) >= wire.STEP_HEAD.size:
            _, repeat = wire.STEP_HEAD.unpack_from(request)
            return self._step(self._actions.unpack(request[wire.STEP_HEAD.size :]), repeat)
        if kind == wire.RESET and len(request) >= wire.RESET_HEAD.size:
            _, seeded, seed = wire.RESET_HEAD.unpack_from(request)
            options = wire.parse_json(text) if (text := request[wire.RESET_HEAD.size :]) else None
            observation, info = self.env.reset(seed=seed if seeded else None, options=options)
            return self._outcome(observation, 0.0, False, False, info)
        if request == wire.PICTURE:
            return self._picture()
        raise ProtocolError(f"sent an unknown request: {request[:20]!r}")

    def _step(self, action: Any, repeat: int) -> bytes:
        total = 0.0
        for _ in range(max(1, repeat)):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return self._outcome(observation, total, terminated, truncated, info)

    def _outcome(self, observation: Any, reward: float, terminated: bool, truncated: bool, info: dict) -> bytes:
        if isinstance(mask := info.get("action_mask"), tuple):  # Gymnasium's form for MultiDiscrete: one per choice
            info = info | {"action_mask": np.hstack(mask)}
        head = wire.OUTCOME_HEAD.pack(wire.OUTCOME, terminated, truncated, reward)
        return head + self._observations.pack(observation) + wire.pack_info(info)

    def _picture(self) -> bytes:
        if self.env.render_mode != "rgb_array" or "rgb_array" not in self.env.metadata.get("render_modes", ()):
            raise PpomuxError(f"{self.name} does not draw pictures here: that needs render_mode=rgb_array")
        picture = np.asarray(self.env.render(), np.uint8)
        return wire.PICTURE_HEAD.pack(wire.PICTURE, *picture.shape[:2]) + picture[..., :3].tobytes()


def session_maker(env_id: str, env_kwargs: dict[str, Any]) -> Callable[[], Session]:
    def make() -> Session:
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                env = gym.make(find_spec(env_id), **env_kwargs)
        except TypeError as error:
            if "unexpected keyword argument" not in str(error):
                raise
            raise PpomuxError(f"bad --env-kwargs: {str(error).partition(' was raised from')[0]}") from None
        return Session(env, env_name(env_id))

    return make


def serve(listener: socket.socket, make_session: Callable[[], Session]) -> None:
    """Serve until the process ends, then close every env."""
    mux = Mux(wire.MAX_FRAME, listener)
    sessions: dict[Connection, Session] = {}
    held: list[tuple[Connection, bytes]] = []

    def answer(connection: Connection, request: bytes) -> bytes:
        if connection in sessions:
            return sessions[connection].answer(request)
        wire.check_greeting(request)
        sessions[connection] = make_session()
        return sessions[connection].hello()

    def release() -> float:
        for connection, message in held:
            mux.send(connection, message)
        held.clear()
        return time.monotonic() + HOLD

    try:
        while True:
            events = mux.poll(None)
            release_at = time.monotonic() + HOLD
            for connection, requests in events:
                try:
                    for request in requests if isinstance(requests, list) else ():
                        held.append((connection, answer(connection, request)))
                        if time.monotonic() > release_at:
                            release_at = release()
                except Exception as error:
                    held.append((connection, _bad_news(error)))
                    release()
                    mux.drop(connection)
                if connection.closed and connection in sessions:
                    _close(sessions.pop(connection))
            release()
    finally:
        for session in sessions.values():
            _close(session)


def _bad_news(error: Exception) -> bytes:
    if isinstance(error, ProtocolError):
        mark, text = wire.REFUSAL, f"this server is for a Gymnasium env (see --env-id), and the client {error}"
    elif isinstance(error, PpomuxError | gym.error.DependencyNotInstalled):
        mark, text = wire.REFUSAL, str(error)
    else:
        mark, text = wire.EXCEPTION, "".join(traceback.format_exception(error)).rstrip()
    print(text, file=sys.stderr)
    return mark + text.encode(errors="replace")


def _close(session: Session) -> None:
    try:
        session.env.close()
    except Exception:  # one env's failure to close must not cost the others
        traceback.print_exc()
