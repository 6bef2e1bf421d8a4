"""The parts from which the shipped skills are built, for skills of your own. docs/skills.md describes them."""

from ppomux.envs.robocup.controller import LEG_JOINTS, PLANAR, SPIN, VECTOR, unchanged
from ppomux.envs.robocup.frozen import Frozen
from ppomux.envs.robocup.t1 import CYCLE, HEAD, LEGS, turned, wrap
from ppomux.envs.robocup.tasks.between_walks import AFTER, BEFORE, DURING, BetweenWalks
from ppomux.envs.robocup.tasks.contact_walk import SENSOR_NOISE, ContactWalk, ContactWalkController, odometry
from ppomux.envs.robocup.tasks.kick import SWING, launch
from ppomux.envs.robocup.tasks.match_walk import MatchWalk, MatchWalkController, clock_of_the_legs
from ppomux.envs.robocup.tasks.walk import fallen, footwork, posture
from ppomux.envs.robocup.tasks.walk_controller import STRIDE, WalkController, leg
from ppomux.envs.trials import median, share

__all__ = [
    "AFTER",
    "BEFORE",
    "CYCLE",
    "DURING",
    "HEAD",
    "LEGS",
    "LEG_JOINTS",
    "PLANAR",
    "SENSOR_NOISE",
    "SPIN",
    "STRIDE",
    "SWING",
    "VECTOR",
    "BetweenWalks",
    "ContactWalk",
    "ContactWalkController",
    "Frozen",
    "MatchWalk",
    "MatchWalkController",
    "WalkController",
    "clock_of_the_legs",
    "fallen",
    "footwork",
    "launch",
    "leg",
    "median",
    "odometry",
    "posture",
    "share",
    "turned",
    "unchanged",
    "wrap",
]
