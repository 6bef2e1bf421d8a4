"""The trainer's side of the talk with a bridge."""

from typing import Any

import numpy as np

from ppomux.envs.driver import Results
from ppomux.envs.remote import wire
from ppomux.envs.remote.driver import RemoteDriver
from ppomux.net.errors import PpomuxError

ENV_ID = "Unity-v0"
WAITING, SPOILED = b"W", "spoiled"
_OF_THE_STATE = ("action_mask", "objective")  # in an info: they hold for as long as its observation does


class UnityDriver(RemoteDriver):
    def __init__(self, num_envs: int, first_index: int, seed: int | None) -> None:
        super().__init__(ENV_ID, num_envs, 1, first_index, seed)

    def welcome(self, env: int, answer: bytes) -> None:
        if answer.startswith(wire.REFUSAL):
            raise PpomuxError(answer.removeprefix(wire.REFUSAL).decode(errors="replace"))
        super().welcome(env, answer)
        self.description["unity"] = self._hello["unity"]
        if not self._heads[env]:  # for an env that must wait for its first agent
            self.read_step(env, wire.OUTCOME + bytes(wire.OUTCOME_HEAD.size - 1 + self._observation_layout.size))

    def results(self, ids: np.ndarray, stepped: np.ndarray) -> Results:
        kept = [{key: self._infos[env][key] for key in _OF_THE_STATE if key in self._infos[env]} for env in ids]
        results = super().results(ids, stepped)
        for env, info in zip(ids.tolist(), kept, strict=True):
            self._infos[env] = info
        return results

    def render_message(self) -> bytes:
        raise PpomuxError("a Unity game draws only in its own window: use ppomux play without --video")

    def call_message(self, env: int, request: dict[str, Any]) -> bytes:
        raise PpomuxError("call, get_attr and set_attr are for Gymnasium envs: a Unity game has side channels")
