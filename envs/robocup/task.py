"""The base class of robot tasks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import gymnasium as gym
import numpy as np

from ppomux.envs.robocup.draft import Draft
from ppomux.envs.robocup.noise import Noise
from ppomux.envs.robocup.scene import Change
from ppomux.envs.robocup.t1 import CYCLE, JOINTS, MOTORS, Percept
from ppomux.envs.trials import Episode, Trials
from ppomux.net.errors import PpomuxError

_SCENE_HOOKS = ("start_scene", "change_scene")
MOST_PER_TEAM = 7  # as in a match


class Robot(NamedTuple):
    """One of the robots in a world."""

    team: int = 0  # or 1
    skill: str | Path | None = None  # a skill file, or a skill's .npz export, that drives it. If None, it learns


class Task(ABC):
    """One skill: its observation, action, reward and ending, for all the robots of a vector env.

    A task keeps its state in arrays with one row per robot. Its methods get `ids`, the robots that are ready, and a
    `Percept` with one row for each of those. Keyword arguments of the constructor come from `--env-kwargs`.
    """

    defaults: ClassVar[dict[str, Any]] = {}  # tuned values for the trainer's flags
    weights: dict[str, float]  # of the reward terms
    observation_layout: ClassVar[dict[str, int]]  # the name and width of each part, in order
    observation_limit: ClassVar[float] = np.inf
    action_size: ClassVar[int]
    action_limit: ClassVar[float]
    action_scale: ClassVar[float]
    kp: np.ndarray | float  # one for all joints, or one each. A task may change its gains and weights at any time
    kd: np.ndarray | float
    nominal_pose: ClassVar[np.ndarray] = np.zeros(JOINTS)
    beam_cycles: ClassVar[int] = 1  # how many of the reset's first cycles also beam the robot
    has_ball: ClassVar[bool] = False  # it lies on the centre spot unless `start_scene` places it
    robots: Sequence[Robot] = (Robot(),)  # in each world, with the learners first
    noise: Noise | None = None  # on what `observe`, a controller and a frozen skill get. It may change at any time
    max_episode_steps = 1000
    draft_physics: ClassVar[Draft | None] = None  # what `--physics draft` may leave out for this task
    eval_trials: ClassVar[Trials | None] = None  # the table that `ppomux eval` prints
    takes_command: ClassVar[bool] = False  # whether a reset's `options["command"]` steers the episode
    searched: ClassVar[str | None] = None  # the constructor's argument that `search` finds, unless it is given
    # The share of training that is done, for a curriculum. It is 1 only in evaluations, so a trainer that never sets
    # it gets the training task at its hardest.
    training_progress = 0.999

    def __init__(self, num_envs: int) -> None:
        self.learners = learners = sum(robot.skill is None for robot in self.robots)  # in each world
        teams = [robot.team for robot in self.robots]
        if not learners or any(robot.skill is not None for robot in self.robots[:learners]):
            raise PpomuxError(f"{type(self).__name__}.robots must begin with its learners, and have at least one")
        if set(teams) - {0, 1} or max(map(teams.count, (0, 1))) > MOST_PER_TEAM:
            raise PpomuxError(
                f"{type(self).__name__}.robots must be on team 0 or 1, with at most {MOST_PER_TEAM} on each"
            )
        # The ids of each world's robots. A learner's is that of its env, and the frozen robots' come after all those.
        count, frozen = -(-num_envs // learners), len(teams) - learners
        own, others = np.arange(count * learners), count * learners + np.arange(count * frozen)
        self.worlds = np.hstack([own.reshape(count, learners), others.reshape(count, frozen)])
        self.rngs = [np.random.default_rng() for _ in range(self.worlds.size)]  # seeded by the env's reset
        self.steps = np.zeros(num_envs, np.int64)  # taken in this episode
        if isinstance(getattr(type(self), "weights", None), dict):
            self.weights = dict(self.weights)  # a copy, so that changing it affects no other env
        size = sum(self.observation_layout.values())
        self.observation_space = gym.spaces.Box(-self.observation_limit, self.observation_limit, (size,), np.float32)
        self.action_space = gym.spaces.Box(-self.action_limit, self.action_limit, (self.action_size,), np.float32)

    @abstractmethod
    def reset_targets(self, rng: np.random.Generator) -> np.ndarray:
        """The joint targets that follow a beam, [cycles, 23]. The episode begins after them."""

    @abstractmethod
    def begin(self, env: int, percept: Percept, options: dict[str, Any]) -> None:
        """Start one robot's episode. `options` are those given to `reset`."""

    @abstractmethod
    def targets(self, ids: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Turn actions, already clipped to their limit, into joint targets, [robots, 23]."""

    @abstractmethod
    def advance(self, ids: np.ndarray, percept: Percept) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Take in a step. Return the unweighted reward terms, and which episodes have terminated."""

    @abstractmethod
    def observe(self, ids: np.ndarray, percept: Percept) -> np.ndarray:
        """The observations. This must not change the task's state."""

    def start_scene(self, env: int, beam: np.ndarray, options: dict[str, Any]) -> Change | None:
        """Set an episode's scene, right after the beam to `beam`: x, y and heading. `reset_targets` is asked next.

        In a shared world, both are asked for each robot in turn, and `env` is that robot's id.
        """
        return None

    def change_scene(self, ids: np.ndarray, percept: Percept) -> dict[int, Change]:
        """The changes to make before the next step, such as pushes, by env. It runs after `advance`."""
        return {}

    def command_frozen(self, ids: np.ndarray, percept: Percept) -> np.ndarray | None:
        """The next commands of these frozen robots, which have one place in their worlds. None keeps the last ones."""
        return None

    def look(self, ids: Any) -> Percept:
        """The latest percept of any robots of shared worlds."""
        raise PpomuxError("look is for a task with several robots, once its env has started")

    def robot_gains(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """kp and kd for the next message, each [robots, 23], if the robots are not all to have `kp` and `kd`."""
        return None

    def reward(self, total: np.ndarray, terminated: np.ndarray) -> np.ndarray:
        """The reward, given the sum of the weighted terms."""
        return total

    def should_truncate(self, ids: np.ndarray, percept: Percept) -> np.ndarray | bool:
        """Which episodes end after this step without having failed. Their future reward still counts in training."""
        return False

    def critic_inputs(self, ids: np.ndarray, percept: Percept) -> np.ndarray | None:
        """Values that help to judge a state, [robots, n]. The critic sees them; the actor and exports never do."""
        return None

    def metrics(self, env: int, terminated: bool) -> dict[str, float]:
        """Figures about an episode that has just ended, for TensorBoard and `ppomux eval`."""
        return {"fell": terminated}

    @classmethod
    def search(cls, play: Callable[[Sequence[Mapping[str, Any]]], Sequence[Episode]], rng: np.random.Generator) -> Any:
        """Find a value for `searched`, before training. `play` runs an episode of zero actions per set of options."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """What an agent needs to run a policy for this task. It goes into exports as JSON."""
        return {
            "cycle_seconds": CYCLE,
            "observation_layout": self.observation_layout,
            "joint_order": list(MOTORS),
            "kp": per_joint(self, "kp").tolist(),
            "kd": per_joint(self, "kd").tolist(),
            "nominal_pose": np.asarray(self.nominal_pose).tolist(),
            "action_scale": self.action_scale,
        }


def owns_scene(task: Task) -> bool:
    """Whether it needs a server that makes changes."""
    return (
        task.has_ball
        or len(task.robots) > 1
        or any(getattr(type(task), hook) is not getattr(Task, hook) for hook in _SCENE_HOOKS)
    )


def per_joint(task: Task, name: str) -> np.ndarray:
    """One of the task's gains, as 23 numbers."""
    values = np.asarray(getattr(task, name), float)
    if values.shape not in ((), (JOINTS,)):
        raise PpomuxError(f"{type(task).__name__}.{name} must be one number or {JOINTS}, not of shape {values.shape}")
    return values if values.ndim else np.full(JOINTS, values)
