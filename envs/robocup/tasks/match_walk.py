"""T1Walk-v1: the walk of walk.py, made to survive a match.

It steps faster and runs faster. It takes over from a beam or from another skill, is pushed about, and starts afresh
when the referee has moved it.
"""

from collections import namedtuple
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from ppomux.envs.robocup.scene import Change
from ppomux.envs.robocup.t1 import CYCLE, JOINTS, LEGS, SENSOR_VALUES, Percept, turned, wrap
from ppomux.envs.robocup.tasks import walk_trials
from ppomux.envs.robocup.tasks.walk import DRAFT, Walk
from ppomux.envs.robocup.tasks.walk_controller import Gait, WalkController, leg
from ppomux.envs.robocup.tasks.walk_trials import WALK_TRIALS, commanded
from ppomux.envs.trials import Episode, Trial, Trials

SLOWEST, FASTEST = np.array([-0.6, -0.4, -1.0]), np.array([2.0, 0.4, 1.0])  # forward, sideways, turn
TRIM_RATE, MOST_TRIM = 0.02, np.array([0.25, 0.12, 0.2])
JUMP, TWIST = 0.15, 0.6  # metres and radians in one cycle, which only a beam or a referee can do
LEFT_KNEE, RIGHT_KNEE = LEGS.start + 3, LEGS.start + 9
KNEE_DELAY = 2.0  # cycles from a command to the knee's motion
SOLES_TO_TORSO = 0.17  # metres to add to the ankles' depth below the hips for a torso that stands just clear

MatchGait = namedtuple("MatchGait", [*Gait._fields, "trim"])  # type: ignore[misc]


class MatchWalkController(WalkController):
    step_cycles = 10
    lift, ramp = 1.5 * WalkController.lift, WalkController.ramp * (0.75, 1, 1)
    state_widths: ClassVar[Any] = MatchGait(*WalkController.state_widths, 3)  # type: ignore[call-arg]
    nominal_pose = WalkController.nominal_pose + 0.7 * (np.arange(JOINTS) == 1)  # it sees from its toes to the horizon

    def sense(self, state: Any, percept: Percept, command: np.ndarray) -> Any:
        moved = np.abs(percept.position - state.position).max(axis=1, keepdims=True) > JUMP
        moved = moved | (np.abs(wrap(percept.heading[:, None] - state.heading)) > TWIST)
        state = self.unpack(np.where(moved, 0.0, self.pack(state)))
        # The trim is an integrator: while the command holds, it asks for as much more as the robot falls short.
        wanted = feasible(command)
        gait = super().sense(state, percept, wanted + state.trim)
        steady = np.abs(gait.command - wanted - state.trim) < 0.001
        trim = np.clip(state.trim + TRIM_RATE * steady * (wanted - gait.mean_velocity), -MOST_TRIM, MOST_TRIM)
        clock = np.where(state.started > 0, gait.clock, clock_of_the_legs(percept, self.step_cycles))
        return gait._replace(clock=clock, trim=trim)  # type: ignore[call-arg]

    def describe(self) -> dict[str, Any]:
        return {}  # an agent that reads v0's "gait" would drive this walk wrongly


def feasible(command: np.ndarray) -> np.ndarray:
    """The faster it runs, the less it may step aside or turn."""
    share = np.clip(1.5 - 0.625 * command[:, :1], 0.25, 1)
    scale = np.concatenate([np.ones_like(share), share, share], axis=1)
    return np.minimum(np.maximum(command, scale * SLOWEST), scale * FASTEST)


def clock_of_the_legs(percept: Percept, step_cycles: int) -> np.ndarray:
    """Where in a pair of steps the robot is, by which knee is the more bent. 0 if it stands still."""
    bend = percept.angles[:, LEFT_KNEE] - percept.angles[:, RIGHT_KNEE]
    bending = (percept.speeds[:, LEFT_KNEE] - percept.speeds[:, RIGHT_KNEE]) * (CYCLE * step_cycles / np.pi)
    ticks = np.arctan2(bend, bending + 0.01) * (step_cycles / np.pi)
    stepping = np.hypot(bend, bending) > 0.1
    return (stepping * (np.round(ticks + KNEE_DELAY + 2 * step_cycles) % (2 * step_cycles)))[:, None]


def near(name: str, axis: int, speed: float, unit: str, share: float) -> Trial:
    return commanded(
        f"{name} {speed:+} {unit}",
        speed * np.eye(3)[axis],
        f"within {share:.0%}",
        f"{{{name}:+.2f}} {unit}",
        lambda m: abs(m[name] / speed - 1) <= share,
    )


def falls(name: str, percent: int, **options: Any) -> Trial:
    def judge(episodes: Sequence[Episode]) -> tuple[str, bool]:
        fell = sum(bool(episode.metrics["fell"]) for episode in episodes)
        return f"{fell} of {len(episodes)}", 100 * fell <= percent * len(episodes)

    return Trial(name, f"at most {percent}% fall" if percent else "no fall", judge, options, episodes=100)


def table(speeds: float = 0.1, straying: float = 0.05) -> list[Trial]:
    """`speeds` is the share by which a sideways or a turning speed may be off."""
    return [
        *walk_trials.table(straying),
        commanded("run 1.8 m/s", (1.8, 0, 0), "at least 1.6", "{forward:.2f} m/s", lambda m: m["forward"] >= 1.6),
        commanded("run 2.0 m/s", (2.0, 0, 0), "at least 1.6", "{forward:.2f} m/s", lambda m: m["forward"] >= 1.6),
        *(near("sideways", 1, speed, "m/s", speeds) for speed in (0.3, -0.3)),
        *(near("turn", 2, rate, "rad/s", speeds) for rate in (0.9, -0.9)),
        falls("a sprint, then any commands", 2, sprint=True),
        falls("pushed by 0.6 m/s every 3 s", 5, push=0.6),
        falls("moved by the referee", 0, referee=True, max_episode_steps=300),
    ]


UPSET_STEPS, UPSET_AT = 150, 110  # in a trial, a push or a move comes this long after each new command
UPSET_GAP, HARDEST_PUSH = (40, 100), 0.85  # in training: steps, and m/s


class MatchWalk(Walk):
    """A reset without options gives a training episode, with all that can happen. With options, only what they name."""

    controller_class = MatchWalkController
    draft_physics = replace(DRAFT, substeps=3)  # its quick steps need finer physics
    eval_trials = Trials("walk", table(), options=WALK_TRIALS.options)
    has_lessons = False
    defaults: ClassVar = {
        "total_timesteps": 8_000_000,
        "num_envs": 64,
        "num_steps": 64,
        "num_minibatches": 4,
        "update_epochs": 5,
        "optimizer": "adam",
        "learning_rate": 2e-3,
        "desired_kl": 0.06,
        "gamma": 0.97,
        "gae_lambda": 0.92,
        "vf_clip_coef": 0.5,
        "init_log_std": -1.0,
        "noise_fade": 0.0,
        "ent_coef": 0.006,
        "final_ent_scale": -0.5,
        "weight_decay": 0.04,
        "hidden": (128, 128),
        "critic_norm": True,
        "eval_interval": 2_000_000,
    }
    weights = Walk.weights | {"alive": 1.0, "stepping": 1.5, "off_pace": -1.0}

    def __init__(self, num_envs: int, moderate: bool | None = None) -> None:
        super().__init__(num_envs, moderate)
        self._options: list[dict[str, Any]] = [{}] * num_envs
        self._upset_at = np.zeros(num_envs, int)

    def start_scene(self, env: int, beam: np.ndarray, options: dict[str, Any]) -> Change:
        """On the centre spot, from where no sprint reaches a goal."""
        rng, self._options[env] = self.rngs[env], options
        start, self._upset_at[env] = Change.upright(0, 0, beam[2]), UPSET_AT
        if options:
            return start
        build = Change(payload=rng.uniform(-1, 1), friction=rng.uniform(0.8, 1.2))
        return (start if rng.random() < 0.3 else self._handed_over(rng, beam[2])) | build

    def reset_targets(self, rng: np.random.Generator) -> np.ndarray:
        return np.tile(self.nominal_pose, (2, 1))

    def advance(self, ids: np.ndarray, percept: Percept) -> tuple[dict[str, np.ndarray], np.ndarray]:
        asked = self.command[ids, 0]
        terms, fell = super().advance(ids, percept)
        terms["off_pace"] = np.abs(self.mean_velocity[ids, 0] - asked)  # unlike "forward", it counts at any error
        return terms, fell

    def change_scene(self, ids: np.ndarray, percept: Percept) -> dict[int, Change]:
        changes = {}
        for env in ids[self.steps[ids] >= self._upset_at[ids]].tolist():
            rng, options = self.rngs[env], self._options[env]
            self._upset_at[env] += UPSET_STEPS if options else rng.integers(*UPSET_GAP)
            hardest = HARDEST_PUSH * min(1, 4 * self.training_progress)
            if options.get("referee") or (not options and rng.random() < 0.05):
                x, y = rng.uniform(-10, 10, 2)
                changes[env] = Change.upright(x, y, rng.uniform(-np.pi, np.pi))
            elif speed := options.get("push") if options else hardest * np.sqrt(rng.random()):
                changes[env] = Change(push=(*turned(speed, 0 * speed, rng.uniform(-np.pi, np.pi)), 0))
        return changes

    def _handed_over(self, rng: np.random.Generator, heading: float) -> Change:
        """Roughly standing, and moving a little, as a kick or a get-up leaves it."""
        body = Percept(np.zeros((1, SENSOR_VALUES)))
        crouch = rng.uniform(-0.2, 0.4) * np.array(leg(pitch=-1, knee=2, toe=-1) * 2)
        body.angles[0] = self.nominal_pose
        body.angles[0, LEGS] += crouch + rng.normal(0, 0.08, 12)
        body.speeds[0, LEGS] = rng.normal(0, 1, 12)
        body.quaternion[0] = np.cos(heading / 2), *rng.normal(0, 0.03, 2), np.sin(heading / 2)
        height = SOLES_TO_TORSO + (body.ankles()[0] @ body.gravity[0]).max()
        quaternion = body.quaternion[0] / np.linalg.norm(body.quaternion)
        velocity, spin = (*rng.normal(0, 0.2, 2), 0), rng.normal(0, 0.4, 3)
        return Change((0, 0, height), quaternion, velocity, spin, body.angles[0], body.speeds[0])

    def _first_leg(self, env: int) -> int:
        return 0  # the controller chooses, as in a match

    def random_command(self, env: int) -> np.ndarray:
        rng, options = self.rngs[env], self._options[env]
        if self._in_trials[env] if self.moderate is None else self.moderate:
            return super().random_command(env)
        command = rng.uniform(SLOWEST, FASTEST) * (rng.random(3) > (0.2, 0.35, 0.35))
        if not self.steps[env] if options.get("sprint") else rng.random() < 0.1:
            command[0] = FASTEST[0]
        return command
