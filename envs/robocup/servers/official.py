"""Runs the official `rcssservermj` for training. As a program it takes `[--viewer] [TEAM ...]`.

The simulation, the protocol and the match loop are the official classes, untouched. What changes is when the loop
waits, which the stock command has no flags for; official_scene.py adds what a task needs to own its scene. The stock
`__main__` is not imported, because that writes `console.log` into the working directory.

With the teams of several robots, it is one shared world, which the trainer reaches through official_world.py.
"""

import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import mujoco
from rcsssmj.games.soccer.server.soccer_server import SoccerSimServer
from rcsssmj.games.soccer.sim.soccer_sim import SoccerSimulation
from rcsssmj.games.soccer.soccer_fields import create_soccer_field
from rcsssmj.games.soccer.soccer_rules import SoccerRuleBooks, create_soccer_rule_book

from ppomux.envs.robocup.servers.official_scene import PassiveReferee, SceneEncoder, SceneParser
from ppomux.envs.robocup.servers.official_world import players, relay
from ppomux.net.address import LOOPBACK, Address, listen
from ppomux.net.process import inherited_listener


class PatientServer(SoccerSimServer):
    def __init__(self, listener: socket.socket, *, viewer: bool, teams: Sequence[int] = ()) -> None:
        self._company = len(teams)
        rules = create_soccer_rule_book(SoccerRuleBooks.SSIM.value)
        simulation = SoccerSimulation(create_soccer_field(rules.default_field_version.value), rules, PassiveReferee())
        super().__init__(simulation, *listener.getsockname()[:2], real_time=False, render=viewer)
        self._action_parser, self._perception_encoder = (
            SceneParser(simulation),
            SceneEncoder(simulation, players(teams)),
        )
        del self._connection_listeners[1:]  # no monitor port, so nobody can kick off and end the beaming
        self._connection_listeners[0]._sock = listener

    def run(self) -> None:
        """The stock one gives the simulation a thread, but macOS opens a window only for the main one."""
        self._shutdown = False
        for listener in self._connection_listeners:
            listener.bind()
            listener.listen_for_connections()
        self._run_simulation()

    def _activate_agents(self, agents: Sequence[Any]) -> list[Any]:
        # The audio engine crashes if a robot joins before the first physics step.
        # The robots of a shared world join in one cycle, or the first would hold the loop up for the others.
        return super()._activate_agents(agents) if self.sim.frame_id and len(agents) >= self._company else []

    def _collect_actions(self, agents: Sequence[Any], *, block: bool = False, timeout: float = 5) -> None:
        if not agents:
            time.sleep(0.02)  # an empty server would spin a whole core
        # The stock loop drops an agent after 5 s of silence, which any long update or breakpoint would cause.
        super()._collect_actions(agents, block=block, timeout=threading.TIMEOUT_MAX / 2)

    def _update_monitors(self, monitors: Sequence[Any]) -> None:
        for viewer in monitors:
            robot = next(self.sim.sim_agents, None)
            if robot and viewer.camera.trackbodyid < 0:  # follow the robot: it is a speck in the view of the field
                viewer.camera.type, viewer.camera.trackbodyid = mujoco.mjtCamera.mjCAMERA_TRACKING, robot.torso_body_id
                viewer.camera.distance, viewer.camera.elevation = 3.5, -20
        super()._update_monitors(monitors)
        if self.render and not monitors:
            self.shutdown()  # the window was closed


def serve(listener: socket.socket, *, viewer: bool = False, teams: Sequence[int] = ()) -> None:
    logging.basicConfig(level=logging.INFO, format="[%(levelname)s] %(message)s")
    mujoco.set_mju_user_warning(logging.warning)  # rather than into MUJOCO_LOG.TXT in the working directory
    if teams:
        outer, listener = listener, listen(Address(LOOPBACK, 0))
        threading.Thread(target=_to_the_end, args=[lambda: relay(outer, listener.getsockname(), teams)]).start()
    _to_the_end(lambda: PatientServer(listener, viewer=viewer, teams=teams).run())


def _to_the_end(work: Callable[[], None]) -> None:
    status = 0
    try:
        work()
    except (EOFError, KeyboardInterrupt):
        pass
    except Exception:
        logging.exception("the simulation failed")
        status = 1
    os._exit(status)  # its threads would wait for their agents for ever


if __name__ == "__main__":
    serve(inherited_listener(), viewer="--viewer" in sys.argv, teams=[int(w) for w in sys.argv[1:] if w.isdigit()])
