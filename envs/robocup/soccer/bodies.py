"""The exact pitch: robots in MuJoCo, each driven by its skills as examples/player.py would drive it."""

from pathlib import Path

import numpy as np

from ppomux.envs.robocup import tasks
from ppomux.envs.robocup.binary import shared_gains
from ppomux.envs.robocup.frozen import Frozen
from ppomux.envs.robocup.noise import Noise, Static
from ppomux.envs.robocup.scene import BALL_RADIUS, Change
from ppomux.envs.robocup.servers.fast.physics import Physics
from ppomux.envs.robocup.servers.fast.worlds import Worlds
from ppomux.envs.robocup.soccer import conduct, mind
from ppomux.envs.robocup.soccer.rules import NOBODY, sides
from ppomux.envs.robocup.t1 import CYCLE, JOINTS, SENSOR_VALUES, Percept, to_si, wrap
from ppomux.envs.robocup.tasks.walk import fallen
from ppomux.net.errors import PpomuxError

WALK, PASS, GET_UP = range(3)
# Each skill's name as a team's file, the name of the shipped one, and the width of its command.
SKILLS = ("walk.onnx", "contact_walk.npz", 3), ("pass.onnx", "passing.npz", 2), ("get_up.onnx", "get_up.npz", None)
JOLT, REACH = 0.25, 0.7  # a ball whose velocity changes by so many m/s in a cycle was touched, by a robot this near


class Bodies:
    def __init__(self, count: int, robots: int, folder: str | None) -> None:
        """`folder` has a team's own skill files. The shipped skills stand in for any that it lacks."""
        self._skills = _load_skills(folder, count * robots)
        self._gains = [shared_gains(skill.kp, skill.kd) for skill in self._skills]
        self._worlds, self._to_si = Worlds(Physics(ball=True, robots=robots), count), to_si(True, robots)
        self._ids = np.arange(count * robots).reshape(count, robots)
        self._percepts = (self._worlds.sensed * self._to_si).reshape(count * robots, -1)
        self._noisy = self._percepts.copy()
        self._doing, self._yaw = np.zeros(count * robots, int), np.zeros(count * robots)
        self._eyes = np.zeros((len(mind.Eyes._fields), count * robots, 1 + robots))
        self.seed(np.random.default_rng())

    def seed(self, rng: np.random.Generator) -> None:
        self._static = Static(rng.spawn(self._ids.size), 1 + 3 * self._ids.shape[1])

    def play(self, worlds: np.ndarray, games: np.recarray, orders: conduct.Orders, look: np.ndarray) -> mind.Sight:
        """Move the games on by one decision. The sight has a column for the ball, and one for each robot."""
        self._follow_the_referee(worlds, games)
        ids, shape, kick = self._ids[worlds].ravel(), games.place.shape, orders.kick.reshape(-1, 3)
        self._skills[WALK].commands[ids] = orders.walk.reshape(-1, 3)
        self._skills[PASS].commands[ids] = kick[:, 1:]
        self._begin(PASS, ids[(kick[:, 0] > 0) & (self._doing[ids] == WALK)])
        sight = mind.Sight(*np.zeros((4, len(ids), 1 + shape[1])))
        games.toucher, games.bumped, mates = NOBODY, False, sides(games)[:, None] == sides(games)
        for _ in range(mind.CYCLES):
            before = Percept(self._percepts[ids], self._noisy[ids])
            after = self._cycle(worlds, ids, self._targets(ids, before, look.ravel()))
            sensed = Percept(self._noisy[ids])
            reports = np.concatenate([sensed.ball[:, None], sensed.robots[:, :, 0]], axis=1)
            eyes, sight = mind.glimpse(mind.Eyes(*self._eyes[:, ids]), sight, sensed.up_to(SENSOR_VALUES), reports)
            self._eyes[:, ids] = eyes

            ball = after.true_ball[:: shape[1]]
            jolt = _flat(ball[:, 3:] - before.true_ball[:: shape[1], 3:])
            behind = _flat(ball) - 0.3 * np.exp(1j * np.angle(jolt))  # where whoever has touched it stands
            jolted, gaps = np.abs(jolt) > JOLT, np.abs(_flat(after.position).reshape(shape) - behind[:, None])
            games.toucher = np.where(jolted & (gaps.min(1) < REACH) & ~games.ball_moved, gaps.argmin(1), games.toucher)
            games.bumped |= (after.touches[:, :-1].reshape(*shape, -1) & mates).any(2)

        place, heading = _flat(after.position).reshape(shape), after.heading.reshape(shape)
        games.velocity, games.turning = (
            (place - games.place) / mind.DECISION,
            wrap(heading - games.heading) / mind.DECISION,
        )
        games.place, games.heading, games.ball, games.ball_velocity = place, heading, _flat(ball), _flat(ball[:, 3:])
        games.passing, games.down = (self._doing[ids].reshape(shape) == skill for skill in (PASS, GET_UP))
        games.moved = games.ball_moved = False
        return mind.Sight(*(part.reshape(*shape, -1) for part in sight))

    def percept(self, world: int) -> Percept:
        return Percept(self._percepts[self._ids[world]])

    def _cycle(self, worlds: np.ndarray, ids: np.ndarray, targets: np.ndarray) -> Percept:
        """As in a match, a command takes effect one cycle after the percept that it answers."""
        self._percepts[ids] = (self._worlds.sensed[worlds] * self._to_si).reshape(len(ids), -1)
        self._noisy[ids] = self._static(Noise.COMING, ids, self._percepts[ids])
        self._worlds.set_gains(worlds, b"".join(self._gains[doing] for doing in self._doing[ids]))
        self._worlds.aim(worlds, np.degrees(targets))
        self._worlds.step(worlds)
        if not np.isfinite(self._worlds.sensed[worlds]).all():
            raise PpomuxError("the physics of T1Soccer-v0 diverged: do the skill files give sound motor commands?")
        return Percept(self._percepts[ids])

    def _targets(self, ids: np.ndarray, percept: Percept, look: np.ndarray) -> np.ndarray:
        for number in (PASS, GET_UP):
            self._begin(WALK, ids[(self._doing[ids] == number) & self._skills[number].done[ids]])
        self._begin(GET_UP, ids[fallen(percept) & (self._doing[ids] != GET_UP)])
        targets, doing = np.empty((len(ids), JOINTS)), self._doing[ids]
        for number, skill in enumerate(self._skills):
            if (rows := doing == number).any():
                targets[rows] = skill.targets(ids[rows], percept[rows])
        self._yaw[ids] = yaw = mind.turn_head(self._yaw[ids], look, CYCLE)
        targets[doing == WALK, 0], targets[doing == WALK, 1] = yaw[doing == WALK], mind.HEAD_PITCH
        return targets

    def _begin(self, skill: int, ids: np.ndarray) -> None:
        self._doing[ids] = skill
        self._skills[skill].start(ids)

    def _follow_the_referee(self, worlds: np.ndarray, games: np.recarray) -> None:
        for row in np.flatnonzero(games.ball_moved):
            ball, velocity = games.ball[row], games.ball_velocity[row]
            place, speeds = (ball.real, ball.imag, BALL_RADIUS), (velocity.real, velocity.imag, 0)
            self._worlds.change(worlds[row], 0, Change(ball_position=place, ball_velocity=speeds))
        for row, robot in np.argwhere(games.moved):
            place = games.place[row, robot]
            self._worlds.change(worlds[row], robot, Change.upright(place.real, place.imag, games.heading[row, robot]))
        self._begin(WALK, self._ids[worlds][games.moved])
        if len(new := worlds[games.moved.all(1)]):  # no percept of the last game may reach this one
            ids = self._ids[new].ravel()
            self._yaw[ids] = self._eyes[:, ids] = 0
            for _ in range(2):
                self._cycle(new, ids, np.zeros((len(ids), JOINTS)))


def _load_skills(folder: str | None, count: int) -> list[Frozen]:
    own = {path.name: path for path in Path(folder).expanduser().glob("*.onnx")} if folder else {}
    if folder and not any(name in own for name, _, _ in SKILLS):
        raise PpomuxError(f"skills={folder} must be a folder with any of {', '.join(name for name, _, _ in SKILLS)}")
    skills = [Frozen(own.get(name, Path(tasks.__file__).with_name(shipped)), count) for name, shipped, _ in SKILLS]
    for skill, (name, _, width) in zip(skills, SKILLS, strict=True):
        if width not in (None, skill.commands.shape[1]):
            raise PpomuxError(f"{own[name]} must take a command of {width} values, not {skill.commands.shape[1]}")
    return skills


def _flat(vectors: np.ndarray) -> np.ndarray:
    return vectors[:, 0] + 1j * vectors[:, 1]
