"""What our launcher adds to the official server, so that a task can own its scene there too."""

import base64
from collections.abc import Sequence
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
        self._builds: dict[str, staging.BuildSetter] = {}  # by a robot's prefix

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
        if prefix not in self._builds or self._builds[prefix].model is not model:  # a join makes a new model
            self._builds[prefix] = staging.BuildSetter(model, root.bodyid[0])
        self._builds[prefix].set(staging.rebuilt(self._builds[prefix].build, change))


class _Later(SimAction):
    """A change is parsed in its agent's thread, and made in the simulation's, in its turn among the commands."""

    def __init__(self, parser: SceneParser, prefix: str, change: scene.Change) -> None:
        super().__init__(prefix)
        self._parser, self._change = parser, change

    def perform(self, ai: Any) -> None:
        self._parser.make(self.actuator_name, self._change)


class SceneEncoder(DefaultPerceptionEncoder):
    """It ends each percept with the ball's true position and velocity, and in a shared world first with its touches."""

    def __init__(self, simulation: SoccerSimulation, players: Sequence[tuple[str, int]]) -> None:
        super().__init__()
        self._simulation, self._players = simulation, players

    def encode(self, perceptions: Any) -> Any:
        ball = self._simulation.mj_data.joint("ball-root")
        numbers = " ".join(map(repr, np.concatenate([ball.qpos[:3], ball.qvel[:3]]).tolist()))
        touches = b"%s%s))" % (codec.TOUCHES, self._touches(perceptions)) if self._players else b""
        return b"%s%s%s%s))" % (super().encode(perceptions), touches, codec.TRUE_BALL, numbers.encode())

    def _touches(self, perceptions: Any) -> bytes:
        model, agents = self._simulation.mj_model, list(self._simulation.sim_agents)
        roots = {(agent.team_name, agent.agent_id.player_no): agent.torso_body_id for agent in agents}
        own = next(agent.torso_body_id for agent in agents if agent.perceptions is perceptions)
        pairs = model.body_rootid[model.geom_bodyid[self._simulation.mj_data.contact.geom]]
        touched = set(pairs[(pairs == own).any(1)].ravel().tolist()) - {own}
        bodies = [*map(roots.get, self._players), model.joint("ball-root").bodyid[0]]
        return b" ".join(b"%d" % (body in touched) for body in bodies)
