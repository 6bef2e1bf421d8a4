"""The trainer's side of the protocol for Gymnasium envs."""

import json
import math
from collections.abc import Sequence
from typing import Any, TypedDict

import msgspec
import numpy as np

from ppomux.envs import seats, values
from ppomux.envs.batches import difference, merge_infos
from ppomux.envs.driver import PLAIN_START, Arrival, Driver, Info, Results, SimulatorError, Start
from ppomux.envs.lineup import Lineup
from ppomux.envs.remote import wire
from ppomux.envs.spaces_json import space_from_json
from ppomux.net.errors import PpomuxError, ProtocolError
from ppomux.net.pool import MORE, Link

_RESERVED = {"env_id", "fault", "waiting", "episode"}  # info keys that belong to the vector env and its wrappers


class _Served(TypedDict):
    env_kwargs: list[str]
    wrappers: list[str]


class _Extras(TypedDict, total=False):
    served: _Served | None
    running_statistics: list[str]
    scores: bool
    unity: dict[str, Any]
    lineup: Lineup


class RemoteDriver(Driver):
    max_frame = wire.MAX_FRAME
    timeout = 60.0
    stop_grace = 10.0

    def __init__(
        self,
        env_name: str,
        num_envs: int,
        action_repeat: int,
        first_index: int | None = None,
        seed: int | None = None,
        game: Info | None = None,
    ) -> None:
        """`first_index` is the first env's number, if the servers are ours. `seed` is for making the envs there.

        `game` has the greeting's wishes for a game of several agents.
        """
        self._game, self._reserved = game or {}, _RESERVED
        self._env_name, self._first_index, self._seed = env_name, first_index, seed
        self._num_envs, self._action_repeat = num_envs, action_repeat
        self._hello: dict[str, Any] = {}
        self._takes_calls: dict[Link, bool] = {}
        self._settings: dict[int, dict[str, str]] = {}  # what `set_attr` has sent each env
        self._progress = b""  # the start of a request that tells the share of training done
        self._told: dict[Link, bytes] = {}
        # Each env's last good outcome. The observations join these when their size is known.
        self._rewards, (self._terminated, self._truncated) = np.zeros(num_envs), np.zeros((2, num_envs), bool)
        self._infos: list[tuple[seats.Rows, Info]] = []  # of the envs that have arrived since the last results

    def greeting(self, link: Link) -> bytes:
        if not link.seated:
            return wire.GREETINGS[wire.SINGLE]
        ours = [(link.envs.index(env), calls) for env, calls in self._settings.items() if env in link.envs]
        settings = [(seat, call) for seat, calls in ours for call in calls.values()]
        wishes: Info = {"seats": len(link.envs), "repeat": self._action_repeat, "settings": settings} | self._game
        if self._first_index is not None:
            wishes |= {"number": self._first_index + link.envs.start, "seed": self._seed}
        return wire.GREETINGS[wire.SEATED] + json.dumps(wishes, default=_plain).encode()

    def offers_seats(self, answer: bytes) -> bool:
        return answer.startswith(wire.GREETINGS[wire.SINGLE]) and wire.read_greeting(answer)[1].get("seats") is True

    def hint(self, reason: str) -> str:
        return " (is it `ppomux serve` for a Gymnasium env? A RoboCup server needs a robot task as --env-id)"

    def welcome(self, link: Link, answer: bytes) -> None:
        _raise_if_bad_news(link, answer)
        _, hello = wire.read_greeting(answer, [wire.SEATED if link.seated else wire.SINGLE])
        if hello.get("env_id") != self._env_name:
            raise ProtocolError(f"serves {hello.get('env_id')}, not {self._env_name}")
        self._takes_calls[link], self._told[link] = link.seated and hello.get("calls") is True, b""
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
        self.coupled |= hello.get("coupled") is True
        self.same_step |= hello.get("same_step") is True
        if self.coupled and self._action_repeat > 1:
            raise PpomuxError(f"--action-repeat is for envs that step apart, and those of {self._env_name} do not")
        if len(link.envs) * (self._action_layout.size + 10) > wire.MAX_FRAME:
            raise PpomuxError(f"the actions of {link} do not fit into one message: lower --envs-per-server")

    def reset_messages(self, link: Link, envs: np.ndarray, starts: Sequence[Start]) -> list[bytes]:
        if wrong := [seed for seed, _ in starts if seed is not None and not 0 <= seed < 1 << 64]:
            raise ValueError(f"seeds run from 0 to 2**64 - 1, got {wrong[0]}")
        if link.seated:
            text = json.dumps({"starts": [(seed, options or None) for seed, options in starts]}, default=_plain)
            return [self._news(link) + seats.head_for(wire.RESET, link, envs) + text.encode()]
        ((seed, options),) = starts
        text = json.dumps(options, default=_plain) if options else ""
        return [self._news(link) + wire.RESET_HEAD.pack(wire.RESET, seed is not None, seed or 0) + text.encode()]

    def encode(self, ids: np.ndarray, actions: Any, restart: np.ndarray | None) -> np.ndarray:
        return self._action_layout.pack_batch(actions, len(ids), ValueError)

    def step_messages(self, link: Link, envs: np.ndarray, rows: np.ndarray, restart: np.ndarray | None) -> list[bytes]:
        if link.seated:
            flags = bytes(len(envs)) if restart is None else restart.tobytes()
            return [b"".join([self._news(link), seats.head_for(wire.STEP, link, envs), rows.tobytes(), flags])]
        if restart is not None:
            return self.reset_messages(link, envs, [PLAIN_START])
        return [self._news(link) + wire.STEP_HEAD.pack(wire.STEP, self._action_repeat) + rows.tobytes()]

    def set_progress(self, share: float) -> None:
        if self._hello.get("progress") is True:
            self._progress = wire.PROGRESS_HEAD.pack(wire.PROGRESS, share)

    def _news(self, link: Link) -> bytes:
        told, self._told[link] = self._told[link], self._progress
        return b"" if told == self._progress else self._progress

    def read(self, link: Link, answer: bytes) -> Arrival:
        where: seats.Rows = seats.ALL
        if link.seated and answer[:1] in (wire.OUTCOME, MORE):
            where, outcomes = wire.read_outcomes(answer, len(link.envs), self._observation_layout)
        elif answer[:1] == wire.OUTCOME:
            outcomes = wire.read_outcome(answer, self._observation_layout)
        else:
            _raise_if_bad_news(link, answer)
            raise ProtocolError(f"sent something that is not an observation: {answer[:60]!r}")
        envs = good = seats.envs_at(link, where)
        wrong = self._observation_layout.not_finite(outcomes.observations)
        if np.count_nonzero(finite := np.isfinite(outcomes.rewards)) < len(finite):
            wrong |= dict.fromkeys(np.flatnonzero(~finite).tolist(), "sent NaN or infinity as a reward")
        if wrong:
            ids, rows = np.arange(self._num_envs)[envs], np.delete(np.arange(len(finite)), list(wrong))
            good, outcomes, wrong = ids[rows], outcomes.only(rows), {int(ids[row]): why for row, why in wrong.items()}
        self._rewards[good], self._observations[good], self._terminated[good], self._truncated[good], info = outcomes
        if info and len(outcomes.rewards):
            self._infos.append(
                (good, {key: column for key, column in info.items() if key.lstrip("_") not in self._reserved})
            )
        return Arrival(envs, wrong)

    def results(self, ids: np.ndarray, stepped: np.ndarray) -> Results:
        parts, self._infos = self._infos, []
        where = seats.ALL if len(ids) == self._num_envs else ids
        if parts and where is ids:
            rows = np.zeros(self._num_envs, np.intp)
            rows[ids] = np.arange(len(ids))
            parts = [(rows[envs], columns) for envs, columns in parts]
        return (
            self._observation_layout.unpack(self._observations[where]),
            np.where(stepped, self._rewards[where], 0.0),
            self._terminated[where] & stepped,
            self._truncated[where] & stepped,
            merge_infos(parts, len(ids)),
        )

    def render_message(self, link: Link, env: int) -> bytes:
        return wire.QUESTION_HEAD.pack(wire.PICTURE, link.envs.index(env)) if link.seated else wire.PICTURE

    def render(self, env: int, answer: bytes | None) -> np.ndarray:
        assert answer is not None
        _raise_if_bad_news(f"env {env}", answer)
        if answer[:1] == wire.PICTURE and len(answer) >= (start := wire.PICTURE_HEAD.size):
            _, height, width = wire.PICTURE_HEAD.unpack_from(answer)
            if len(answer) - start == height * width * 3:
                return np.frombuffer(answer, np.uint8, offset=start).reshape(height, width, 3).copy()
        raise ProtocolError(f"the server of env {env} sent something that is not a picture")

    def call_message(self, link: Link, env: int, request: Info) -> bytes:
        if self.coupled:
            raise PpomuxError(
                f"call, get_attr and set_attr are for separate envs, and those of {self._env_name} are not"
            )
        if not self._takes_calls[link]:
            raise PpomuxError(f"the server of env {env} takes no calls: start it with ppomux serve --allow-calls")
        return wire.QUESTION_HEAD.pack(wire.CALL, link.envs.index(env)) + values.encode(request, "an argument")

    def call_result(self, env: int, request: Info, answer: bytes) -> Any:
        _raise_if_bad_news(f"env {env}", answer)
        match values.decode(answer.removeprefix(wire.CALL)):
            case {"result": result}:
                if "set" in request:
                    self._settings.setdefault(env, {})[request["set"]] = values.encode(request, "").decode()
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
        # An env that has to wait for its first turn shows any legal value until then.
        self._observations = self._observation_layout.blank(self._num_envs)
        fps, objectives = hello.get("render_fps") or 30, hello.get("objectives") or []
        if not isinstance(fps, int | float) or not isinstance(objectives, list):
            raise ProtocolError("must announce render_fps as a number and objectives as a list of names")
        self.description = {"render_fps": fps / self._action_repeat, "objectives": list(map(str, objectives))}
        try:
            extras = msgspec.convert(hello, _Extras)
        except msgspec.ValidationError as error:
            raise ProtocolError(f"sent a bad hello: {error}") from None
        self.description |= {name: msgspec.to_builtins(value) for name, value in extras.items() if value}
        if "lineup" in extras:  # a fault in one seat makes its server give the game up for the others too
            self._reserved = _RESERVED - {"fault"}
        if isinstance(limit := hello.get("max_episode_steps"), int) and limit > 0:
            self.max_episode_steps = math.ceil(limit / self._action_repeat)
        self._hello, self.can_draw = hello, hello.get("draws") is True


def _raise_if_bad_news(who: Link | str, answer: bytes) -> None:
    if answer.startswith(wire.EXCEPTION):
        text = answer.removeprefix(wire.EXCEPTION).decode(errors="replace")
        raise SimulatorError(f"an env raised an exception in the server of {who}:\n{text}")
    if answer.startswith(wire.REFUSAL):
        raise PpomuxError(f"the server of {who} refused: {answer.removeprefix(wire.REFUSAL).decode(errors='replace')}")


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"reset options travel as JSON, which cannot hold a {type(value).__name__}")
