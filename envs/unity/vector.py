"""The vector env for agents that share a game, and so may have to wait for each other."""

import importlib.util
import logging
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from ppomux.envs.driver import Info, Results
from ppomux.envs.unity import settings
from ppomux.envs.unity.driver import SPOILED, WAITING, UnityDriver
from ppomux.envs.vector import Phase, SocketVectorEnv
from ppomux.net.errors import PpomuxError, install_advice

logger = logging.getLogger("ppomux")


class UnityVectorEnv(SocketVectorEnv):
    """`recv` returns early when the other envs wait for those that are ready.

    If they wait for an env that the caller holds back, as at a rollout's end, each returns its last observation with
    `info["fault"]` and no ending: that row is no transition, and the episode goes on. If the game had already taken
    the env's action, its outcome will not match the next action, and is marked likewise.
    """

    coupled = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._parked: set[int] = set()  # pending, and told to wait
        self._outdated: set[int] = set()  # asked before the latest actions were sent
        self._waited: set[int] = set()  # ready without an outcome
        super().__init__(*args, **kwargs)

    def async_reset(self, *, seed: int | Sequence[int | None] | None = None, options: Info | None = None) -> None:
        earlier = self._under_way()
        super().async_reset(seed=seed, options=options)
        self._ask_again(earlier)

    def send(self, actions: Any, ids: Sequence[int] | np.ndarray | None = None) -> None:
        earlier = self._under_way()
        super().send(actions, ids)
        self._ask_again(earlier)

    def _under_way(self) -> set[int]:
        return {env for env, phase in enumerate(self._phase) if phase in (Phase.STEPPING, Phase.RESETTING)}

    def _ask_again(self, envs: set[int]) -> None:
        self._outdated |= envs - self._parked
        for env in sorted(self._parked):
            self._pool.request(env, WAITING)
        self._parked.clear()
        self._pool.flush()

    def _on_reply(self, env: int, answers: list[bytes]) -> None:
        if answers != [WAITING]:
            super()._on_reply(env, answers)
        elif env in self._outdated:
            self._pool.request(env, WAITING)
        else:
            self._parked.add(env)
        self._outdated.discard(env)

    def _on_fault(self, env: int, reason: str) -> None:
        self._parked.discard(env)
        super()._on_fault(env, reason)

    def _to_be_had(self) -> int:
        return self._pending - len(self._parked)

    def _wait(self, count: int, patience: float | None = None) -> None:
        super()._wait(count, patience)
        if not self._ready:
            self._release(self._parked)

    def _release(self, envs: set[int]) -> None:
        for env in envs:
            self._finish(env)
        self._waited |= envs
        self._parked = self._parked - envs

    def _hand_over(self, envs: list[int]) -> Results:
        self._release(self._parked.intersection(envs))
        results = super()._hand_over(envs)
        info = results[4]
        void = np.array([env in self._waited for env in envs]) | info.pop(f"_{SPOILED}", False)
        info.pop(SPOILED, None)
        self._waited.clear()
        if void.any():
            info["fault"] = void | info.get("fault", False)
            info["_fault"] = info["fault"].copy()
        return results


def make_games(
    num_envs: int, kwargs: dict[str, Any], first_index: int, seed: int | None, options: dict[str, Any]
) -> SocketVectorEnv:
    if not all(map(importlib.util.find_spec, ("grpc", "PIL"))):
        raise PpomuxError(f"Unity-v0 needs grpcio and pillow: run {install_advice('unity')}")
    chosen = settings.read(({"graphics": True, "time_scale": 1} if options["render_mode"] == "human" else {}) | kwargs)

    def start(count: int, *extra: str, **changes: Any) -> UnityVectorEnv:
        command = ["ppomux.envs.unity", msgspec.json.encode(chosen).decode(), *extra]
        return UnityVectorEnv(UnityDriver(count, first_index, seed), count, command, **options | changes)

    if chosen.path is None:
        logger.warning("Waiting on port %d: press Play in the Unity editor.", chosen.port)
        return start(num_envs, envs_per_server=num_envs)
    with start(1, "survey") as scout:
        game = scout.description["unity"]
    if chosen.behavior is None and len(game["behaviors"]) > 1:
        raise PpomuxError(
            f"the game has the behaviours {', '.join(game['behaviors'])}: choose with --env-kwargs behavior=NAME"
        )
    if chosen.graphics is None:  # without graphics a camera sees nothing, and Unity does not say so
        chosen.graphics = any(len(sensor["shape"]) == 3 for sensor in game["sensors"])
    seats = options["envs_per_server"] or game["agents"]
    if (idle := -(-num_envs // seats) * game["agents"] - num_envs) > 0:
        logger.warning(
            "warning: a game has %d agents, so with %d envs %d agents stand idle", game["agents"], num_envs, idle
        )
    return start(num_envs, envs_per_server=seats)
