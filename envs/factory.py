"""Builds the `SocketVectorEnv` for an env id: the right driver and the right servers."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from ppomux.envs.registry import env_name, find_spec, robot_task
from ppomux.envs.remote.driver import RemoteDriver
from ppomux.envs.robocup.driver import RobotDriver
from ppomux.envs.robocup.task import Task
from ppomux.envs.vector import SocketVectorEnv
from ppomux.net.errors import PpomuxError

OFFICIAL_SERVER_MEMORY = 200 << 20  # bytes, at the least
_SERVER_OPTIONS = ("connect", "envs_per_server", "log_dir", "step_timeout", "server_memory_limit", "on_tick")


def make(
    env_id: str,
    num_envs: int = 1,
    *,
    env_kwargs: dict[str, Any] | None = None,
    server: str = "fast",
    connect: str | None = None,
    envs_per_server: int | None = None,
    action_repeat: int = 1,
    render_mode: str | None = None,
    log_dir: str | Path | None = None,
    step_timeout: float | None = None,
    server_memory_limit: int | None = None,
    on_tick: Callable[[], None] | None = None,
) -> SocketVectorEnv:
    """Start servers for a robot task or any Gymnasium env, or `connect` to some, and return the vector env.

    The arguments mean what the trainer's flags of the same names mean. `on_tick` is called every 50 ms or so while
    the env waits, and may raise to end the wait.
    """
    values = (connect, envs_per_server, log_dir, step_timeout, server_memory_limit, on_tick)
    options: dict[str, Any] = dict(zip(_SERVER_OPTIONS, values, strict=True), render_mode=render_mode)
    env_kwargs = dict(env_kwargs or {})
    if task := robot_task(env_id):
        if action_repeat != 1:
            raise PpomuxError("--action-repeat is for Gymnasium envs: a robot task acts in every cycle")
        return _robots(num_envs, task, env_kwargs, server, options)
    _check_sizes(num_envs, envs_per_server)
    if not 1 <= action_repeat < 1 << 16:
        raise PpomuxError(f"--action-repeat must be from 1 to 65535, got {action_repeat}")
    if connect is None:
        find_spec(env_id)
    if server != "fast":
        raise PpomuxError(f"--server {server} is for robot tasks, and {env_id} is not one")
    if render_mode:
        env_kwargs["render_mode"] = render_mode
    command = ["ppomux.envs.remote", env_id, json.dumps(env_kwargs)]
    return SocketVectorEnv(RemoteDriver(env_name(env_id), num_envs, action_repeat), num_envs, command, **options)


def make_robots(num_envs: int, task: type[Task], server: str = "fast", **kwargs: Any) -> SocketVectorEnv:
    """The entry point for `gym.make_vec`, which passes the task's arguments and the env's in one heap."""
    options = {name: kwargs.pop(name, None) for name in (*_SERVER_OPTIONS, "render_mode")}
    return _robots(num_envs, task, kwargs, server, options)


def _robots(
    num_envs: int, task_class: type[Task], task_kwargs: dict[str, Any], server: str, options: dict[str, Any]
) -> SocketVectorEnv:
    _check_sizes(num_envs, options["envs_per_server"])
    limit = task_kwargs.pop("max_episode_steps", task_class.max_episode_steps)
    if not isinstance(limit, int) or limit < 1:
        raise PpomuxError(f"max_episode_steps must be a positive whole number, got {limit!r}")
    try:
        task = task_class(num_envs, **task_kwargs)
    except (TypeError, ValueError) as error:
        if not task_kwargs:
            raise
        raise PpomuxError(f"bad --env-kwargs for {task_class.__name__}: {error}") from error
    task.max_episode_steps = limit
    if server == "fast":
        command = ["ppomux.envs.robocup.servers.fast"]
    elif server == "official":
        command = ["ppomux.envs.robocup.servers.official", *(["--viewer"] if options["render_mode"] == "human" else [])]
        options["envs_per_server"] = 1  # robots on one official server would share a world and a clock
        if not options["connect"] and num_envs * OFFICIAL_SERVER_MEMORY > psutil.virtual_memory().total:
            raise PpomuxError(f"{num_envs} official servers need more memory than this machine has: use fewer envs")
    else:
        raise PpomuxError(f"unknown server {server!r}: choose fast or official")
    return SocketVectorEnv(RobotDriver(task), num_envs, command, **options)


def _check_sizes(num_envs: int, envs_per_server: int | None) -> None:
    for flag, value in (("--num-envs", num_envs), ("--envs-per-server", envs_per_server)):
        if value is not None and value < 1:
            raise PpomuxError(f"{flag} must be at least 1, got {value}")
