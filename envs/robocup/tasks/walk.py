"""T1Walk-v0: follow a commanded forward, sideways and turning speed.

This is the task: how an episode starts, which commands it gives, what it pays for, and when it ends. What the policy
sees and moves is in walk_controller.py, and the table that it must pass in walk_trials.py.
"""

from typing import Any, ClassVar

import numpy as np

from ppomux.envs.robocup.draft import Draft
from ppomux.envs.robocup.skill import Skill
from ppomux.envs.robocup.t1 import CYCLE, LEGS, Percept
from ppomux.envs.robocup.tasks.walk_controller import COMMAND_HIGH, COMMAND_LOW, Gait, WalkController
from ppomux.envs.robocup.tasks.walk_trials import WALK_TRIALS, Odometer
from ppomux.envs.trials import Trials

COMMAND_STEPS = 150  # between two random commands
MODERATE_LOW, MODERATE_HIGH = (-0.4, -0.3, -0.8), (1.0, 0.3, 0.8)  # the range of the trials
ZERO_CHANCE = (0.25, 0.4, 0.4)  # that a part of a random command is 0, so that pure commands get practice
LONG_COMMAND_STEPS = 400  # in training: it learns a command's gait much sooner if that holds for long
# Uniform commands leave it stuck near 1 m/s, and slow to turn. So once it can walk, it practises its range's ends.
PRACTICE_FROM, PRACTICE_CHANCE = 0.25, 0.4  # the share of the training after which that practice begins
PRACTICE = [(1.35, 1.6)] * 3 + [(-0.6, -0.3)]  # m/s
SPIN_SHARE, SPIN = 0.2, (0.6, 1.0)  # the share of the practice that turns on the spot, and its rad/s

TOLERANCE = np.array([0.5, 0.25, 0.6])  # the error in each speed at which its reward has fallen to 1/e
TORSO_HEIGHT = 0.65  # metres
FOOT_LIFT = 0.06  # metres that the swinging foot should rise above the other
FOOT_TOLERANCE = 0.0015  # the squared error in that at which its reward has fallen to 1/e
FOOT_DELAY = 2.5  # cycles from a command to the foot's motion
FOOT_GAP = 0.14  # metres between the ankles, below which the feet may trip each other

# The walk holds its upper body still, and an episode is over before anything but a foot can touch the ground.
DRAFT = Draft(rigid=tuple(range(LEGS.start)), colliders=("left_foot", "right_foot"), substeps=2)


class Walk(Skill[Gait]):
    """`reset(options={"command": (forward, sideways, turn)})` fixes an episode's command; otherwise it is random."""

    controller_class: ClassVar[type[WalkController]] = WalkController
    draft_physics: ClassVar[Draft | None] = DRAFT
    eval_trials: ClassVar[Trials | None] = WALK_TRIALS
    has_lessons: ClassVar[bool] = True  # the long commands and the practice above
    defaults: ClassVar = {
        "total_timesteps": 1_250_000,
        "num_envs": 20,
        "num_steps": 64,
        "num_minibatches": 2,
        "update_epochs": 3,
        "learning_rate": 3.5e-3,
        "desired_kl": 0.12,
        "gamma": 0.965,  # looking further ahead, it fears falls so much that it learns its speeds late
        "gae_lambda": 0.86,
        "vf_clip_coef": 0.6,
        "ent_coef": 0.013,  # much noise finds the sprint
        "final_ent_scale": 0.3,
        "init_log_std": -1.3,
        "noise_fade": 0.0,  # with too little, it comes to rely on the draft's errors
        "hidden": (64, 64),  # wider layers walk no better, and make the update far dearer
        "critic_norm": False,  # in so short a run it only costs time
        "eval_interval": 1_250_000,
        "eval_episodes": 4,
    }
    weights = {  # noqa: RUF012
        "alive": 0.5,
        "forward": 2.0,
        "sideways": 1.5,
        "turn": 1.0,
        "stepping": 0.7,
        "tilt": -5.0,
        "height": -20.0,
        "rocking": -0.05,
        "sole_tilt": -0.7,
        "hip_yaw": -1.0,
        "action_change": -0.15,
        "feet_close": -5.0,
    }

    def __init__(self, num_envs: int, moderate: bool | None = None) -> None:
        """`moderate` keeps random commands within the trials' range. If it is None, each reset's options decide."""
        super().__init__(num_envs)
        self.moderate = moderate
        self.command, self.action = self.controller_state.command, self.controller_state.action
        self.velocity, self.mean_velocity = self.controller_state.velocity, self.controller_state.mean_velocity
        self.position = getattr(self.controller_state, "position", np.zeros((num_envs, 3)))
        self.fixed = np.zeros(num_envs, bool)  # the episode has one command
        self._in_trials = np.zeros(num_envs, bool)
        self._odometer = Odometer(num_envs)

    def reset_targets(self, rng: np.random.Generator) -> np.ndarray:
        """Ten cycles from the beam's straight joints into the nominal pose, and six to settle."""
        return np.minimum(np.arange(1, 17) / 10, 1)[:, None] * self.nominal_pose

    def begin(self, env: int, percept: Percept, options: dict[str, Any]) -> None:
        super().begin(env, percept, options)
        self.controller_state.clock[env] += self._first_leg(env) * self.controller_class.step_cycles
        self.fixed[env], self._in_trials[env] = "command" in options, options.get("moderate", False)
        self.wanted[env] = options["command"] if self.fixed[env] else self.random_command(env)

    def steer(self, ids: np.ndarray, percept: Percept) -> None:
        """Set `wanted`. It runs after every step."""
        period = LONG_COMMAND_STEPS if self.has_lessons and self.training_progress < 1 else COMMAND_STEPS
        for env in ids[self.steps[ids] % period == 0]:
            if not self.fixed[env]:
                self.wanted[env] = self.random_command(env)

    def advance(self, ids: np.ndarray, percept: Percept) -> tuple[dict[str, np.ndarray], np.ndarray]:
        asked = self.state_of(ids)  # the step is judged by the command and the clock that it was taken under
        self.steer(ids, percept)
        gait = self.sense(ids, percept)
        if np.count_nonzero(self.fixed):
            self._odometer.record(ids, self.steps[ids], gait)
        forward, sideways, turn = np.exp(-np.abs(gait.mean_velocity - asked.command) / TOLERANCE).T
        terms = {"alive": np.ones(len(ids)), "forward": forward, "sideways": sideways, "turn": turn}
        terms |= footwork(percept, asked.clock[:, 0], self.controller_class.step_cycles) | posture(percept)
        terms["action_change"] = self.action_change[ids]
        return terms, fallen(percept)

    def reward(self, total: np.ndarray, terminated: np.ndarray) -> np.ndarray:
        return np.maximum(total, 0) * CYCLE  # never negative, so falling is never a way out

    def metrics(self, env: int, terminated: bool) -> dict[str, float]:
        speeds = self._odometer.read(env, self.steps[env], self.position[env])
        return super().metrics(env, terminated) | (speeds if self.fixed[env] else {})

    def _first_leg(self, env: int) -> int:
        return int(self.rngs[env].integers(2))

    def random_command(self, env: int) -> np.ndarray:
        """The next command, unless the episode has a fixed one."""
        rng = self.rngs[env]
        if self._in_trials[env] if self.moderate is None else self.moderate:
            return rng.uniform(MODERATE_LOW, MODERATE_HIGH) * (rng.random(3) > ZERO_CHANCE)
        command = rng.uniform(COMMAND_LOW, COMMAND_HIGH) * (rng.random(3) > ZERO_CHANCE)
        if self.has_lessons and PRACTICE_FROM < self.training_progress < 1 and rng.random() < PRACTICE_CHANCE:
            if rng.random() < SPIN_SHARE:
                return np.array([0, 0, rng.choice((-1, 1)) * rng.uniform(*SPIN)])
            command = np.append(rng.uniform(*rng.choice(PRACTICE)), command[1:] / 2)
        command[1:] *= np.clip(1.25 - 0.7 * command[0], 0.25, 1)  # no sharp turns at a run
        return command


def footwork(percept: Percept, clock: np.ndarray, step_cycles: int) -> dict[str, np.ndarray]:
    """Lift each foot in time with the clock, and keep the two apart."""
    ankles = percept.ankles()
    right_to_left = ankles[:, 0] - ankles[:, 1]
    left_above_right = -np.vecdot(right_to_left, percept.gravity)
    wanted = FOOT_LIFT * np.sin((clock + (0.5 - FOOT_DELAY)) * (np.pi / step_cycles))
    return {
        "stepping": np.exp(-((left_above_right - wanted) ** 2) / FOOT_TOLERANCE),
        "feet_close": np.maximum(FOOT_GAP - right_to_left[:, 1], 0),
    }


def posture(percept: Percept) -> dict[str, np.ndarray]:
    """Keep the torso upright and calm, the soles level and the toes forward."""
    hip_pitch, hip_roll, hip_yaw, knee, ankle_pitch, ankle_roll = percept.angles[:, LEGS].reshape(-1, 2, 6).T.copy()
    lean_forward, lean_left, _ = percept.gravity.T  # for small tilts, these are angles
    sole_pitch, sole_roll = lean_forward + hip_pitch + knee + ankle_pitch, hip_roll + ankle_roll - lean_left
    return {
        "tilt": lean_forward**2 + lean_left**2,
        "height": (percept.height - TORSO_HEIGHT) ** 2,
        "rocking": squares(percept.gyro[:, :2]),
        "sole_tilt": squares(sole_pitch.T) + squares(sole_roll.T),
        "hip_yaw": squares(hip_yaw.T),
    }


def fallen(percept: Percept) -> np.ndarray:
    return (percept.height < 0.45) | (percept.gravity[:, 2] > -(0.5**0.5))  # low, or tilted past 45°


def squares(rows: np.ndarray) -> np.ndarray:
    return np.vecdot(rows, rows)
