"""The trainer's side of the protocol for Gymnasium envs."""

import json
import math
from collections.abc import Sequence
from typing import Any, TypedDict

import msgspec
import numpy as np

from ppomux.envs import values
from ppomux.envs.batches import difference
from ppomux.envs.driver import Driver, Info, Results, SimulatorError
from ppomux.envs.remote import wire
from ppomux.envs.spaces_json import space_from_json
from ppomux.net.errors import PpomuxError, ProtocolError

_HEAD = np.dtype([("kind", "S1"), ("terminated", "?"), ("truncated", "?"), ("reward", "<f8")])
_RESERVED = {"env_id", "fault", "episode"}  # info keys that belong to the vector env and its wrappers


class _Served(TypedDict):
    env_kwargs: list[str]
    wrappers: list[str]


class _Extras(TypedDict, total=False):
    served: _Served | None
    running_statistics: list[str]
    scores: bool


class RemoteDriver(Driver):
    max_frame = wire.MAX_FRAME
    timeout = 60.0
    stop_grace = 10.0

    def __init__(
        self, env_name: str, num_envs: int, action_repeat: int, first_index: int | None = None, seed: int | None = None
    ) -> None:
        """`first_index` is the first env's number, if the servers are ours. `seed` is for making the envs there."""
        self._env_name, self._first_index, self._seed = env_name, first_index, seed
        self._step_head = wire.STEP_HEAD.pack(wire.STEP, action_repeat)
        self._action_repeat = action_repeat
        self._hello: dict[str, Any] = {}
        # Each env's last good answer, in its three parts.
        self._heads = [b""] * num_envs
        self._observations = [b""] * num_envs
        self._infos: list[Info] = [{} for _ in range(num_envs)]
        self._takes_calls = [False] * num_envs
        self._settings: list[dict[str, bytes]] = [{} for _ in range(num_envs)]  # what `set_attr` has sent each env
        self._remade = [False] * num_envs  # since its last reset, so that it has lost those settings
        self._progress = b""  # the start of a request that tells the share of training done
        self._told = [b""] * num_envs

    def greeting(self, env: int) -> bytes:
        if self._first_index is None:
            return wire.GREETING
        number = self._first_index + env
        seed = None if self._seed is None else int(np.random.SeedSequence([self._seed, number]).generate_state(1)[0])
        return wire.GREETING + json.dumps({"number": number, "seed": seed}).encode()

    def takes_trunks(self, answer: bytes | None) -> bool:
        return answer is None or wire.parse_json(wire.check_greeting(answer)).get("trunks") is True

    def hint(self, reason: str) -> str:
        return " (is it `ppomux serve` for a Gymnasium env? A RoboCup server needs a robot task as --env-id)"

    def welcome(self, env: int, answer: bytes) -> None:
        _raise_if_bad_news(env, answer)
        hello = wire.parse_json(wire.check_greeting(answer))
        if hello.get("env_id") != self._env_name:
            raise ProtocolError(f"serves {hello.get('env_id')}, not {self._env_name}")
        self._takes_calls[env], self._remade[env] = hello.get("calls") is True, True
        self._told[env] = b""
        if not self._hello:
            self._adopt(hello)
        elif hello != self._hello:
            for key, ours in (("observation_space", self.observation_space), ("action_space", self.action_space)):
                if words := difference(space_from_json(hello.get(key)), ours):
                    raise ProtocolError(
                        f"has another {key.replace('_', ' ')}: {words[0]}, but another server has {words[1]}"
                    )
            if hello.get("served") != self._hello.get("served"):
                raise ProtocolError(
                    f"makes its env with {hello.get('served')}, and another with {self._hello.get('served')}"
                )

    def reset_messages(self, env: int, seed: int | None, options: Info | None) -> Sequence[bytes]:
        if seed is not None and not 0 <= seed < 1 << 64:
            raise ValueError(f"seeds run from 0 to 2**64 - 1, got {seed}")
        text = json.dumps(options, default=_plain).encode() if options else b""
        settings = self._settings[env].values() if self._remade[env] else ()
        return [*settings, self._news(env) + wire.RESET_HEAD.pack(wire.RESET, seed is not None, seed or 0) + text]

    def step_messages(self, ids: np.ndarray, actions: Any) -> Sequence[bytes]:
        packed = zip(ids.tolist(), self._action_layout.pack_batch(actions, len(ids)), strict=True)
        return [self._news(env) + self._step_head + action for env, action in packed]

    def set_progress(self, share: float) -> None:
        if self._hello.get("progress") is True:
            self._progress = wire.PROGRESS_HEAD.pack(wire.PROGRESS, share)

    def _news(self, env: int) -> bytes:
        told, self._told[env] = self._told[env], self._progress
        return b"" if told == self._progress else self._progress

    def read_reset(self, env: int, answers: Sequence[bytes]) -> None:
        self.read_step(env, answers[-1])
        self._remade[env] = False

    def read_step(self, env: int, answer: bytes) -> None:
        start = wire.OUTCOME_HEAD.size
        end = start + self._observation_layout.size
        if answer[:1] != wire.OUTCOME or len(answer) < end:
            _raise_if_bad_news(env, answer)
            raise ProtocolError(f"sent something that is not an observation: {answer[:60]!r}")
        if not math.isfinite(wire.OUTCOME_HEAD.unpack_from(answer)[3]):
            raise ProtocolError("sent NaN or infinity as a reward")
        observation = answer[start:end]
        self._observation_layout.check(observation)
        self._infos[env] = wire.unpack_info(answer[end:])
        self._heads[env], self._observations[env] = answer[:start], observation

    def results(self, ids: np.ndarray, stepped: np.ndarray) -> Results:
        envs = ids.tolist()
        heads = np.frombuffer(b"".join([self._heads[env] for env in envs]), _HEAD)
        observations = self._observation_layout.unpack_batch([self._observations[env] for env in envs])
        info = _batch_infos([self._infos[env] for env in envs])
        for env in envs:
            self._infos[env] = {}
        return (
            observations,
            heads["reward"] * stepped,
            heads["terminated"] & stepped,
            heads["truncated"] & stepped,
            info,
        )

    def render_message(self) -> bytes:
        return wire.PICTURE

    def render(self, env: int, answer: bytes | None) -> np.ndarray:
        assert answer is not None
        _raise_if_bad_news(env, answer)
        if answer[:1] == wire.PICTURE and len(answer) >= (start := wire.PICTURE_HEAD.size):
            _, height, width = wire.PICTURE_HEAD.unpack_from(answer)
            if len(answer) - start == height * width * 3:
                return np.frombuffer(answer, np.uint8, offset=start).reshape(height, width, 3).copy()
        raise ProtocolError(f"the server of env {env} sent something that is not a picture")

    def call_message(self, env: int, request: Info) -> bytes:
        if not self._takes_calls[env]:
            raise PpomuxError(f"the server of env {env} takes no calls: start it with ppomux serve --allow-calls")
        return wire.CALL + values.encode(request, "an argument")

    def call_result(self, env: int, request: Info, answer: bytes) -> Any:
        _raise_if_bad_news(env, answer)
        match values.decode(answer.removeprefix(wire.CALL)):
            case {"result": result}:
                if "set" in request:
                    self._settings[env][request["set"]] = self.call_message(env, request)
                return result
            case {"missing": text}:
                raise AttributeError(text)
            case {"error": text}:
                raise SimulatorError(f"the call failed in env {env}:\n{text}")
        raise ProtocolError(f"the server of env {env} sent something that is not a call's result")

    def _adopt(self, hello: dict[str, Any]) -> None:
        self.observation_space = space_from_json(hello.get("observation_space"))
        self.action_space = space_from_json(hello.get("action_space"))
        self._observation_layout = wire.Layout(self.observation_space, "observation")
        self._action_layout = wire.Layout(self.action_space, "action")
        fps, objectives = hello.get("render_fps") or 30, hello.get("objectives") or []
        if not isinstance(fps, int | float) or not isinstance(objectives, list):
            raise ProtocolError("must announce render_fps as a number and objectives as a list of names")
        self.description = {"render_fps": fps / self._action_repeat, "objectives": list(map(str, objectives))}
        try:
            extras = msgspec.convert(hello, _Extras)
        except msgspec.ValidationError as error:
            raise ProtocolError(f"sent a bad hello: {error}") from None
        self.description |= {name: value for name, value in extras.items() if value}
        if isinstance(limit := hello.get("max_episode_steps"), int) and limit > 0:
            self.max_episode_steps = math.ceil(limit / self._action_repeat)
        self._hello = hello


def _raise_if_bad_news(env: int, answer: bytes) -> None:
    text = answer.partition(b":")[2].decode(errors="replace")
    if answer.startswith(wire.EXCEPTION):
        raise SimulatorError(f"env {env} raised an exception in its server:\n{text}")
    if answer.startswith(wire.REFUSAL):
        raise PpomuxError(f"the server of env {env} refused: {text}")


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"reset options travel as JSON, which cannot hold a {type(value).__name__}")


def _batch_infos(infos: list[Info]) -> Info:
    """Gymnasium's form: an array per key, and under `_key` which envs have it."""
    batch: Info = {}
    everyone = np.ones(len(infos), bool)
    for key in sorted(set().union(*infos) - _RESERVED):
        items = [info[key] for info in infos if key in info]
        present = everyone.copy() if len(items) == len(infos) else np.array([key in info for info in infos])
        try:
            column = np.array(items)
        except ValueError:  # the envs sent different shapes
            column = np.array(None)
        if column.dtype.kind in "OU":
            batch[key] = np.full(len(infos), None, object)
            batch[key][present] = np.fromiter(items, object)
        elif len(items) < len(infos):
            batch[key] = np.zeros((len(infos), *column.shape[1:]), column.dtype)
            batch[key][present] = column
        else:
            batch[key] = column
        batch[f"_{key}"] = present
    return batch
