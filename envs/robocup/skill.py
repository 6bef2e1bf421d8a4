"""The base class of tasks that leave observing and acting to a `Controller`."""

import operator
from typing import Any, ClassVar, Generic

import numpy as np

from ppomux.envs.robocup.controller import Controller, State
from ppomux.envs.robocup.t1 import HEAD, SENSOR_VALUES, SIGHT, TRUTH, Percept
from ppomux.envs.robocup.task import Task

SETTINGS = ("action_size", "action_limit", "action_scale", "kp", "kd", "nominal_pose")
_settings_of = operator.attrgetter(*SETTINGS)
PROBE_CYCLES, PROBE_COMMAND = 30, (0.3, 0.1, 0.1)


class Skill(Task, Generic[State]):
    """It keeps the controller's state for each robot. A subclass adds the start, the commands and the reward.

    Its `advance` must call `sense` once. `wanted` is the command that the controller gets.
    """

    controller_class: ClassVar[type[Controller]]
    takes_command = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if controller := vars(cls).get("controller_class"):
            declared = {name: getattr(controller, name) for name in SETTINGS}
            declared["observation_layout"] = {name: len(rule) for name, rule in controller.observation.items()}
            for name in declared.keys() - vars(cls).keys():
                setattr(cls, name, declared[name])

    def __init__(self, num_envs: int) -> None:
        super().__init__(num_envs)
        self._controller: Controller[State] = self.controller_class()
        self._states = np.zeros((num_envs, self._controller.state_size))
        self.controller_state = self._controller.unpack(self._states)  # a view of all robots' states
        self.wanted = np.zeros((num_envs, self._controller.command_size))
        self.action_change = np.zeros(num_envs)  # the last step's mean square, if the state keeps its `action`

    def tuned_controller(self) -> Controller[State]:
        """The controller, with the gains, pose and scale that this task has now."""
        vars(self._controller).update(zip(SETTINGS, _settings_of(self), strict=True))
        return self._controller

    def state_of(self, ids: np.ndarray) -> State:
        return self._controller.unpack(self._states.take(ids, axis=0))

    def sense(self, ids: np.ndarray, percept: Percept) -> State:
        """Give the controller a percept, and return its new state."""
        state = self.tuned_controller().sense(self.state_of(ids), self._controller.part_of(percept), self.wanted[ids])
        self._states[ids] = self._controller.pack(state)
        return state

    def begin(self, env: int, percept: Percept, options: dict[str, Any]) -> None:
        self._states[env] = 0
        self.sense(np.array([env]), percept)

    def observe(self, ids: np.ndarray, percept: Percept) -> np.ndarray:
        return self.tuned_controller().observe(self.state_of(ids), self._controller.part_of(percept))

    def targets(self, ids: np.ndarray, actions: np.ndarray) -> np.ndarray:
        state, targets = self.tuned_controller().act(before := self.state_of(ids), actions)
        if hasattr(state, "action"):
            change = state.action - before.action  # type: ignore[attr-defined]
            self.action_change[ids] = np.vecdot(change, change) / change.shape[1]
        self._states[ids] = self._controller.pack(state)
        if self._controller.free_head and (head := self.head_targets(ids)) is not None:
            targets[:, HEAD] = head
        return targets

    def head_targets(self, ids: np.ndarray) -> np.ndarray | None:
        """If the controller leaves the head free: its yaw and pitch as an agent might turn it, [robots, 2]."""
        return None

    def fingerprint(self) -> list[list[float]]:
        """What a new task's controller makes of fixed inputs. It tells whether that was edited after a training."""
        state, controller = self.state_of(np.array([0])), self.tuned_controller()
        rng, rows = np.random.RandomState(0), []  # NumPy never changes this generator's stream
        for _ in range(PROBE_CYCLES):
            percept = controller.part_of(made_up_percept(rng, self.nominal_pose))
            state = controller.sense(state, percept, np.resize(PROBE_COMMAND, (1, controller.command_size)))
            observation = controller.observe(state, percept)
            state, targets = controller.act(state, rng.normal(size=(1, self.action_size)))
            values = np.hstack([observation[0], targets[0], np.ravel(self.kp), np.ravel(self.kd)])
            rows.append((np.cos(np.outer([1, 2], np.arange(len(values)))) @ values).tolist())
        return rows

    def describe(self) -> dict[str, Any]:
        return super().describe() | self.tuned_controller().describe()


def made_up_percept(rng: np.random.RandomState, pose: np.ndarray) -> Percept:
    """The percept of one robot that stands in a pose, with a little noise."""
    values = rng.normal(0, 0.01, (1, TRUTH.stop))
    values[0, [0, 6, SIGHT.start]] += 1, 0.65, 1.2
    values[0, 13:SENSOR_VALUES:2] += pose
    return Percept(values)
