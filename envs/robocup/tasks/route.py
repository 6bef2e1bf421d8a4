"""T1Route-v0: walk a random route. It has T1Walk's observation and action, so a walk policy runs it unchanged."""

from typing import Any

import numpy as np

from ppomux.envs.robocup.t1 import Percept, wrap
from ppomux.envs.robocup.tasks.walk import Walk

WAYPOINTS = 3
REACH = 0.5  # metres from a waypoint at which it counts
MAX_TURN = np.radians(30)


class Route(Walk):
    eval_trials, takes_command = None, False  # it chooses its own commands

    def __init__(self, num_envs: int, speed: float = 0.8, leg_length: float = 3.0) -> None:
        super().__init__(num_envs)
        self.speed, self.leg_length = float(speed), float(leg_length)
        self.waypoints = np.zeros((num_envs, WAYPOINTS, 2))
        self.reached = np.zeros(num_envs, np.int64)

    def begin(self, env: int, percept: Percept, options: dict[str, Any]) -> None:
        super().begin(env, percept, {})
        bearings = percept.heading[0] + np.cumsum(self.rngs[env].uniform(-MAX_TURN, MAX_TURN, WAYPOINTS))
        legs = self.leg_length * np.stack([np.cos(bearings), np.sin(bearings)], axis=1)
        self.waypoints[env] = percept.position[0, :2] + np.cumsum(legs, axis=0)
        self.reached[env] = 0

    def steer(self, ids: np.ndarray, percept: Percept) -> None:
        """Turn towards the next waypoint, and slow down while not facing it."""
        x, y = (self.waypoints[ids, self.reached[ids]] - percept.position[:, :2]).T
        self.reached[ids] += np.hypot(x, y) < REACH
        error = wrap(np.arctan2(y, x) - percept.heading)
        forward = self.speed * np.maximum(np.cos(error), 0)
        self.wanted[ids] = np.stack([forward, np.zeros(len(ids)), np.clip(1.5 * error, -0.8, 0.8)], axis=1)

    def should_truncate(self, ids: np.ndarray, percept: Percept) -> np.ndarray:
        """Arriving is no failure. A termination would forfeit the future reward, and teach the robot to dawdle."""
        return self.reached[ids] == WAYPOINTS

    def metrics(self, env: int, terminated: bool) -> dict[str, float]:
        return {"completed": self.reached[env] == WAYPOINTS, "waypoints": self.reached[env], "fell": terminated}
