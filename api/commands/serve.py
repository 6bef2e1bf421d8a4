"""`ppomux serve`"""

import signal
import sys
from dataclasses import dataclass
from typing import Literal

from ppomux.algos.support.log import say
from ppomux.envs import graphics
from ppomux.envs.factory import expect_robots
from ppomux.envs.literals import parse_pairs
from ppomux.envs.registry import find_spec, robot_task
from ppomux.envs.remote.maker import EnvMaker
from ppomux.envs.remote.server import Server, Wishes, open_table
from ppomux.net.address import LOOPBACK, Address, listen
from ppomux.net.errors import PpomuxError


@dataclass
class Options:
    """Run a server for trainers to --connect to. It has no authentication: anyone who can reach the port can use it."""

    env_id: str = "T1Walk-v0"
    """a robot task (one server suits them all) or any Gymnasium or PettingZoo env"""
    port: int = 3100
    """0 takes a free one"""
    host: str = LOOPBACK
    """the address to listen on; 0.0.0.0 opens it to the network"""
    server: Literal["fast", "official", "native"] = "fast"
    """the fast server takes many robots, and an official one takes one; native serves the id's own vector env"""
    env_kwargs: tuple[str, ...] = ()
    """arguments for a Gymnasium env, as KEY=VALUE ... or one JSON object"""
    wrappers: tuple[str, ...] = ()
    """put these around a Gymnasium env, innermost first, as module:Name or 'module:Name(ARGUMENTS)'"""
    env_index: str | None = None
    """give each instance of a Gymnasium env the lowest free number in this argument, as KEY or KEY=FIRST"""
    allow_calls: bool = False
    """let clients call any method of their envs, and get and set any attribute"""


def main(options: Options) -> None:
    kwargs, native = parse_pairs(options.env_kwargs, "--env-kwargs"), options.server == "native"
    graphics.prepare_for(kwargs.get("render_mode"))
    find_spec(options.env_id)
    maker = EnvMaker(options.env_id, kwargs, options.wrappers, options.env_index, native)
    robots = robot_task(options.env_id) is not None
    if robots and options.env_kwargs:
        raise PpomuxError("a robot task runs in the trainer, so give its --env-kwargs there")
    if robots and (options.wrappers or options.env_index or options.allow_calls or native):
        raise PpomuxError("--wrappers, --env-index, --allow-calls and --server native are for Gymnasium envs")
    if not robots and options.server == "official":
        raise PpomuxError(f"--server {options.server} is for robot tasks, and {options.env_id} is not one")
    if robots:
        expect_robots()
    listener = listen(Address(options.host, options.port))
    if not robots:  # fail now rather than at the first client, who alone can say who sits where in a game
        (maker.make(0) if maker.kind == "game" else open_table(maker, Wishes(), [0], lambda: None)).close()
    say(f"Serving {options.env_id} on {Address(*listener.getsockname()[:2])}")
    if not robots:
        Server.of(maker, allow_calls=options.allow_calls).serve(listener)
    elif options.server == "official":
        from ppomux.envs.robocup.servers import official  # these two import MuJoCo, which other envs do not need

        official.serve(listener)
    else:
        from ppomux.envs.robocup.servers.fast import server as fast

        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        fast.serve(listener)
