"""The vector env for agents that share a game, and so may have to wait for each other."""

import contextlib
import importlib.util
import logging
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from ppomux.envs.driver import Info, Results
from ppomux.envs.unity import settings
from ppomux.envs.unity.driver import SPOILED, WAITING, UnityDriver
from ppomux.envs.vector import Phase, SocketVectorEnv
from ppomux.net.errors import PpomuxError, ServerError, install_advice
from ppomux.net.process import usable_cores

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
        timeout = options["step_timeout"] or UnityDriver.timeout
        command = ["ppomux.envs.unity", msgspec.json.encode(chosen).decode(), str(timeout), *extra]
        return UnityVectorEnv(UnityDriver(count, first_index, seed), count, command, **options | changes)

    def survey() -> dict[str, Any]:
        with start(1, "survey") as scout:
            return scout.description["unity"]

    if chosen.path is None:
        logger.warning("Waiting on port %d: press Play in the Unity editor.", chosen.port)
        return start(num_envs, envs_per_server=num_envs)
    game = survey() if chosen.graphics is not None else _survey_with_graphics_if_needed(survey, chosen)
    if chosen.behavior is None and len(game["behaviors"]) > 1:
        raise PpomuxError(
            f"the game has the behaviours {', '.join(game['behaviors'])}: choose with --env-kwargs behavior=NAME"
        )
    per_game = options["envs_per_server"] or -(-num_envs // usable_cores())
    if chosen.areas is None and per_game > game["agents"]:  # a game that can copy its area needs no more processes
        chosen.areas = -(-per_game // game["agents"])
        game = survey()
    seats = options["envs_per_server"] or game["agents"]
    if (idle := -(-num_envs // seats) * game["agents"] - num_envs) > 0:
        logger.warning(
            "warning: a game has %d agents, so with %d envs %d agents stand idle", game["agents"], num_envs, idle
        )
    return start(num_envs, envs_per_server=seats)


def _survey_with_graphics_if_needed(survey: Callable[[], dict[str, Any]], chosen: settings.Settings) -> dict[str, Any]:
    """Without graphics, a camera either crashes the game or sees nothing, and Unity does not say so."""
    with contextlib.suppress(ServerError):
        if not (game := survey())["blind"]:
            return game
    chosen.graphics = True
    try:
        return survey()
    except ServerError as error:
        raise ServerError(
            f"{error}\nWithout graphics, the game ended or its cameras saw nothing. A camera needs a display, which "
            "xvfb-run can provide. If the game has no camera, add --env-kwargs graphics=False"
        ) from None
