"""The part of a skill that goes to a match: from sensors to a policy's observation, and from its action to motors."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from ppomux.envs.robocup.t1 import JOINTS, SENSOR_VALUES, SIGHT, Percept

State = TypeVar("State", bound=tuple)


class Mirror:
    """What some values become when left and right change places: value n is then `signs[n] * values[order[n]]`."""

    def __init__(self, signs: Iterable[int], order: Iterable[int] | None = None) -> None:
        self.signs = np.array(list(signs))
        self.order = np.arange(len(self.signs)) if order is None else np.array(list(order))
        self._factors = self.signs.astype(float)  # a product of mixed types takes several times as long

    def __len__(self) -> int:
        return len(self.signs)

    def __call__(self, values: np.ndarray, where: np.ndarray) -> np.ndarray:
        """Mirror those rows of `values` that are true in the column `where`."""
        return np.where(where, values.take(self.order, axis=1) * self._factors, values)

    @staticmethod
    def joined(parts: Sequence["Mirror"]) -> "Mirror":
        starts = np.cumsum([0, *map(len, parts)])
        orders = [start + part.order for start, part in zip(starts, parts, strict=False)]
        return Mirror(np.concatenate([part.signs for part in parts]), np.concatenate(orders))


def unchanged(width: int) -> Mirror:
    return Mirror([1] * width)


VECTOR = Mirror([1, -1, 1])  # forward, left, up
SPIN = Mirror([-1, 1, -1])  # about those three axes
PLANAR = Mirror([1, -1, -1])  # forward, left, turn
LEG_JOINTS = Mirror([1, -1, -1, 1, 1, -1] * 2, [*range(6, 12), *range(6)])  # the legs swap; roll and yaw change sign


class Controller(ABC, Generic[State]):
    """Pure functions of arrays that have a row per robot. A cycle calls `sense`, `observe`, the policy and `act`.

    What it remembers between cycles is a `State`: a NamedTuple of [robots, width] arrays that starts as zeros. So one
    controller serves any robots in any order, and an export can carry it.
    """

    state_widths: ClassVar[Any]  # a `State` that holds the width of each part
    observation: ClassVar[dict[str, Mirror]]  # the terms in order, each with its mirror rule, and so its width
    command_size: ClassVar[int] = 3
    sees_ball: ClassVar[bool] = False  # it reads `percept.ball`, and so its skill file has an input for that
    free_head: ClassVar[bool] = False  # it copes with any motion of the head, which an agent may therefore take over

    # A task has these attributes too. Where the two differ, the task's values are used.
    action_size: int
    action_limit: float
    action_scale: float
    kp: np.ndarray
    kd: np.ndarray
    nominal_pose: np.ndarray = np.zeros(JOINTS)

    def __init__(self) -> None:
        self.mirror = Mirror.joined(list(self.observation.values()))  # mirrors a whole observation
        ends = np.cumsum(self.state_widths).tolist()
        self._columns = [slice(end - width, end) for end, width in zip(ends, self.state_widths, strict=True)]
        self.state_size = ends[-1]

    @abstractmethod
    def sense(self, state: State, percept: Percept, command: np.ndarray) -> State:
        """Take in a cycle's percept, and the command that the robot should follow."""

    @abstractmethod
    def observe(self, state: State, percept: Percept) -> np.ndarray:
        """The policy's observation."""

    @abstractmethod
    def act(self, state: State, action: np.ndarray) -> tuple[State, np.ndarray]:
        """The next state, and the 23 joint targets for the policy's action."""

    def done(self, state: State) -> np.ndarray:
        """Whether the skill has finished with the last `act`, [robots, 1]. A walk never does."""
        return np.zeros((len(state[0]), 1), bool)

    def describe(self) -> dict[str, Any]:
        """Its constants, for the metadata of plain exports."""
        return {}

    def part_of(self, percept: Percept) -> Percept:
        """What its skill file would have of a percept."""
        return percept.sensed().up_to(SIGHT.stop if self.sees_ball else SENSOR_VALUES)

    def join(self, **terms: np.ndarray) -> np.ndarray:
        """An observation from its named terms."""
        return np.concatenate([terms[name] for name in self.observation], axis=1)

    def unpack(self, rows: np.ndarray) -> State:
        """The parts of a state that is kept as one row per robot. They are views."""
        return type(self.state_widths)(*[rows[:, columns] for columns in self._columns])

    def pack(self, state: State) -> np.ndarray:
        return np.concatenate(state, axis=1)
