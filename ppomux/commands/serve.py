"""`ppomux serve`"""

import signal
import sys
from dataclasses import dataclass
from typing import Literal

from ppomux.algos.support.options import parse_env_kwargs
from ppomux.envs.registry import find_spec, robot_task
from ppomux.envs.remote import server as remote
from ppomux.net.address import LOOPBACK, Address, listen
from ppomux.net.errors import PpomuxError


@dataclass
class Options:
    """Run a server for trainers to --connect to. It has no authentication: anyone who can reach the port can use it."""

    env_id: str = "T1Walk-v0"
    """a robot task (one server suits them all) or any Gymnasium env"""
    port: int = 3100
    """0 takes a free one"""
    host: str = LOOPBACK
    """the address to listen on; 0.0.0.0 opens it to the network"""
    server: Literal["fast", "official"] = "fast"
    """for robots: the fast server takes many envs; an official one takes one, and waits for it without limit"""
    env_kwargs: tuple[str, ...] = ()
    """arguments for a Gymnasium env, as KEY=VALUE ... or one JSON object"""


def main(options: Options) -> None:
    find_spec(options.env_id)
    robots = robot_task(options.env_id) is not None
    if robots and options.env_kwargs:
        raise PpomuxError("a robot task runs in the trainer, so give its --env-kwargs there")
    if not robots and options.server != "fast":
        raise PpomuxError(f"--server {options.server} is for robot tasks, and {options.env_id} is not one")
    make_session = remote.session_maker(options.env_id, parse_env_kwargs(options.env_kwargs))
    listener = listen(Address(options.host, options.port))
    if not robots:
        make_session().env.close()  # fail now rather than at the first client
    print(f"Serving {options.env_id} on {Address(*listener.getsockname()[:2])}", flush=True)
    if options.server == "official":
        from ppomux.envs.robocup.servers import official  # these two import MuJoCo, which other envs do not need

        official.serve(listener)
        return
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    if robots:
        from ppomux.envs.robocup.servers.fast import server as fast_server

        fast_server.serve(listener)
    else:
        remote.serve(listener, make_session)
