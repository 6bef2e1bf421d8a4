"""What our launcher adds to the official server, so that a task can own its scene there too."""

import base64
from typing import Any

import numpy as np
from rcsssmj.games.soccer.server.soccer_action_parser import SoccerActionParser
from rcsssmj.games.soccer.sim.soccer_referee import SoccerReferee
from rcsssmj.games.soccer.sim.soccer_sim import SoccerSimulation
from rcsssmj.server.perception_encoder import DefaultPerceptionEncoder
from rcsssmj.sim.actions import SimAction

from ppomux.envs.robocup import codec, scene
from ppomux.envs.robocup.servers import staging
from ppomux.envs.robocup.t1 import JOINTS


class PassiveReferee(SoccerReferee):
    """The stock one would move a robot that lies, and end the beaming when the ball leaves the field."""

    def referee(self) -> None:
        pass


class SceneParser(SoccerActionParser):
    """It also reads `(scene BASE64)`, which holds a `Change`."""

    def __init__(self, simulation: SoccerSimulation) -> None:
        super().__init__()
        self._simulation = simulation
        self._builds: staging.BuildSetter | None = None

    def parse_node(self, node: Any, model_prefix: str) -> Any:
        if node[0] == b"scene":
            return _Later(self, model_prefix, scene.decode(base64.b64decode(node[1])))
        return super().parse_node(node, model_prefix)

    def make(self, prefix: str, change: scene.Change) -> None:
        model, data = self._simulation.mj_model, self._simulation.mj_data
        root, ball = model.joint(f"{prefix}root"), data.joint("ball-root")
        staging.move_robot(
            change, data.qpos[root.qposadr[0] :][: 7 + JOINTS], data.qvel[root.dofadr[0] :][: 6 + JOINTS]
        )
        staging.move_ball(change, ball.qpos, ball.qvel)
        if self._builds is None or self._builds.model is not model:  # a join makes a new model
            self._builds = staging.BuildSetter(model, root.bodyid[0])
        self._builds.set(staging.rebuilt(self._builds.build, change))


class _Later(SimAction):
    """A change is parsed in its agent's thread, and made in the simulation's, in its turn among the commands."""

    def __init__(self, parser: SceneParser, prefix: str, change: scene.Change) -> None:
        super().__init__(prefix)
        self._parser, self._change = parser, change

    def perform(self, ai: Any) -> None:
        self._parser.make(self.actuator_name, self._change)


class SceneEncoder(DefaultPerceptionEncoder):
    """It ends each percept with the ball's true position and velocity."""

    def __init__(self, simulation: SoccerSimulation) -> None:
        super().__init__()
        self._simulation = simulation

    def encode(self, perceptions: Any) -> Any:
        ball = self._simulation.mj_data.joint("ball-root")
        numbers = " ".join(map(repr, np.concatenate([ball.qpos[:3], ball.qvel[:3]]).tolist()))
        return b"%s%s%s))" % (super().encode(perceptions), codec.TRUE_BALL, numbers.encode())
