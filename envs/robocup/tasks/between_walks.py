"""The base class of skills that take over from a walk, and hand back to it."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ppomux.envs.robocup.controller import State
from ppomux.envs.robocup.frozen import Frozen
from ppomux.envs.robocup.scene import Change
from ppomux.envs.robocup.skill import Skill
from ppomux.envs.robocup.t1 import CYCLE, JOINTS, Percept
from ppomux.envs.robocup.task import per_joint
from ppomux.envs.robocup.tasks.match_walk import MatchWalk

BEFORE, DURING, AFTER = -1, 0, 1  # the stages of an episode. The policy acts only during the skill
WALK_ON_STEPS = 150


class BetweenWalks(Skill[State]):
    """A whole episode walks, does the skill, and walks on.

    Training has no time for that. It never walks on, and once it has remembered enough of the moments at which the
    skill could begin, it starts from those.
    """

    defaults: ClassVar = MatchWalk.defaults | {
        "gamma": 0.99,
        "ent_coef": 0.001,
        "final_ent_scale": 1.0,
        "weight_decay": 0.0,
        "eval_episodes": 20,
    }
    takes_command = False
    enough_starts: ClassVar[int] = 2000
    shipped_walk: ClassVar[Path] = Path(__file__).with_name("match_walk.npz")

    def __init__(self, num_envs: int, walk: str | None = None) -> None:
        """`walk` is another walk than `shipped_walk`, as a skill file or an .npz export."""
        super().__init__(num_envs)
        self.walker = Frozen(self.shipped_walk if walk is None else str(walk), num_envs)
        self.stage, self.stage_began = np.zeros((2, num_envs), int)
        self.starts: list[tuple[Change, np.ndarray]] = []  # real hand-overs, each with the next two cycles' targets
        self.from_memory = np.zeros(num_envs, bool)
        self._positions, self.velocity = np.zeros((2, num_envs, 3))
        self._sent, self._planned = np.zeros((2, num_envs, JOINTS))  # targets: the last ones, and the walker's next
        self._first_targets = np.tile(self.nominal_pose, (2, 1))

    @abstractmethod
    def lead_in(self, ids: np.ndarray, percept: Percept) -> np.ndarray:
        """For robots that are still walking: command the walker, and say for which the skill begins now."""

    @abstractmethod
    def judge(self, ids: np.ndarray, percept: Percept) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Like `advance`, for robots in any stage. The terms count only during the skill."""

    @property
    def in_training(self) -> bool:
        return self.training_progress < 1

    def start_scene(self, env: int, beam: np.ndarray, options: dict[str, Any]) -> Change:
        start, self._first_targets = Change.upright(0, 0, beam[2]), np.tile(self.nominal_pose, (2, 1))
        self.from_memory[env] = self.in_training and len(self.starts) >= self.enough_starts
        if self.from_memory[env]:
            start, self._first_targets = self.starts[self.choose_start(env, options)]
        self.stage[env], self.stage_began[env] = BEFORE, 0
        self.walker.start(env)
        return start

    def choose_start(self, env: int, options: dict[str, Any]) -> int:
        return int(self.rngs[env].integers(len(self.starts)))

    def remember(self, ids: np.ndarray, percept: Percept) -> None:
        """Keep these robots' states as starts, if more are needed."""
        if self.in_training and len(self.starts) < self.enough_starts:
            for row, env in enumerate(ids.tolist()):
                quaternion = percept.quaternion[row] / np.linalg.norm(percept.quaternion[row])
                motion = self.velocity[env].copy(), percept.gyro[row], percept.angles[row], percept.speeds[row]
                targets = np.array([self._sent[env], (self._planned if self.stage[env] else self._sent)[env]])
                self.starts.append((Change((0, 0, percept.height[row]), quaternion, *motion), targets))

    def reset_targets(self, rng: np.random.Generator) -> np.ndarray:
        return self._first_targets

    def begin(self, env: int, percept: Percept, options: dict[str, Any]) -> None:
        self._positions[env] = percept.position[0]
        self._move_on(np.array([env]), percept)

    def targets(self, ids: np.ndarray, actions: np.ndarray) -> np.ndarray:
        self._sent[ids] = np.where(self.stage[ids, None] == DURING, super().targets(ids, actions), self._planned[ids])
        return self._sent[ids]

    def robot_gains(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        if (during := self.stage[ids, None] == DURING).all():
            return None
        kp, kd = (np.where(during, per_joint(self, n), getattr(self.walker, n)) for n in ("kp", "kd"))
        return kp, kd

    def advance(self, ids: np.ndarray, percept: Percept) -> tuple[dict[str, np.ndarray], np.ndarray]:
        self.velocity[ids], self._positions[ids] = (percept.position - self._positions[ids]) / CYCLE, percept.position
        during = self.stage[ids] == DURING
        terms, terminated = self.judge(ids, percept)
        if not self.in_training:
            finished = ids[during & self.tuned_controller().done(self.state_of(ids))[:, 0]]
            self._enter(finished, AFTER)
            self.walker.start(finished)
            self.walker.commands[finished] = 0.5, 0, 0
        self._move_on(ids, percept)
        return terms if during.all() else {name: term * during for name, term in terms.items()}, terminated

    def should_truncate(self, ids: np.ndarray, percept: Percept) -> np.ndarray:
        return self.walked_on(ids)

    def walked_on(self, ids: np.ndarray | int) -> np.ndarray:
        return (self.stage[ids] == AFTER) & (self.steps[ids] - self.stage_began[ids] >= WALK_ON_STEPS)

    def _move_on(self, ids: np.ndarray, percept: Percept) -> None:
        if (before := self.stage[ids] == BEFORE).any():
            beginning = ids[before][self.lead_in(ids[before], percept[before])]
            self._enter(beginning, DURING)
            self._states[beginning] = 0
        if (walking := self.stage[ids] != DURING).any():
            self._planned[ids[walking]] = self.walker.targets(ids[walking], percept[walking])
        self.sense(ids, percept)

    def _enter(self, ids: np.ndarray, stage: int) -> None:
        self.stage[ids], self.stage_began[ids] = stage, self.steps[ids]
