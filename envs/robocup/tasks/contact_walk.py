"""T1Walk-v2: the walk of match_walk.py, without the torso's position, with noisy sensors, and among other robots.

It feels its speed in its legs, as the standing foot stays where it is. Two robots share each world, and in many
episodes they walk into each other.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ppomux.envs.robocup.controller import PLANAR
from ppomux.envs.robocup.draft import Draft
from ppomux.envs.robocup.noise import Noise
from ppomux.envs.robocup.scene import Change
from ppomux.envs.robocup.t1 import CYCLE, LEGS, Percept, ankles, turned, wrap
from ppomux.envs.robocup.task import Robot
from ppomux.envs.robocup.tasks import match_walk
from ppomux.envs.robocup.tasks.match_walk import LEFT_KNEE, RIGHT_KNEE, MatchWalk, MatchWalkController
from ppomux.envs.robocup.tasks.walk_controller import SMOOTHING
from ppomux.envs.trials import Episode, Trial, Trials

HIPS = np.array([0.0625, 0, -0.1155])  # their middle, from the torso
TRUST = 0.35  # per cycle, in what the legs say about the velocity
AMENDS = 0.12  # A walk learns to go aside and backwards by this share too slowly, so it is asked for as much more.
SENSOR_NOISE = Noise(orientation=np.radians(1), gyro=np.radians(2), angles=np.radians(0.2), speeds=np.radians(2))


def odometry(percept: Percept) -> tuple[np.ndarray, np.ndarray]:
    """The torso's velocity in its own frame if the lower foot stands still, and that ankle's depth below the torso."""
    angles, count = percept.angles[:, LEGS], len(percept.angles)
    both = ankles(np.concatenate([angles, angles + 0.001 * percept.speeds[:, LEGS]])) + HIPS
    feet, moving = both[:count], (both[count:] - both[:count]) / 0.001
    depths = (feet * percept.gravity[:, None]).sum(2)
    left = np.clip(0.5 + (depths[:, :1] - depths[:, 1:]) / 0.03, 0, 1)  # its share, while both feet are down
    foot, its_motion = (left * part[:, 0] + (1 - left) * part[:, 1] for part in (feet, moving))
    spin = percept.gyro
    swept = spin[:, [1, 2, 0]] * foot[:, [2, 0, 1]] - spin[:, [2, 0, 1]] * foot[:, [1, 2, 0]]  # np.cross is slower
    return -its_motion - swept, np.maximum(depths[:, :1], depths[:, 1:])


class FeltGait(NamedTuple):
    started: Any
    clock: Any
    command: Any
    knees: Any  # the sum of their angles
    depth: Any
    velocity: Any  # forward, sideways, up
    mean_velocity: Any  # forward, sideways, turn
    action: Any


class ContactWalkController(MatchWalkController):
    free_head = True
    state_widths = FeltGait(started=1, clock=1, command=3, knees=1, depth=1, velocity=3, mean_velocity=3, action=12)

    def sense(self, state: Any, percept: Percept, command: np.ndarray) -> Any:
        knees = percept.angles[:, [LEFT_KNEE]] + percept.angles[:, [RIGHT_KNEE]]
        moved = (knees < 0.4) & (state.knees - knees > 0.4)  # only a beam or the referee straightens both at once
        state = self.unpack(np.where(moved, 0.0, self.pack(state)))
        felt, depth = odometry(percept)
        velocity = state.velocity + np.maximum(TRUST, 1 - state.started) * (felt - state.velocity)
        motion = np.concatenate([velocity[:, :2], percept.gyro[:, 2:]], axis=1)
        more = np.concatenate([np.minimum(command[:, :1], 0), command[:, 1:2], 0 * knees], axis=1)
        wanted = match_walk.feasible(command + AMENDS * more)
        ramp = np.minimum(np.maximum(wanted - state.command, -self.ramp), self.ramp)
        clock = (state.clock + 1) % (2 * self.step_cycles)
        return state._replace(
            started=np.ones_like(knees),
            clock=np.where(state.started > 0, clock, match_walk.clock_of_the_legs(percept, self.step_cycles)),
            command=state.command + state.started * ramp,
            knees=knees,
            depth=depth,
            velocity=velocity,
            mean_velocity=state.mean_velocity + SMOOTHING * (motion - state.mean_velocity),
        )

    def terms(self, state: Any, percept: Percept) -> dict[str, np.ndarray]:
        return super().terms(state, percept) | {"height": state.depth}


V1_FALLS = 25  # percent of the meetings, from benchmarks/meeting.py


def few_falls(episodes: Sequence[Episode]) -> tuple[str, bool]:
    touched = [episode.metrics["fell"] for episode in episodes if episode.metrics["touched"]]
    return f"{sum(touched):.0f} of {len(touched)}", 300 * sum(touched) <= V1_FALLS * len(touched) and bool(touched)


MEETING = Trial("two meet at up to 1 m/s", f"a third of v1's {V1_FALLS}% fall", few_falls, {"meeting": True}, 100)
MEETING_SHARE, MEETING_STEPS = 0.7, 150  # of the training episodes; and how long one goes on after they are due to meet
APART = 60.0  # metres between two robots that are not to meet


class Truth(NamedTuple):
    """How the robots really move. It is what the reward and the trials go by."""

    position: np.ndarray
    heading: np.ndarray
    motion: np.ndarray
    mean_velocity: np.ndarray


class ContactWalk(MatchWalk):
    """A reset's `meeting=True` asks for a meeting. With other options, the second robot waits far away."""

    controller_class = ContactWalkController
    robots, noise = (Robot(), Robot(team=1)), SENSOR_NOISE
    # With a welded waist or calmed motors, a long run learns a gait that shakes the real waist until it falls. With
    # welded arms, it learns to meet others in a way that fails with real ones.
    draft_physics = Draft(substeps=4, implicit=False)
    eval_trials = Trials("walk", [*match_walk.table(speeds=0.15, straying=0.1), MEETING], options={"moderate": True})
    defaults: ClassVar = MatchWalk.defaults | {
        "total_timesteps": 14_000_000,
        "update_epochs": 3,
        "optimizer": "soap",
        "learning_rate": 3e-3,
        "desired_kl": 0.1,
        "gamma": 0.98,
        "gae_lambda": 0.9,
        "init_log_std": -1.2,
        "ent_coef": 0.01,
        "final_ent_scale": 0.0,
        "eval_interval": 5_000_000,
    }
    weights = MatchWalk.weights | {"sideways": 2.25, "off_pace": -2.0, "off_course": -2.0}

    def __init__(self, num_envs: int, moderate: bool | None = None) -> None:
        super().__init__(num_envs, moderate)
        self.truth = Truth(*(np.zeros((num_envs, width)) for width in (3, 1, 3, 3)))
        self.position, self.mean_velocity = self.truth.position, self.truth.mean_velocity
        self._courses = np.zeros((num_envs, 4))  # to a meeting: the x and y to make for, the heading and the speed
        self._meets_at = np.zeros(num_envs, int)  # the step, or 0 if it is not to meet the other
        self._touched, self._waits = np.zeros((2, num_envs), bool)
        self._head, self._head_goal = np.zeros((2, num_envs, 2))

    def start_scene(self, env: int, beam: np.ndarray, options: dict[str, Any]) -> Change:
        first = env % 2 == 0
        if first:
            meeting = options.get("meeting") if options else self.rngs[env].random() < MEETING_SHARE
            self._meets_at[env : env + 2] = self._plan_meeting(env, bool(options)) if meeting else 0
        (x, y, heading, speed), seconds = self._courses[env], self._meets_at[env] * CYCLE
        start = super().start_scene(env, np.array([0, 0, heading]) if seconds else beam, options)
        self._waits[env] = bool(options) and not (first or seconds)
        self._touched[env], self._head[env] = False, self.nominal_pose[:2]
        if seconds or self._waits[env]:
            self._upset_at[env] = np.iinfo(int).max
        place = np.subtract((x, y), turned(_way(speed, seconds), 0, heading)) if seconds else (0, 0 if first else APART)
        return start | Change(position=(*place, start.position[2]))

    def _plan_meeting(self, env: int, trial: bool) -> int:
        """Two straight courses, at any angle, that cross at one moment. Return its step."""
        rng = self.rngs[env]
        while True:
            seconds, headings = 3.0 if trial else rng.uniform(1, 2), rng.uniform(-np.pi, np.pi, 2)
            speeds = rng.uniform(0, 1 if trial else 1.2, 2)
            x, y = turned(_way(speeds, seconds), 0, headings)
            if np.hypot(x[0] - x[1], y[0] - y[1]) > 0.8:
                self._courses[env : env + 2] = np.column_stack([rng.uniform(-0.1, 0.1, (2, 2)), headings, speeds])
                return round(seconds / CYCLE)

    def begin(self, env: int, percept: Percept, options: dict[str, Any]) -> None:
        self.truth.position[env], self.truth.heading[env], self.truth.mean_velocity[env] = (
            percept.position,
            percept.heading,
            0,
        )
        if self._meets_at[env] or self._waits[env]:
            options = {"command": (0 if self._waits[env] else self._courses[env, 3], 0, 0)}
        super().begin(env, percept, options)

    def sense(self, ids: np.ndarray, percept: Percept) -> Any:
        super().sense(ids, percept)
        truth, heading = self.truth, percept.heading
        x, y, _ = (percept.position - truth.position[ids]).T
        motion = np.array([*turned(x, y, -heading), wrap(heading - truth.heading[ids, 0])]).T / CYCLE
        motion *= (np.hypot(x, y) < match_walk.JUMP)[:, None]
        mean = truth.mean_velocity[ids] + SMOOTHING * (motion - truth.mean_velocity[ids])
        for whole, part in zip(truth, now := Truth(percept.position, heading[:, None], motion, mean), strict=True):
            whole[ids] = part
        return now

    def steer(self, ids: np.ndarray, percept: Percept) -> None:
        """A robot holds its course to a meeting by stepping aside and turning. From then on it just walks ahead."""
        super().steer(ids, percept)
        if (meeting := self._meets_at[ids] > 0).any():
            ids, percept = ids[meeting], percept[meeting]
            x, y, heading, _ = self._courses[ids].T
            aside = turned(x - percept.position[:, 0], y - percept.position[:, 1], -heading)[1]
            self._touched[ids] |= percept.touches.any(1)
            coming = ~self._touched[ids] & (self.steps[ids] < self._meets_at[ids])
            self.wanted[ids, 1:] = (np.array([aside, wrap(heading - percept.heading)]) * coming).T

    def head_targets(self, ids: np.ndarray) -> np.ndarray | None:
        """It looks about, at up to 5 rad/s."""
        for env in ids[self.steps[ids] % 25 == 0].tolist():
            self._head_goal[env] = self.rngs[env].uniform((-1.5, -0.3), (1.5, 1.2))
        self._head[ids] += np.clip(self._head_goal[ids] - self._head[ids], -0.1, 0.1)
        return self._head[ids]

    def advance(self, ids: np.ndarray, percept: Percept) -> tuple[dict[str, np.ndarray], np.ndarray]:
        asked = self.command[ids]
        terms, fell = super().advance(ids, percept)
        terms["off_course"] = np.abs(self.mean_velocity[ids] - asked)[:, 1:].sum(1)
        for name in ("off_pace", "off_course"):  # in a tangle it may give way
            terms[name] *= ~self._touched[ids]
        return terms, fell

    def should_truncate(self, ids: np.ndarray, percept: Percept) -> np.ndarray:
        return (self._meets_at[ids] > 0) & (self.steps[ids] >= self._meets_at[ids] + MEETING_STEPS)

    def critic_inputs(self, ids: np.ndarray, percept: Percept) -> np.ndarray:
        """In the policy's mirror: its true motion, and the place and motion of the other robot if that is near."""
        truth, others, heading = self.truth, ids ^ 1, percept.heading
        x, y, _ = (truth.position[others] - percept.position).T
        speeds = turned(
            truth.mean_velocity[others, 0], truth.mean_velocity[others, 1], truth.heading[others, 0] - heading
        )
        near = np.maximum(1 - np.hypot(x, y) / 1.5, 0)
        forward, left = turned(x, y, -heading)
        side = np.where(self.controller_state.clock[ids, 0] >= self.controller_class.step_cycles, -1, 1)
        other = near * np.array([np.ones(len(ids)), forward, side * left, speeds[0], side * speeds[1]])
        own = [PLANAR(part[ids], side[:, None] < 0) for part in (truth.motion, truth.mean_velocity)]
        return np.hstack([*own, other.T, percept.touches[:, :2].any(1, keepdims=True)])

    def metrics(self, env: int, terminated: bool) -> dict[str, float]:
        if self._meets_at[env]:
            return {"fell": terminated, "fell_in_a_meeting": terminated, "touched": self._touched[env]}
        return super().metrics(env, terminated)


def _way(speed: Any, seconds: float) -> Any:
    """How far a robot comes that starts from a stand, as its command ramps up."""
    return speed * seconds - speed**2 / (2 * MatchWalkController.ramp[0] / CYCLE)
