"""Finds out what a game needs, and starts as many as the envs take."""

import contextlib
import importlib.util
import logging
from collections.abc import Callable
from typing import Any

import msgspec

from ppomux.envs.remote.driver import RemoteDriver
from ppomux.envs.unity import settings
from ppomux.envs.vector import SocketVectorEnv
from ppomux.net.errors import PpomuxError, ServerError, install_advice
from ppomux.net.process import usable_cores

logger = logging.getLogger("ppomux")


def make_games(
    num_envs: int, kwargs: dict[str, Any], first_index: int, seed: int | None, opposed: bool, options: dict[str, Any]
) -> SocketVectorEnv:
    """If `opposed`, every env has a second seat beside it, for an agent of the other team."""
    if opposed:
        num_envs, first_index = 2 * num_envs, 2 * first_index
        options["envs_per_server"] = 2 * (options["envs_per_server"] or 0)
    if not all(map(importlib.util.find_spec, ("grpc", "PIL"))):
        raise PpomuxError(f"Unity-v0 needs grpcio and pillow: run {install_advice('unity')}")
    chosen = settings.read(({"graphics": True, "time_scale": 1} if options["render_mode"] == "human" else {}) | kwargs)

    def start(count: int, *extra: str, **changes: Any) -> SocketVectorEnv:
        timeout = options["step_timeout"] or RemoteDriver.timeout
        command = ["ppomux.envs.unity", msgspec.json.encode(chosen).decode(), str(timeout), *extra]
        driver = RemoteDriver(settings.ENV_ID, count, 1, first_index, seed, {"opposed": opposed and not extra})
        return SocketVectorEnv(driver, count, command, **options | changes)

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
    if opposed:
        if game["teams"] != 2 or seats % 2:
            raise PpomuxError(
                "--opponent or --self-play needs a behaviour with two teams of one size, and this one has "
                f"{game['agents']} agents in {game['teams']} team(s)"
            )
        return start(-(-num_envs // seats) * seats, envs_per_server=seats, together=seats)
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
