"""T1GetUp-v0: stand up after a fall, and walk on.

PPO alone does not find a way up from the ground. So training first searches for two motions of a few poses, one from
the front and one from the back. The policy then learns to correct them. Both sides of the body always do the same.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ppomux.envs.robocup.controller import Controller, unchanged
from ppomux.envs.robocup.scene import Change
from ppomux.envs.robocup.t1 import CYCLE, JOINTS, LEGS, Percept, turned
from ppomux.envs.robocup.tasks.between_walks import AFTER, BEFORE, DURING, BetweenWalks
from ppomux.envs.robocup.tasks.match_walk import MatchWalkController
from ppomux.envs.robocup.tasks.walk import MODERATE_HIGH, MODERATE_LOW, fallen, squares
from ppomux.envs.robocup.tasks.walk_controller import leg
from ppomux.envs.trials import Episode, Trials, median, share
from ppomux.net.errors import PpomuxError

# A pose is the left arm's four angles and the left leg's six. BOTH_SIDES makes the 23 targets of it.
LEFT, RIGHT = [*range(2, 6), *range(11, 17)], [*range(6, 10), *range(17, 23)]
BOTH_SIDES = np.eye(JOINTS)[LEFT] + np.eye(JOINTS)[RIGHT] * np.array([1, -1, 1, -1, *leg(1, -1, -1, 1, 1, -1)])[:, None]
STANDING = MatchWalkController.nominal_pose[LEFT]

# A motion is POSES rows of a pose and the cycles that it takes, each as a share of its range.
POSES = 4
LOW = np.array([-3.31, -1.74, -2.27, -2.44, *leg(-1.8, -0.2, -1, 0, -0.87, -0.44), 11])  # quicker moves are unreliable
HIGH = np.array([1.22, 1.57, 2.27, 0, *leg(1.57, 1.57, 1, 2.34, 0.35, 0.44), 21])
_SPLIT = [-0.8, -1, 0, -0.8, *leg(-0.6, 1.1, 0.8, 2, -0.4, -0.2), 16]  # the legs spread, and folded under the body
_SQUAT = [-1, -1.2, 0, -0.4, *leg(-1.1, 0.5, 0.5, 1.8, -0.7, -0.2), 16]
FIRST_GUESS = np.tile((np.array([_SPLIT] * (POSES - 1) + [_SQUAT]) - LOW) / (HIGH - LOW), (2, 1, 1))  # back, front
RISE_CYCLES, SETTLE_CYCLES = 18, 25  # from the last pose to standing, and on until it is done or tries again
CALM_CYCLES = 3
STRADDLE = np.array([0, 0, 0, 0.4, *leg(0.25, 0.8, 0, -0.5)])  # added to STANDING, it rolls a robot off its side
FOLLOW = 0.3  # the share of the way that the correction moves towards the action in a cycle


class Rising(NamedTuple):
    calm: Any  # cycles that it has lain still
    clock: Any  # cycles into the motion; 0 while it waits
    front: Any  # 1 if it starts on its front
    aside: Any  # 1 while it lies on its side
    up: Any  # 1 if it stands still enough for the walk
    correction: Any


class GetUpController(Controller[Rising]):
    """It waits until the robot lies still, plays a motion, and tries again if that has failed. It takes no command."""

    state_widths = Rising(calm=1, clock=1, front=1, aside=1, up=1, correction=10)
    observation: ClassVar = {
        "gravity": unchanged(3),
        "gyro": unchanged(3),
        "height": unchanged(1),
        "front": unchanged(1),
        "progress": unchanged(POSES + 2),
        "angles": unchanged(10),
        "speeds": unchanged(10),
        "correction": unchanged(10),
    }
    action_size, action_limit, action_scale = 10, 4.0, 0.25
    nominal_pose = MatchWalkController.nominal_pose
    kp = np.array([*[20.0] * 2, *[60] * 8, 150, *leg(250, 200, 100, 250, 200, 100) * 2])  # enough to stand still
    kd = np.array([*[1.0] * 2, *[1.5] * 8, 4, *leg(5, 5, 2, 5, 2.5, 1.5) * 2])
    motions = FIRST_GUESS[None]  # one motion for all robots, or one for each

    def sense(self, state: Rising, percept: Percept, command: np.ndarray) -> Rising:
        up = (stands(percept) & (percept.gravity[:, 2] < -0.985) & (squares(percept.gyro) < 1))[:, None]
        failed = (self.progress(state)[:, -1:] >= 1) & (percept.height[:, None] < 0.45)
        waiting = (state.clock == 0) | failed
        still = (percept.height < 0.3) & (squares(percept.gyro) < 1) & (np.abs(percept.gravity[:, 0]) > 0.8)
        aside = (percept.height < 0.3) & (np.abs(percept.gravity[:, 1]) > 0.55)
        ready = np.abs(percept.angles - self.nominal_pose)[:, LEGS].max(axis=1) < 0.3
        return Rising(
            calm=np.where(still[:, None] & waiting, state.calm + np.where(ready, 1.0, 0.2)[:, None], 0.0),
            clock=np.where(waiting, 1.0 * (state.calm >= CALM_CYCLES), state.clock + 1),
            front=np.where(waiting, 1.0 * (percept.gravity[:, :1] > 0), state.front),
            aside=1.0 * (waiting & aside[:, None]),
            up=1.0 * up,
            correction=np.where(waiting, 0.0, state.correction),
        )

    def observe(self, state: Rising, percept: Percept) -> np.ndarray:
        return self.join(
            gravity=percept.gravity,
            gyro=percept.gyro,
            height=percept.height[:, None],
            front=state.front,
            progress=self.progress(state),
            angles=percept.angles @ BOTH_SIDES.T / 2,
            speeds=percept.speeds @ BOTH_SIDES.T / 2,
            correction=state.correction,
        )

    def act(self, state: Rising, action: np.ndarray) -> tuple[Rising, np.ndarray]:
        correction = (state.correction + FOLLOW * (action - state.correction)) * (state.clock > 0)
        poses, blend = self._motion(state)[:, :, :-1], np.minimum(1.5 * self.progress(state), 1)  # move, then hold
        blend = np.concatenate([blend[:, :POSES], self.progress(state)[:, POSES:-1]], axis=1)
        pose = ((blend[:, :-1] - blend[:, 1:])[:, :, None] * (poses - STANDING)).sum(axis=1) + state.aside * STRADDLE
        pose = np.clip(STANDING + pose + self.action_scale * correction, LOW[:-1], HIGH[:-1])
        return state._replace(correction=correction), self.nominal_pose + (pose - STANDING) @ BOTH_SIDES

    def done(self, state: Rising) -> np.ndarray:
        return (state.up > 0) & ((state.clock == 0) | (self.progress(state)[:, -1:] >= 1))

    def progress(self, state: Rising) -> np.ndarray:
        """From 0 to 1 through each pose, the rise and the settling."""
        last = np.array([RISE_CYCLES, SETTLE_CYCLES]) + 0 * state.clock
        lengths = np.concatenate([self._motion(state)[:, :, -1], last], axis=1)
        return np.clip((state.clock - np.cumsum(lengths, axis=1)) / lengths + 1, 0, 1)

    def _motion(self, state: Rising) -> np.ndarray:
        return LOW + (HIGH - LOW) * np.where(state.front[:, :, None] > 0, self.motions[:, 1], self.motions[:, 0])


def stands(percept: Percept) -> np.ndarray:
    return (percept.height > 0.6) & (percept.gravity[:, 2] < -0.95)


def balance(percept: Percept) -> dict[str, np.ndarray]:
    """Is the body over the feet, and are the soles on the ground?"""
    feet = percept.ankles().mean(axis=1)
    mass_to_feet = 0.82 * feet - (0, 0, 0.12)  # roughly
    depth = np.vecdot(mass_to_feet, percept.gravity)
    hip_pitch, hip_roll, hip_yaw, knee, ankle_pitch, ankle_roll = (percept.angles @ BOTH_SIDES.T / 2).T[4:]
    x, y, z = percept.gravity.T  # gravity is turned joint by joint into the left foot's frame
    z, x = turned(z, x, -hip_pitch)
    y, z = turned(y, z, -hip_roll)
    x, y = turned(x, y, -hip_yaw)
    z, x = turned(z, x, -knee - ankle_pitch)
    y, z = turned(y, z, -ankle_roll)
    return {"off_feet": np.sqrt(np.maximum(squares(mass_to_feet) - depth**2, 0)), "soles": -z}


def in_time(metrics: dict[str, float]) -> bool:
    return metrics["seconds"] <= 3 and not metrics["fell_again"]


TRIALS = [
    share("stands within 3 s of coming to rest, and walks on for 3 s", 95, in_time),
    median("median time to stand", "seconds", "at most 2 s", " s", lambda seconds: seconds <= 2),
]
PUSH, PUSH_STEPS = 2.5, 60  # a push of so many m/s comes every so many steps, until the robot falls
GENERATIONS, POPULATION = 160, 30


class GetUp(BetweenWalks[Rising]):
    """The walk is pushed over in any direction. Half the time it hands over at once, else after a second's flailing.

    It has no draft physics: a motion from the front that was learned on a draft often failed on the exact model.
    """

    controller_class = GetUpController
    _controller: GetUpController
    searched = "motion"
    enough_starts = 500
    max_episode_steps = 700
    eval_trials = Trials("get_up", TRIALS)
    defaults: ClassVar = BetweenWalks.defaults | {
        "total_timesteps": 2_500_000,
        "num_envs": 2 * POPULATION,  # a generation of the search
        "gae_lambda": 0.95,
        "init_log_std": -0.7,
        "eval_interval": 500_000,
    }
    weights = {  # noqa: RUF012
        "height": 0.1,
        "off_feet": -0.15,
        "soles": 0.04,
        "steady": 0.1,
        "time": -0.01,
        "correction": -0.002,
    }

    def __init__(self, num_envs: int, walk: str | None = None, motion: Any = FIRST_GUESS) -> None:
        """`motion` is what the search has found."""
        super().__init__(num_envs, walk)
        try:
            self._motion = np.array(motion, float).reshape(FIRST_GUESS.shape)
            if not 0 <= self._motion.min() <= self._motion.max() <= 1:
                raise ValueError
        except (TypeError, ValueError):
            raise PpomuxError(f"motion must be {FIRST_GUESS.size} numbers from 0 to 1, as a search finds") from None
        self._motions, self._controller.motions = np.tile(self._motion, (num_envs, 1, 1, 1)), self._motion[None]
        self._patience, self._still, self._rested_at, self._stood_at = np.zeros((4, num_envs), int)
        self._pushed_to = np.zeros(num_envs)

    @classmethod
    def search(cls, play: Callable[[Sequence[Mapping[str, Any]]], Sequence[Episode]], rng: np.random.Generator) -> Any:
        """CMA-ES, for the back and the front at once. Each generation has another fall, so the result is robust."""
        from cmaes._cma import CMA  # installing osim-rl overwrites this package's __init__.py with one of its own

        play([{}] * (cls.enough_starts + cls.enough_starts // 5))
        searches = [
            CMA(guess.ravel(), 0.25, population_size=POPULATION, seed=int(rng.integers(2**31))) for guess in FIRST_GUESS
        ]
        for _ in range(GENERATIONS):
            tried, fall = np.array([[search.ask() for _ in range(POPULATION)] for search in searches]), rng.random()
            legal = tried.clip(0, 1)
            resets = [{"motion": motion, "front": side, "fall": fall} for side in (0, 1) for motion in legal[side]]
            costs = squares(tried - legal) - np.reshape([episode.total for episode in play(resets)], (2, -1))
            for search, motions, their_costs in zip(searches, tried, costs, strict=True):
                search.tell(list(zip(motions, their_costs, strict=True)))
        return np.ravel([search.mean for search in searches]).clip(0, 1).round(3).tolist()

    def start_scene(self, env: int, beam: np.ndarray, options: dict[str, Any]) -> Change:
        rng = self.rngs[env]
        self._motions[env] = np.reshape(options["motion"], (POSES, -1)) if "motion" in options else self._motion
        self._still[env] = self._rested_at[env] = self._stood_at[env] = 0
        self.walker.commands[env] = rng.uniform(MODERATE_LOW, MODERATE_HIGH)
        start = super().start_scene(env, beam, options)
        self._patience[env] = 0 if self.from_memory[env] or rng.random() < 0.5 else 50
        build = Change(payload=rng.uniform(-0.5, 0.5), friction=rng.uniform(0.9, 1.1))
        return start | build if self.in_training and "motion" not in options else start

    def choose_start(self, env: int, options: dict[str, Any]) -> int:
        if "fall" not in options:
            return super().choose_start(env, options)
        w, x, y, z = np.array([start.quaternion for start, _ in self.starts]).T
        falls = np.flatnonzero((w * y > x * z) == options["front"])
        return int(falls[int(options["fall"] * len(falls))])

    def change_scene(self, ids: np.ndarray, percept: Percept) -> dict[int, Change]:
        if (first := (self.controller_state.clock[ids, 0] == 1) & (self.stage[ids] == DURING)).any():
            self.remember(ids[first], percept[first])
        changes = {}
        due = (self.stage[ids] == BEFORE) & (self.steps[ids] % PUSH_STEPS == PUSH_STEPS - 1) & ~fallen(percept)
        for env, heading in zip(ids[due].tolist(), percept.heading[due], strict=True):
            self._pushed_to[env] = self.rngs[env].uniform(-np.pi, np.pi)
            changes[env] = Change(push=(*turned(np.array(PUSH), np.array(0), heading + self._pushed_to[env]), 0))
        return changes

    def lead_in(self, ids: np.ndarray, percept: Percept) -> np.ndarray:
        self._patience[ids] -= fallen(percept)
        return self._patience[ids] < 0

    def state_of(self, ids: np.ndarray) -> Rising:
        self._controller.motions = self._motions[ids]  # in a search, each robot has its own
        return super().state_of(ids)

    def judge(self, ids: np.ndarray, percept: Percept) -> tuple[dict[str, np.ndarray], np.ndarray]:
        state, stage, up = self.state_of(ids), self.stage[ids], stands(percept)
        progress = self._controller.progress(state)
        self._keep_time(ids, percept, state)
        unsteady = 4 * squares(self.velocity[ids]) + 0.3 * squares(percept.gyro) + 10 * squares(percept.gravity[:, :2])
        unsteady += 2 * squares((percept.angles - self.nominal_pose)[:, LEGS])  # the walk cannot start from a straddle
        terms = balance(percept) | {"height": np.minimum(percept.height / 0.64, 1), "steady": up / (1 + unsteady)}
        rising = progress[:, POSES - 1] >= 1  # the reward begins at the last pose, so any way there will do
        terms = {name: term * rising for name, term in terms.items()}
        terms |= {"time": 1.0 * ~rising, "correction": squares(state.correction) / self.action_size}
        over = (stage == DURING) & (progress[:, -1] >= 1) & self.in_training
        return terms, over | ((stage == AFTER) & fallen(percept))

    def critic_inputs(self, ids: np.ndarray, percept: Percept) -> np.ndarray:
        return np.stack([*balance(percept).values(), self.velocity[ids, 2], self.stage[ids]], axis=1)

    def metrics(self, env: int, terminated: bool) -> dict[str, float]:
        stood = bool(self._stood_at[env])
        seconds = CYCLE * ((self._stood_at[env] if stood else self.max_episode_steps) - self._rested_at[env])
        if self.in_training:
            return {"stood": stood} | ({"seconds": seconds} if stood else {})
        figures = {"stood": stood, "seconds": seconds, "fell_again": terminated or not self.walked_on(env)}
        return figures | {"pushed_sideways": abs(np.sin(self._pushed_to[env])) > np.sqrt(0.5)}

    def _keep_time(self, ids: np.ndarray, percept: Percept, state: Rising) -> None:
        """It has come to rest after a tenth of a second without motion, or when it starts to rise if that is sooner."""
        steps, stage = self.steps[ids], self.stage[ids]
        still = (stage == DURING) & (squares(percept.gyro) < 0.25) & (squares(self.velocity[ids]) < 0.01)
        self._still[ids] = count = (self._still[ids] + 1) * still
        rests = (self._rested_at[ids] == 0) & (stage == DURING) & ((count >= 5) | (state.clock[:, 0] > 0))
        self._rested_at[ids[rests]] = np.maximum(steps - count, 1)[rests]
        since = np.where(self._stood_at[ids], self._stood_at[ids], steps)
        self._stood_at[ids] = np.where(stage == DURING, since * stands(percept), self._stood_at[ids])
