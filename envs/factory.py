"""Builds the `SocketVectorEnv` for an env id: the right driver and the right servers."""

import importlib.util
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import psutil

from ppomux.envs import values
from ppomux.envs.registry import TABLES, env_name, find_spec, id_of, robot_task
from ppomux.envs.remote.driver import RemoteDriver
from ppomux.envs.remote.maker import EnvMaker
from ppomux.envs.robocup.driver import RobotDriver
from ppomux.envs.robocup.shared import SharedDriver
from ppomux.envs.robocup.task import Task
from ppomux.envs.unity.launch import make_games
from ppomux.envs.unity.settings import ENV_ID as UNITY
from ppomux.envs.vector import SocketVectorEnv
from ppomux.net.errors import PpomuxError
from ppomux.net.process import usable_cores

T = TypeVar("T", bound=Task)
OFFICIAL_SERVER_MEMORY = 200 << 20  # bytes, at the least
_SERVED = "cannot reach a served game: give its server --env-kwargs physics=draft or reward_weights={...}"
_SERVER_OPTIONS = ("connect", "envs_per_server", "log_dir", "step_timeout", "server_memory_limit", "on_tick")


def make(
    env_id: str | type,
    num_envs: int = 1,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[str] = (),
    env_index: str | None = None,
    first_index: int = 0,
    seed: int | None = None,
    reward_weights: Mapping[str, float] | None = None,
    server: str = "fast",
    physics: str | None = None,
    connect: str | None = None,
    envs_per_server: int | None = None,
    action_repeat: int = 1,
    render_mode: str | None = None,
    log_dir: str | Path | None = None,
    step_timeout: float | None = None,
    server_memory_limit: int | None = None,
    on_tick: Callable[[], None] | None = None,
    agents: Sequence[str] = (),
    opposed: bool = False,
) -> SocketVectorEnv:
    """Start servers for a robot task, a Gymnasium env or a game, or `connect` to some, and return the vector env.

    The arguments mean what the trainer's flags of the same names mean. `env_index` counts from `first_index`, and
    `seed` is for the global generators that an env may use while it is made. `on_tick` is called every 50 ms or so
    while the env waits, and may raise to end the wait.

    In a game, an env is an agent, and `num_envs` is rounded up to fill its worlds. An `opposed` game has further seats
    for the opponents, which `Opposed` plays.
    """
    given = (connect, envs_per_server, log_dir, step_timeout, server_memory_limit, on_tick)
    options: dict[str, Any] = dict(zip(_SERVER_OPTIONS, given, strict=True), render_mode=render_mode)
    env_id, env_kwargs = id_of(env_id), dict(env_kwargs or {})
    wrappers = (wrappers,) if isinstance(wrappers, str) else tuple(wrappers)
    game = {"agents": [agents] if isinstance(agents, str) else list(agents), "opposed": opposed}
    only_for_games = (
        {"--agents": agents, "--opponent or --self-play": opposed},
        f"needs a game, and {env_id} is not one",
    )
    if task := robot_task(env_id):
        _refuse(*only_for_games)
        unusable = {"--action-repeat": action_repeat != 1, "--wrappers": wrappers, "--env-index": env_index}
        _refuse(unusable, f"is for Gymnasium envs, and {env_id} is a robot task")
        return _robots(num_envs, task, env_kwargs, server, physics, reward_weights, options)
    _check_sizes(num_envs, envs_per_server)
    if not 1 <= action_repeat < 1 << 16:
        raise PpomuxError(f"--action-repeat must be from 1 to 65535, got {action_repeat}")
    if connect is None:
        find_spec(env_id)
    if env_id in TABLES:
        _refuse({f"--server {server}": server != "fast", "--wrappers": wrappers}, f"is not for {env_id}")
        _refuse({"--physics draft or --reward-weights": connect and (physics == "draft" or reward_weights)}, _SERVED)
        _check_physics(physics, reward_weights)
        env_kwargs |= {} if connect else {"physics": physics or "exact", "reward_weights": dict(reward_weights or {})}
    else:
        unusable = {f"--server {server}": server not in ("fast", "native"), "--physics draft": physics == "draft"}
        unusable |= {"--reward-weights": reward_weights}
        _refuse(unusable, f"is for robot tasks, and {env_id} is not one")
    if env_name(env_id) == UNITY:
        unusable = {"--action-repeat": action_repeat != 1, "--wrappers": wrappers, "--env-index": env_index}
        unusable |= {"--connect": connect, "--server native": server == "native", "--agents": agents}
        _refuse(unusable, f"is not for {UNITY}")
        return make_games(num_envs, env_kwargs, first_index, seed, opposed, options)
    maker = None
    if connect is None:
        env_kwargs |= {"render_mode": render_mode} if render_mode else {}
        maker = EnvMaker(env_id, env_kwargs, wrappers, env_index, server == "native")
        options["server_input"] = maker.packed()

    def start(count: int, first: int, wishes: dict[str, Any]) -> SocketVectorEnv:
        driver = RemoteDriver(env_name(env_id), count, action_repeat, None if connect else first, seed, wishes)
        driver.seats_per_server = maker.seats_per_server if maker else driver.seats_per_server
        return SocketVectorEnv(driver, count, ["ppomux.envs.remote"], together=wishes.get("together", 1), **options)

    envs = start(1 if maker and maker.kind == "game" else num_envs, first_index, game)
    if lineup := envs.description.get("lineup"):  # only now is it known how many seats the worlds need
        envs.close()

        def seats(learners: int) -> int:
            return math.ceil(learners / lineup["home"]) * lineup["seats"]

        options["envs_per_server"] = envs_per_server and seats(envs_per_server)
        envs = start(seats(num_envs), seats(first_index), game | {"together": lineup["seats"]})
    elif agents or opposed:
        envs.close()
        _refuse(*only_for_games)
    if connect and (env_kwargs or wrappers):
        envs.expect_served(env_kwargs, wrappers)
    return envs


def make_robots(num_envs: int, task: str, server: str = "fast", **kwargs: Any) -> SocketVectorEnv:
    """The entry point for `gym.make_vec`, which passes the task's arguments and the env's together."""
    options = {name: kwargs.pop(name, None) for name in (*_SERVER_OPTIONS, "render_mode")}
    physics, reward_weights = kwargs.pop("physics", None), kwargs.pop("reward_weights", None)
    task_class = robot_task(task)
    assert task_class
    return _robots(num_envs, task_class, kwargs, server, physics, reward_weights, options)


def make_unity(num_envs: int = 0, **kwargs: Any) -> SocketVectorEnv:
    """The entry point for `gym.make_vec` of Unity-v0, and for `gym.make` of it, which gives no `num_envs`."""
    if not num_envs:
        raise PpomuxError(f"{UNITY} is many agents in one game, and so only a vector env: use ppomux.make or train")
    options = {name: kwargs.pop(name, None) for name in (*_SERVER_OPTIONS, "render_mode")}
    return make(UNITY, num_envs, env_kwargs=kwargs, **options)


def _robots(
    num_envs: int,
    task_class: type[Task],
    task_kwargs: dict[str, Any],
    server: str,
    physics: str | None,
    reward_weights: Mapping[str, float] | None,
    options: dict[str, Any],
) -> SocketVectorEnv:
    _check_sizes(num_envs, options["envs_per_server"])
    if not options["connect"]:
        expect_robots()
    _check_physics(physics, reward_weights)
    _refuse({"--physics draft": physics == "draft" and server != "fast"}, "needs the fast server")
    task = make_task(task_class, num_envs, task_kwargs)
    num_envs, shared, options["together"] = len(task.steps), len(task.robots) > 1, task.learners
    if server == "fast":
        command = ["ppomux.envs.robocup.servers.fast"]
    elif server == "official":
        command = ["ppomux.envs.robocup.servers.official", *(["--viewer"] if options["render_mode"] == "human" else [])]
        command += [str(robot.team) for robot in task.robots] * shared
        options["envs_per_server"] = task.learners  # an official server is one world
        if not options["connect"] and len(task.worlds) * OFFICIAL_SERVER_MEMORY > psutil.virtual_memory().total:
            raise PpomuxError(
                f"{len(task.worlds)} official servers need more memory than this machine has: use fewer envs"
            )
    else:
        raise PpomuxError(f"--server {server} is not for a robot task: choose fast or official")
    light = physics == "draft" and task.draft_physics and task.draft_physics.rigid and not shared
    if light and not options["envs_per_server"]:
        options["envs_per_server"] = _light_robots_per_server(num_envs)
    driver = (SharedDriver if shared else RobotDriver)(
        task, reward_weights, draft=physics == "draft", fast=server == "fast"
    )
    return SocketVectorEnv(driver, num_envs, command, **options)


def _light_robots_per_server(num_envs: int) -> int:
    """One round of the trainer costs as much as about 16 robots with welded joints, and more with every server."""
    cores = usable_cores()
    free = cores if num_envs > 16 * cores else max(1, cores - 1)
    return math.ceil(num_envs / min(free, math.ceil(num_envs / 10)))


def expect_robots() -> None:
    """On Python 3.14, pip cannot install their package along with ppomux."""
    if not importlib.util.find_spec("rcsssmj"):
        raise PpomuxError("the robots need one more package: run pip install --no-deps rcsssmj==0.2.1")


def make_task(task_class: type[T], num_envs: int, kwargs: dict[str, Any]) -> T:
    """It has at least so many envs: as many as fill its worlds."""
    limit = values.plain(kwargs.pop("max_episode_steps", None), "max_episode_steps")
    if limit is not None and not (isinstance(limit, int | float) and limit >= 1 and float(limit).is_integer()):
        raise PpomuxError(f"max_episode_steps must be a positive whole number, got {limit!r}")
    try:
        task = task_class(num_envs, **kwargs)
        if missing := -num_envs % task.learners:
            task = task_class(num_envs + missing, **kwargs)
    except (TypeError, ValueError) as error:
        if not kwargs:
            raise
        raise PpomuxError(f"bad --env-kwargs for {task_class.__name__}: {error}") from error
    if limit is not None:
        task.max_episode_steps = int(limit)
    return task


def _refuse(flags: Mapping[str, object], why: str) -> None:
    for flag, given in flags.items():
        if given:
            raise PpomuxError(f"{flag} {why}")


def _check_physics(physics: str | None, reward_weights: Mapping[str, float] | None) -> None:
    for name, weight in (reward_weights or {}).items():
        if not isinstance(values.plain(weight, name), int | float) or not math.isfinite(weight):
            raise PpomuxError(f"--reward-weights takes finite numbers, got {name}={weight!r}")
    if physics not in (None, "draft", "exact"):
        raise PpomuxError(f"unknown physics {physics!r}: choose draft or exact")


def _check_sizes(num_envs: int, envs_per_server: int | None) -> None:
    for flag, value in (("--num-envs", num_envs), ("--envs-per-server", envs_per_server)):
        if value is not None and value < 1:
            raise PpomuxError(f"{flag} must be at least 1, got {value}")
