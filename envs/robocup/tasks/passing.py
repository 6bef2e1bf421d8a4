"""T1Pass-v0: follow the ball by eye, step up to it, and pass it along an aim so that it stops after a given length.

Like the kick, it is a row of steps in which the policy corrects a script. But it plans how many it needs, watches the
ball until it strikes, and feels its own motion in its legs.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ppomux.envs.robocup.controller import LEG_JOINTS, PLANAR, SPIN, VECTOR, Controller, unchanged
from ppomux.envs.robocup.noise import Noise
from ppomux.envs.robocup.scene import BALL_RADIUS, Change
from ppomux.envs.robocup.t1 import CYCLE, LEGS, Percept, turned, wrap
from ppomux.envs.robocup.tasks.between_walks import DURING, BetweenWalks
from ppomux.envs.robocup.tasks.contact_walk import SENSOR_NOISE, TRUST, odometry
from ppomux.envs.robocup.tasks.kick import (
    KICK_CYCLES,
    STEP_CYCLES,
    SWING,
    AtTheBall,
    Kick,
    KickController,
    launch,
    rotated,
    step_length,
    step_phase,
    way_to_go,
)
from ppomux.envs.robocup.tasks.match_walk import MatchWalkController, clock_of_the_legs
from ppomux.envs.robocup.tasks.walk import fallen, footwork, posture, squares
from ppomux.envs.robocup.tasks.walk_controller import STRIDE
from ppomux.envs.trials import Trials, median, share

WAIST = LEGS.start - 1
STEPS = np.arange(-5, 3)  # that the policy can tell apart. The swing is step 0
LOOKING, GIVE_UP = -20.0, -17  # the step from which it waits for a first sight of the ball, and where that ends
LONGEST_STEP = np.array([0.25, 0.08, 0.2])
EYE = 0.4  # the trust in a sight of the ball
TOO_FAR = 0.15  # metres from the sweet spot, at which it once takes two more steps


def rolling_speed(length: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """The speed that a ball has half a second after a pass of this length. It rolls furthest along a diagonal."""
    return 0.72 * (length / (1 + 0.27 * np.sin(2 * direction) ** 4)) ** 0.69


class Passing(NamedTuple):
    started: Any
    step: Any
    tick: Any  # cycles into the step
    right: Any  # 1 while the right leg swings
    tried: Any  # 1 once it has put the swing off
    direction: Any  # on the field, in which the ball must start
    speed: Any  # at which it must roll
    ball: Any  # from the torso, along the field's x and y
    ahead: Any  # the ball and that direction in the robot's present frame
    velocity: Any
    depth: Any
    action: Any


class PassController(Controller[Passing]):
    """Its command is the aim from the robot's heading, and the length. Only the first one counts."""

    command_size, sees_ball = 2, True
    state_widths = Passing(1, 1, 1, 1, 1, direction=1, speed=1, ball=2, ahead=3, velocity=3, depth=1, action=12)
    observation: ClassVar = {
        "gravity": VECTOR,
        "gyro": SPIN,
        "velocity": VECTOR,
        "ball_and_aim": PLANAR,
        "way_to_go": PLANAR,
        "speed": unchanged(1),
        "step": unchanged(len(STEPS)),
        "clock": unchanged(4),
        "depth": unchanged(1),
        "leg_angles": LEG_JOINTS,
        "leg_speeds": LEG_JOINTS,
        "last_action": LEG_JOINTS,
    }
    action_size, action_limit, action_scale = 12, 4.0, 0.3
    nominal_pose, kp, kd = KickController.nominal_pose, KickController.kp, KickController.kd

    def sense(self, state: Passing, percept: Percept, command: np.ndarray) -> Passing:
        heading, clock, (felt, depth) = (
            percept.heading[:, None],
            clock_of_the_legs(percept, STEP_CYCLES),
            odometry(percept),
        )
        aim = heading + command[:, :1]
        first = state._replace(
            started=np.ones_like(heading),
            step=LOOKING + 0 * heading,
            tick=clock % STEP_CYCLES,
            right=1.0 * (clock >= STEP_CYCLES),
            direction=launch(aim),
            speed=rolling_speed(np.clip(command[:, 1:], *LENGTHS), aim),
            velocity=felt,
        )
        state = self.unpack(np.where(state.started > 0, self.pack(state), self.pack(first)))

        # Between two sights the ball moves as the legs say. A report that cannot be the ball is left out.
        looking, sight = state.step < GIVE_UP, percept.from_torso(percept.ball)
        expected = state.ball - CYCLE * rotated(state.velocity, heading)
        surprise = np.where(looking, _norm(sight) - 1.2, _norm(sight[:, :2] - expected))
        sees = (percept.ball[:, :1] > 0) & (surprise < 0.4) & (np.abs(sight[:, 2:] + depth - 0.07) < 0.2)
        ball = expected + sees * np.where(looking, 1.0, EYE) * (sight[:, :2] - expected)
        ahead = np.concatenate([rotated(ball, -heading), wrap(state.direction - heading)], axis=1)
        state = state._replace(
            ball=ball, ahead=ahead, velocity=state.velocity + TRUST * (felt - state.velocity), depth=depth
        )
        step = np.where(looking & sees, _plan(state), state.step)
        return state._replace(step=step, ahead=ahead * ((step <= 0) & (step > GIVE_UP)))

    def observe(self, state: Passing, percept: Percept) -> np.ndarray:
        phase = step_phase(state)
        observation = self.join(
            gravity=percept.gravity,
            gyro=percept.gyro,
            velocity=state.velocity,
            ball_and_aim=state.ahead,
            way_to_go=np.tanh(5 * _way(state)),  # the last centimetres matter most
            speed=state.speed,
            step=1.0 * (np.clip(state.step, STEPS[0], STEPS[-1]) == STEPS),
            clock=np.concatenate([np.sin(phase), np.cos(phase), np.sin(3 * phase), np.cos(3 * phase)], axis=1),
            depth=state.depth,
            leg_angles=percept.angles[:, LEGS],
            leg_speeds=percept.speeds[:, LEGS],
            last_action=state.action,
        )
        return self.mirror(observation, state.right > 0)

    def act(self, state: Passing, action: np.ndarray) -> tuple[Passing, np.ndarray]:
        phase, right, way = step_phase(state), state.right > 0, _way(state)
        travel = np.clip(PLANAR(way, right) / np.clip(-state.step, 1.7, 4), -LONGEST_STEP, LONGEST_STEP)
        stride = np.sin(phase) * MatchWalkController.lift + np.cos(phase) * (travel @ STRIDE)
        swing = (1.0 * (state.tick == np.arange(KICK_CYCLES))) @ SWING * (0.5 + 0.08 * state.speed)
        legs = LEG_JOINTS(np.where(state.step == 0, swing, stride) + self.action_scale * action, right)
        over = state.tick + 1 >= step_length(state)
        again = over & (state.step == -1) & (state.tried == 0) & (_norm(way[:, :2]) > TOO_FAR)
        step = state.step + over - 2.0 * again
        state = state._replace(
            step=np.where(step == GIVE_UP, STEPS[-1] + 1.0, step),
            tick=np.where(over, 0.0, state.tick + 1),
            right=(state.right + over) % 2,
            tried=state.tried + again,
            action=LEG_JOINTS(action, right),
        )
        return state, self.nominal_pose + np.concatenate([np.zeros((len(action), LEGS.start)), legs], axis=1)

    def done(self, state: Passing) -> np.ndarray:
        return state.step > STEPS[-1]


def _plan(state: Passing) -> np.ndarray:
    """The number of the present step: enough for the way, and such that the leg on the ball's side swings."""
    along, across = turned(state.ahead[:, :1], state.ahead[:, 1:2], -state.ahead[:, 2:])
    steps = np.floor(np.clip(2.5 + 4 * np.abs(along - 0.3) + 4 * np.abs(across) + np.abs(state.ahead[:, 2:]), 3, 7))
    return -steps - (steps + state.right + (across < 0)) % 2


def _way(state: Any) -> np.ndarray:
    return way_to_go(state) * ((state.step <= 0) & (state.step > GIVE_UP))


def _norm(vectors: np.ndarray) -> np.ndarray:
    return np.hypot(vectors[:, 0:1], vectors[:, 1:2])


LENGTHS = 3.0, 20.0  # metres
# The ball's x and y from the torso, its speed and the direction of that, the aim, and the length.
LEAST, MOST = (0.4, -0.3, 0, -np.pi, -np.pi / 4, LENGTHS[0]), (1.0, 0.3, 0.5, np.pi, np.pi / 4, LENGTHS[1])
STRUCK = 1.0  # m/s
TRIALS = [
    median("median error of the length", "off_length", "at most 15%", "%", lambda percent: percent <= 15),
    median("median error of the aim", "off_aim", "at most 5°", "°", lambda degrees: degrees <= 5),
    median("median time to the strike", "strike", "at most 1.5 s", " s", lambda seconds: seconds <= 1.5),
    share("hits the ball", 90, lambda m: m["hit"] > 0),
    share("walks on without a fall", 95, lambda m: not m["fell"]),
]


class Pass(AtTheBall[Passing]):
    controller_class, notice = PassController, 2
    noise = Noise.COMING | SENSOR_NOISE
    draft_physics = replace(Kick.draft_physics, rigid=tuple(range(WAIST)), implicit=False)  # a waist that can shake
    shipped_walk = Path(__file__).with_name("contact_walk.npz")
    eval_trials = Trials("pass", TRIALS)
    defaults: ClassVar = BetweenWalks.defaults | {
        "total_timesteps": 10_000_000,
        "update_epochs": 3,
        "optimizer": "soap",
        "learning_rate": 3e-3,
        "desired_kl": 0.1,
        "gae_lambda": 0.9,
        "eval_interval": 5_000_000,
    }
    weights = {  # noqa: RUF012
        "strike": 3.0,
        "roll": 6.0,
        "placement": 2.0,
        "recovery": 3.0,
        "fall": -4.0,
        "delay": -1.0,
        "alive": 0.02,
        "stepping": 0.03,
        "tilt": -0.2,
        "height": -0.5,
        "sole_tilt": -0.01,
        "action_change": -0.01,
    }

    def __init__(self, num_envs: int, walk: str | None = None) -> None:
        super().__init__(num_envs, walk)
        self._setups = np.zeros((num_envs, len(LEAST)))
        self._struck_at, self._error = np.zeros((2, num_envs))
        self._tried = np.zeros(num_envs, bool)

    def _set_up(self, env: int) -> None:
        self._setups[env], self._struck_at[env], self._tried[env] = self.rngs[env].uniform(LEAST, MOST), np.inf, False

    def fastest_approach(self) -> float:
        return 1.0 if self.in_training else 0.7  # most falls follow a fast approach, so those get more practice

    def lead_in(self, ids: np.ndarray, percept: Percept) -> np.ndarray:
        self.wanted[ids], self._aims[ids] = self._setups[ids, 4:], percept.heading + self._setups[ids, 4]
        return super().lead_in(ids, percept)

    def judge(self, ids: np.ndarray, percept: Percept) -> tuple[dict[str, np.ndarray], np.ndarray]:
        state, ball, during = self.state_of(ids), percept.true_ball, self.stage[ids] == DURING
        step, tick, fell = state.step[:, 0], state.tick[:, 0], fallen(percept)
        begins, done = during & (tick == 0), during & (step > STEPS[-1])
        self._fell[ids], self._ball[ids] = fell, ball[:, :2]
        self._lay_at[ids[during & (step < 0)]] = ball[during & (step < 0), :2]
        struck = ids[during & (step >= 0) & (squares(ball[:, 3:5]) > STRUCK**2)]
        self._struck_at[struck] = np.minimum(self._struck_at[struck], self.steps[struck] - self.stage_began[struck])

        # A struck ball slides before it rolls, and loses three tenths of its speed on the way.
        wanted = rolling_speed(self._setups[ids, 5], self._aims[ids]) / np.where(done, 1, 0.7)
        along, across = turned(ball[:, 3], ball[:, 4], -launch(self._aims[ids]))
        self._error[ids] = error = np.hypot(along - wanted, 1.5 * across) / wanted
        good = 0.5 * np.maximum(1 - error, 0) + 0.5 * np.exp(-error / 0.15)

        clock = (tick - 1 + STEP_CYCLES * state.right[:, 0]) % (2 * STEP_CYCLES)
        terms = footwork(percept, clock, STEP_CYCLES) | posture(percept)
        unsteady = (
            squares(self.velocity[ids, :2]) + 20 * terms["tilt"] + 0.1 * squares(percept.gyro) + 100 * terms["height"]
        )
        tried, self._tried[ids] = self._tried[ids], state.tried[:, 0] > 0
        terms |= {
            "strike": (begins & (step == 1)) * good,
            "roll": done * ~fell * good,
            "placement": (begins & (step == 0)) * np.exp(-np.sqrt(squares(_way(state) * (1, 1, 0.3))) / 0.15),
            "recovery": done * ~fell / (1 + unsteady),
            "fall": 1.0 * fell,
            "delay": 1.0 * (self._tried[ids] & ~tried),
            "alive": np.ones(len(ids)),
            "stepping": terms["stepping"] * (step != 0),
            "sole_tilt": terms["sole_tilt"] * (step != 0),
            "action_change": self.action_change[ids],
        }
        return terms, fell | (done & self.in_training)

    def critic_inputs(self, ids: np.ndarray, percept: Percept) -> np.ndarray:
        """The true motion of the ball and of the robot, and how good the pass is."""
        ball, side = percept.true_ball, 1 - 2 * self.controller_state.right[ids, 0]
        along, across = turned(ball[:, 3], ball[:, 4], -launch(self._aims[ids]))
        forward, left = turned(self.velocity[ids, 0], self.velocity[ids, 1], -percept.heading)
        closeness = np.exp(-self._error[ids] / 0.3) * (self.controller_state.step[ids, 0] >= 0)
        return np.stack([along, side * across, forward, side * left, closeness, self.stage[ids]], axis=1)

    def metrics(self, env: int, terminated: bool) -> dict[str, float]:
        hit = np.isfinite(self._struck_at[env])
        figures = {
            "fell": self._fell[env],
            "hit": hit,
            "strike": CYCLE * (self._struck_at[env] if hit else self.steps[env]),
        }
        if self.in_training:  # the episode has ended before the ball has stopped
            return figures | {"error": self._error[env]}
        distance, off_aim = self._outcome(env, self._aims[env])
        return figures | {"off_length": 100 * abs(distance / self._setups[env, 5] - 1), "off_aim": off_aim}

    def _place_ball(self, env: int, place: np.ndarray, heading: Any) -> Change:
        x, y, speed, direction = self._setups[env, :4]
        velocity = *turned(speed / 0.7, 0, heading + direction), 0  # placed without spin, it first slides
        return Change(ball_position=(*(place + turned(x, y, heading)), BALL_RADIUS), ball_velocity=velocity)
