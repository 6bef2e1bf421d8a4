"""T1Kick-v0: out of the walk, step up to the ball, kick it hard along an aim, and walk on.

The kick is a row of steps. It finishes the walk's step, plants one foot beside the ball, swings the other through it,
and takes two more to recover. As in the walk, the policy corrects a script, and always swings its left leg in a mirror.
"""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ppomux.envs.robocup.controller import LEG_JOINTS, PLANAR, SPIN, VECTOR, Controller, State, unchanged
from ppomux.envs.robocup.draft import Draft
from ppomux.envs.robocup.scene import BALL_RADIUS, Change
from ppomux.envs.robocup.t1 import CYCLE, LEGS, Percept, turned, wrap
from ppomux.envs.robocup.tasks.between_walks import BEFORE, DURING, BetweenWalks
from ppomux.envs.robocup.tasks.match_walk import MatchWalkController, clock_of_the_legs
from ppomux.envs.robocup.tasks.walk import fallen, footwork, posture, squares
from ppomux.envs.robocup.tasks.walk_controller import STRIDE, leg
from ppomux.envs.trials import Trials, median, share

# Where the ball may lie, from the torso, and the aim: 20 × 20 cm before either foot, and ±20°.
NEAREST, FARTHEST = np.array([0.45, -0.2, -np.radians(20)]), np.array([0.65, 0.2, np.radians(20)])
STEPS = np.arange(-3, 3)  # the steps are numbered so that the kick itself is step 0
STEP_CYCLES, KICK_CYCLES = MatchWalkController.step_cycles, 18
SWEET_SPOT = 0.32, 0.1  # where the ball should lie as the left leg swings: along the aim, and left of it
EVEN = 100  # added before % 2, it keeps the number positive, where an exported graph's remainder agrees with NumPy's
BEND = np.radians(8)  # at most, over a shot's whole length
LONGEST_STEP = np.array([0.2, 0.08, 0.2])

# The swing: draw the leg back, bring the knee forward, snap it straight, and put the foot down again.
_TICKS, _HIP, _KNEE = (
    [0, 4, 6, 9, 11, 13, 17],
    [0, 0.2, -0.3, -1.0, -1.0, -0.6, -0.1],
    [0.3, 1.2, 1.3, 0.6, -0.3, 0.3, 0.1],
)
SWING = np.array(
    [leg(pitch=np.interp(t, _TICKS, _HIP), knee=np.interp(t, _TICKS, _KNEE)) + leg() for t in range(KICK_CYCLES)]
)


class Kicking(NamedTuple):
    started: Any
    step: Any
    tick: Any  # cycles into the step
    right: Any  # 1 while the right leg swings
    shot: Any  # the ball's x and y and the direction to kick it in, on the field, from the first command
    ahead: Any  # the shot in the robot's present frame, until the ball is kicked
    position: Any
    velocity: Any  # forward, sideways, up
    action: Any


class KickController(Controller[Kicking]):
    """Its command is the ball's x and y and the aim, in the robot's heading frame. Only the first one counts."""

    state_widths = Kicking(started=1, step=1, tick=1, right=1, shot=3, ahead=3, position=3, velocity=3, action=12)
    observation: ClassVar = {
        "gravity": VECTOR,
        "gyro": SPIN,
        "velocity": VECTOR,
        "ball_and_aim": PLANAR,
        "step": unchanged(len(STEPS)),
        "clock": unchanged(4),
        "height": unchanged(1),
        "leg_angles": LEG_JOINTS,
        "leg_speeds": LEG_JOINTS,
        "last_action": LEG_JOINTS,
    }
    action_size, action_limit, action_scale = 12, 4.0, 0.3
    nominal_pose = MatchWalkController.nominal_pose
    # The legs have the walk's gains. The upper body is stiffer, so that the swing does not shake it.
    kp = np.array([*[20.0] * 2, *[60] * 8, 250, *MatchWalkController.kp[LEGS]])
    kd = np.array([*[1.0] * 2, *[1.5] * 8, 5, *MatchWalkController.kd[LEGS]])

    def sense(self, state: Kicking, percept: Percept, command: np.ndarray) -> Kicking:
        heading, place = percept.heading[:, None], percept.position[:, :2]
        clock = clock_of_the_legs(percept, STEP_CYCLES)
        right = clock >= STEP_CYCLES
        first = state._replace(
            step=np.where(right == (command[:, 1:2] < 0), -2.0, -3.0),  # the leg on the ball's side gets step 0
            tick=clock % STEP_CYCLES,
            right=1.0 * right,
            shot=np.concatenate([place + rotated(command, heading), launch(heading + command[:, 2:])], axis=1),
            position=percept.position,
        )
        state = self.unpack(np.where(state.started > 0, self.pack(state), self.pack(first)))
        ahead = np.concatenate(
            [rotated(state.shot[:, :2] - place, -heading), wrap(state.shot[:, 2:] - heading)], axis=1
        )
        moved = (percept.position - state.position) / CYCLE
        return state._replace(
            started=np.ones_like(heading),
            ahead=ahead * (state.step <= 0),
            position=percept.position,
            velocity=np.concatenate([rotated(moved, -heading), moved[:, 2:]], axis=1),
        )

    def observe(self, state: Kicking, percept: Percept) -> np.ndarray:
        phase = step_phase(state)
        observation = self.join(
            gravity=percept.gravity,
            gyro=percept.gyro,
            velocity=state.velocity,
            ball_and_aim=state.ahead,
            step=1.0 * (np.minimum(state.step, STEPS[-1]) == STEPS),
            clock=np.concatenate([np.sin(phase), np.cos(phase), np.sin(3 * phase), np.cos(3 * phase)], axis=1),
            height=percept.height[:, None],
            leg_angles=percept.angles[:, LEGS],
            leg_speeds=percept.speeds[:, LEGS],
            last_action=state.action,
        )
        return self.mirror(observation, state.right > 0)

    def act(self, state: Kicking, action: np.ndarray) -> tuple[Kicking, np.ndarray]:
        phase, right = step_phase(state), state.right > 0
        travel = np.clip(0.6 * PLANAR(way_to_go(state), right), -LONGEST_STEP, LONGEST_STEP) * (state.step < 0)
        stride = np.sin(phase) * MatchWalkController.lift + np.cos(phase) * (travel @ STRIDE)
        script = np.where(state.step == 0, (1.0 * (state.tick == np.arange(KICK_CYCLES))) @ SWING, stride)
        legs = LEG_JOINTS(script + self.action_scale * action, right)
        over = state.tick + 1 >= step_length(state)
        state = state._replace(
            step=state.step + over,
            tick=np.where(over, 0.0, state.tick + 1),
            right=(state.right + over) % 2,
            action=LEG_JOINTS(action, right),
        )
        return state, self.nominal_pose + np.concatenate([np.zeros((len(action), LEGS.start)), legs], axis=1)

    def done(self, state: Kicking) -> np.ndarray:
        return state.step > STEPS[-1]


def launch(aim: np.ndarray) -> np.ndarray:
    """The direction on the field in which a ball must start. The server's friction bends it towards a diagonal."""
    return aim - BEND * np.sin(4 * aim)


def way_to_go(state: Kicking) -> np.ndarray:
    """Forward, sideways and turn, to where the ball is in the sweet spot of the kicking leg."""
    aim, side = state.ahead[:, 2:], 1 - 2 * ((state.right - state.step + EVEN) % 2)
    spot = np.concatenate(turned(SWEET_SPOT[0] + 0 * aim, SWEET_SPOT[1] * side, aim), axis=1)
    return np.concatenate([state.ahead[:, :2] - spot, aim], axis=1)


def step_length(state: Any) -> np.ndarray:
    return np.where(state.step == 0, float(KICK_CYCLES), float(STEP_CYCLES))


def step_phase(state: Any) -> np.ndarray:
    return (state.tick + 0.5) * np.pi / step_length(state)


def rotated(vectors: np.ndarray, angle: np.ndarray) -> np.ndarray:
    return np.concatenate(turned(vectors[:, 0:1], vectors[:, 1:2], angle), axis=1)


TRIALS = [
    median("median distance", "distance", "at least 15 m", " m", lambda metres: metres >= 15),
    median("median error of the aim", "off_aim", "at most 5°", "°", lambda degrees: degrees <= 5),
    share("rolls 10 m", 90, lambda m: m["distance"] >= 10),
    share("walks on without a fall", 95, lambda m: not m["fell"]),
]
MARGIN = np.array([0.02, 0.02, 0])  # the ball is placed a few cycles ahead of time, and so a little more widely
ENOUGH_SPEED = 9.0  # m/s


class AtTheBall(BetweenWalks[State]):
    """The robot walks about, and the ball appears before it just as the skill is due."""

    has_ball = True
    notice: ClassVar[int]  # the cycles by which the ball comes first

    def __init__(self, num_envs: int, walk: str | None = None) -> None:
        super().__init__(num_envs, walk)
        self._due = np.zeros(num_envs, int)  # the step at which the skill begins
        self._lay_at, self._ball = np.zeros((2, num_envs, 2))  # the ball's place before the swing, and now
        self._aims, self._fell = np.zeros(num_envs), np.zeros(num_envs, bool)

    @abstractmethod
    def _set_up(self, env: int) -> None:
        """Draw an episode's ball and command."""

    @abstractmethod
    def _place_ball(self, env: int, place: np.ndarray, heading: Any) -> Change:
        """That ball, for a robot which stands so."""

    def fastest_approach(self) -> float:
        """The highest forward speed at which it is told to walk about."""
        return 0.6

    def lead_in(self, ids: np.ndarray, percept: Percept) -> np.ndarray:
        for env in ids[self.steps[ids] % 40 == 0]:
            self.walker.commands[env] = self.rngs[env].uniform(
                (-0.1, -0.25, -0.6), (self.fastest_approach(), 0.25, 0.6)
            )
        return self.steps[ids] >= self._due[ids]

    def start_scene(self, env: int, beam: np.ndarray, options: dict[str, Any]) -> Change:
        start = super().start_scene(env, beam, options)
        self._set_up(env)
        self._due[env] = 0 if self.from_memory[env] else self.rngs[env].integers(60, 140)
        if self.from_memory[env]:
            w, _, _, z = start.quaternion
            return start | self._place_ball(env, np.zeros(2), 2 * np.arctan2(z, w))
        return start | Change(ball_position=(0, 10, BALL_RADIUS))

    def change_scene(self, ids: np.ndarray, percept: Percept) -> dict[int, Change]:
        if len(self.starts) < self.enough_starts:
            picked = (self.stage[ids] == BEFORE) & (self.steps[ids] > 30) & (self.steps[ids] % 3 == 0)
            self.remember(ids[picked], percept[picked])
        changes = {}
        for row in np.flatnonzero(self.steps[ids] == self._due[ids] - self.notice).tolist():
            env = int(ids[row])
            soon = percept.position[row, :2] + self.notice * CYCLE * self.velocity[env, :2]
            changes[env] = self._place_ball(env, soon, percept.heading[row])
        return changes

    def should_truncate(self, ids: np.ndarray, percept: Percept) -> np.ndarray:
        """A whole episode also waits for the ball to stop."""
        return self.walked_on(ids) & (squares(percept.true_ball[:, 3:]) < 0.05**2)

    def _outcome(self, env: int, aim: Any) -> tuple[float, float]:
        """How far the ball has gone, and by how many degrees it has missed that direction."""
        x, y = self._ball[env] - self._lay_at[env]
        along, across = turned(x, y, -aim)
        return np.hypot(along, across), abs(np.degrees(np.arctan2(across, along)))


class Kick(AtTheBall[Kicking]):
    controller_class, notice = KickController, 3
    draft_physics = Draft(
        rigid=tuple(range(LEGS.start)), colliders=("left_foot", "right_foot", "left_calf", "right_calf"), substeps=4
    )
    eval_trials = Trials("kick", TRIALS)
    defaults: ClassVar = BetweenWalks.defaults | {
        "total_timesteps": 3_000_000,
        "eval_interval": 1_000_000,
    }
    weights = {  # noqa: RUF012
        "shot": 1.0,
        "placement": 1.0,
        "recovery": 3.0,
        "fall": -3.0,
        "alive": 0.03,
        "stepping": 0.03,
        "tilt": -0.2,
        "height": -0.5,
        "sole_tilt": -0.01,
        "action_change": -0.01,
    }

    def __init__(self, num_envs: int, walk: str | None = None) -> None:
        super().__init__(num_envs, walk)
        self._setups = np.zeros((num_envs, 3))  # the ball's place and the aim as the kick begins
        self._seen = np.zeros((num_envs, 2))  # the ball's place, as vision has reported it
        self._best, self._speeds = np.zeros((2, num_envs))

    def _set_up(self, env: int) -> None:
        self._setups[env], self._seen[env] = self.rngs[env].uniform(NEAREST - MARGIN, FARTHEST + MARGIN), np.nan
        self._best[env] = self._speeds[env] = 0

    def lead_in(self, ids: np.ndarray, percept: Percept) -> np.ndarray:
        due = super().lead_in(ids, percept)
        sees = percept.sees_ball & (self.steps[ids] >= self._due[ids] - 1)
        self._seen[ids[sees]] = percept.seen_ball()[sees, :2]
        ready = due & ~np.isnan(self._seen[ids, 0])
        ball = rotated(self._seen[ids] - percept.position[:, :2], -percept.heading[:, None])
        self.wanted[ids[ready]] = np.hstack([ball, self._setups[ids, 2:]])[ready]
        self._aims[ids], self._lay_at[ids] = percept.heading + self._setups[ids, 2], percept.true_ball[:, :2]
        return ready

    def judge(self, ids: np.ndarray, percept: Percept) -> tuple[dict[str, np.ndarray], np.ndarray]:
        state, ball = self.state_of(ids), percept.true_ball
        step, tick, fell = state.step[:, 0], state.tick[:, 0], fallen(percept)
        along, across = turned(ball[:, 3], ball[:, 4], -launch(self._aims[ids]))
        useful = (np.minimum(along, ENOUGH_SPEED) - 3 * np.abs(across)) * (self.stage[ids] == DURING) * (step >= 0)
        gain, done = np.maximum(useful - self._best[ids], 0), step > STEPS[-1]
        self._best[ids] += gain
        self._fell[ids], self._ball[ids] = fell, ball[:, :2]
        self._speeds[ids] = np.maximum(self._speeds[ids], np.hypot(along, across))

        clock = (tick - 1 + STEP_CYCLES * state.right[:, 0]) % (2 * STEP_CYCLES)
        terms = footwork(percept, clock, STEP_CYCLES) | posture(percept)
        unsteady = (
            squares(self.velocity[ids, :2]) + 20 * terms["tilt"] + 0.1 * squares(percept.gyro) + 100 * terms["height"]
        )
        terms |= {
            "shot": gain,
            "placement": ((step == 0) & (tick == 0)) * np.exp(-squares(way_to_go(state)) / 0.03),
            "recovery": done * ~fell / (1 + unsteady),
            "fall": 1.0 * fell,
            "alive": np.ones(len(ids)),
            "stepping": terms["stepping"] * (step != 0),
            "sole_tilt": terms["sole_tilt"] * (step != 0),
            "action_change": self.action_change[ids],
        }
        return terms, fell | (done & (self.stage[ids] == DURING) & self.in_training)

    def critic_inputs(self, ids: np.ndarray, percept: Percept) -> np.ndarray:
        """Whether the ball has been hit, and how well."""
        ball = percept.true_ball
        speeds = turned(ball[:, 3], ball[:, 4], -launch(self._aims[ids]))
        return np.stack([*speeds, self._best[ids], self.stage[ids]], axis=1)

    def metrics(self, env: int, terminated: bool) -> dict[str, float]:
        distance, off_aim = self._outcome(env, launch(self._aims[env]) if self.in_training else self._aims[env])
        figures = {"fell": self._fell[env], "speed": self._speeds[env], "off_aim": off_aim}
        return figures | ({} if self.in_training else {"distance": distance})

    def _place_ball(self, env: int, place: np.ndarray, heading: Any) -> Change:
        x, y, _ = self._setups[env]
        return Change(ball_position=(*(place + turned(x, y, heading)), BALL_RADIUS))
