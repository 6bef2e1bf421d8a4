"""T1Soccer-v0 as its learners meet it: a seat for each robot of many games, and what each is paid. No I/O."""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import msgspec
import numpy as np

from ppomux.envs import seats
from ppomux.envs.driver import CRITIC_INPUTS, PLAIN_START, Info, Start
from ppomux.envs.factory import expect_robots
from ppomux.envs.lineup import AGENT, GAME, GAME_OVER, SIDE, Lineup, outcome, sides_of
from ppomux.envs.remote import wire
from ppomux.envs.remote.table import Answer, Table
from ppomux.envs.robocup.camera import Camera
from ppomux.envs.robocup.scene import BALL_RADIUS
from ppomux.envs.robocup.soccer import conduct, mind, rules
from ppomux.envs.robocup.soccer.flat import Flat
from ppomux.envs.robocup.t1 import TRUTH, Percept, to_si
from ppomux.envs.robocup.tasks.match_walk import MatchWalkController
from ppomux.net.errors import PpomuxError

MOST_PLAYERS = 3
DECISIONS, TRAINING_DECISIONS = 600, 300  # after which a game without a goal is a draw
# Between these shares of the training, more and more teams may let their robots be lined up. With that from the start,
# none would learn to dribble and tackle. While only some may, each style learns to play against the other.
AIDED = 0.25, 0.85
# In this share of the training games, the away team must line up and pass whenever it can. Policies that meet only
# their like can all come to dribble, and then lose to anyone who shoots at once.
DIRECT = 0.35
LONG_PASS, LEEWAY, AMBLE = 15.0, 3.0, 0.8  # metres, metres and m/s
WEIGHTS = {
    "goal": 1.5,
    "conceded": -0.5,  # were it as large as that, both sides would learn to keep the ball, and seldom to shoot
    "advance": 0.02,  # for each metre that the ball comes nearer to their goal, and leaves ours
    "approach": 0.015,  # for each metre that a team's nearest robot walks towards the ball. It fades in training
    "post": 0.035,  # for each metre that any other gains towards its post on one who ambles there
    "blind": -0.005,  # for each decision in which it stands, and has not seen the ball for more than a second
    "fall": -0.1,
    "bump": -0.02,  # for each decision in which it touches a teammate
    "penalty": -1.0,
}


class Soccer(Table):
    """A game ends with its first goal. The home seats play towards +x, and take the kick-off in every second game.

    In training most games start elsewhere than at a kick-off, some with fewer players, and the early ones on a small
    field.
    """

    def __init__(
        self,
        count: int,
        agents: Sequence[str],
        opposed: bool,
        *,
        players: int = MOST_PLAYERS,
        skills: str | None = None,
        flat: str | None = None,
        physics: str = "exact",
        reward_weights: Mapping[str, float] | None = None,
        render_mode: str | None = None,
    ) -> None:
        """`skills` is a folder of a team's own skill files, and `flat` the draft that was fitted to them."""
        if type(players) is not int or not 1 <= players <= MOST_PLAYERS:
            raise PpomuxError(f"T1Soccer-v0 has from 1 to {MOST_PLAYERS} players a side, got players={players!r}")
        if unknown := [name for name in reward_weights or () if name not in WEIGHTS]:
            raise PpomuxError(f"--reward-weights has no term {unknown[0]}: the terms are {', '.join(WEIGHTS)}")
        if physics == "draft" and skills and not flat:
            raise PpomuxError("the draft stands for the shipped skills: give flat=FILE too, or --physics exact")
        if render_mode == "human":
            raise PpomuxError("T1Soccer-v0 has no window: use --video")
        names = [f"{team}_{n}" for team in ("left", "right") for n in range(players)]
        if len(sides_of(dict.fromkeys(names, 0), agents, opposed)[0][0]) != players:
            raise PpomuxError("in T1Soccer-v0 a whole team learns: leave --agents out")
        self._robots, self._weights = len(names), WEIGHTS | dict(reward_weights or {})
        self.pitch = (
            Flat(count, len(names), flat and str(flat)) if physics == "draft" else _bodies(count, len(names), skills)
        )
        self.games, self._progress = rules.new_games(count, len(names)), 1.0
        self._sides = rules.sides(self.games)
        self.memory = mind.Memory(*(np.zeros((count, len(names), n)) for n in mind.Memory.widths(MOST_PLAYERS)))
        # Which column of a pitch's sight each of a robot's slots takes. Its own and the spare ones take none.
        mates, others = np.split(1 + (np.arange(len(names)) + (self._sides[:, None] < 0) * players) % len(names), 2, 1)
        spare = np.full((len(names), MOST_PLAYERS - players), -1)
        self._slots = np.hstack([np.zeros((len(names), 1), int), mates, spare, others, spare])
        self._slots[self._slots == 1 + np.arange(len(names))[:, None]] = -1

        self.games.scale = 1
        width = mind.observe(self.memory, self.now(self.games)).shape[-1]
        super().__init__(count * len(names), gym.spaces.Box(-np.inf, np.inf, (width,), np.float32), conduct.ACTIONS)
        self._asking, self._starting, self._within, self._aided = np.zeros((4, count, len(names)), bool)
        self._direct = np.zeros_like(self._aided)
        self._actions, self._starts = self.actions.blank(self.size), dict[int, Start]()
        self._played, self._fouls = np.zeros(count, int), np.zeros((2, count, len(names)))  # falls, and penalties
        self._camera: Camera | None = None
        self._seed(np.random.randint(2**31))  # the server has seeded that generator
        self.hello |= {"env_id": "T1Soccer-v0", "render_fps": 1 / mind.DECISION, "max_episode_steps": DECISIONS}
        self.hello |= {"draws": True, "progress": True, "coupled": True, "same_step": True}
        self.hello["lineup"] = msgspec.to_builtins(Lineup(len(names), players, 2, names, anonymous=True))

    def reset(self, those: Sequence[int], starts: Sequence[Start], answer: Answer) -> None:
        self._asking.flat[those] = self._starting.flat[those] = True
        asked = {seat // self._robots: start for seat, start in zip(those, starts, strict=True) if start != PLAIN_START}
        self._starts |= asked
        self._go_on(answer, given_up=list(asked))

    def step(self, where: seats.Rows, actions: np.ndarray, restart: np.ndarray, answer: Answer) -> None:
        self._actions[where] = actions
        self._asking.reshape(-1)[where], self._starting.reshape(-1)[where] = True, restart
        self._go_on(answer)

    def set_progress(self, share: float) -> None:
        self._progress = share

    def picture(self, seat: int) -> bytes:
        world, game = seat // self._robots, self.games[seat // self._robots]
        self._camera = self._camera or Camera(ball=True, robots=self._robots, pitch=True)
        exact = not isinstance(self.pitch, Flat) and not game.moved.all()
        picture = self._camera.picture(self.pitch.percept(world) if exact else _posed(game))  # type: ignore[union-attr]
        return wire.PICTURE_HEAD.pack(wire.PICTURE, *picture.shape[:2]) + picture.tobytes()

    def close(self) -> None:
        if self._camera:
            self._camera.close()

    def _go_on(self, answer: Answer, given_up: Sequence[int] = ()) -> None:
        """Play the games whose seats have all asked. A seat that is not in its game waits for the next one."""
        leaving = np.asarray((self._within & self._asking & self._starting).any(1))
        leaving[list(given_up)] = True
        self._within[leaving] = False
        if (cut := self._asking & ~self._starting & ~self._within).any():  # they get a row that is no transition
            for seat in np.flatnonzero(cut).tolist():
                answer.add(seat, (self.observations.blank(1).tobytes(), 0.0, False, True, {"fault": True}))
            self._asking[cut] = False
        ready, going = self._asking.all(1), self._within.any(1)
        if len(worlds := np.flatnonzero(ready & going)):
            self._play(worlds, answer)
        if len(worlds := np.flatnonzero(ready & ~going)):
            self._begin(worlds, answer)

    def _seed(self, seed: Any) -> None:
        self._rng = np.random.default_rng(seed)
        self.pitch.seed(self._rng)

    def _begin(self, worlds: np.ndarray, answer: Answer) -> None:
        starts = [self._starts.pop(world, PLAIN_START) for world in worlds.tolist()]
        if seeds := [seed for seed, _ in starts if seed is not None]:
            self._seed(seeds)
        rng, training, players = self._rng, self._progress < 1, self._robots // 2
        for world, (_, options) in zip(worlds.tolist(), starts, strict=True):
            game = self.games[world]
            counts = np.full(2, min(players, rng.choice([1, 2, 3], p=[0.45, 0.15, 0.4])) if training else players)
            counts[1] -= training and rng.random() < 0.1
            game.playing = (np.arange(players) < counts[:, None]).ravel()
            self._aided[world] = np.repeat(rng.uniform(*AIDED, 2) < self._progress, players)
            self._direct[world] = (self._sides < 0) & (training and rng.random() < DIRECT)
            game.scale = min(1, rng.uniform(0.4, 0.8) + 2 * self._progress)
            if training and (draw := rng.random()) < 0.8:
                if draw < 0.15:  # play itself gives too few of these to learn them from
                    rules.set_piece(game, rng.choice([-1, 1]), rng)
                else:
                    rules.scatter(game, 1.5 + min(10 * self._progress, 3), rng)
            else:
                rules.kick_off(game, (1, -1)[(options or {}).get(SIDE, world + self._played[world]) % 2], rng)
        games = self.games[worlds]
        self._played[worlds] += 1
        self._within[worlds], self._fouls[:, worlds] = games.playing, 0
        # The players have had a look around.
        things = np.column_stack([games.ball, games.place])[:, None]
        seen = np.column_stack([np.ones(len(worlds)), games.playing])[:, None] * np.ones((self._robots, 1))
        sight = mind.Sight(seen * things.real, seen * things.imag, seen, seen)
        memory = mind.Memory(*(0 * part[worlds] for part in self.memory))
        nothing = np.zeros(games.playing.shape, bool)
        self._tell(
            worlds, games, memory, sight, (0.0 * nothing, nothing, nothing), {GAME: self._played[worlds, None]}, answer
        )

    def _play(self, worlds: np.ndarray, answer: Answer) -> None:
        games, memory = self.games[worlds], mind.Memory(*(part[worlds] for part in self.memory))
        before, now, shape = games.copy(), self.now(games), games.playing.shape
        choice, values = self.actions.unpack(
            self._actions.reshape(len(self.games), -1)[worlds].reshape(math.prod(shape), -1)
        )
        wished = conduct.wishes(choice.reshape(*shape, 1), values.reshape(*shape, -1), memory, now)
        self.orders = conduct.Orders(*(part * games.playing[..., None] for part in conduct.obey(wished, memory, now)))
        sight = self.pitch.play(worlds, games, self.orders, mind.look(memory, now)[..., 0])
        terms = self._terms(before, games) | {"blind": (memory.fresh[..., 0] < 0.5) & ~games.down}
        goal, penalised = rules.referee(games, before.ball)
        terms |= {"goal": goal[:, None] == self._sides, "conceded": goal[:, None] == -self._sides, "penalty": penalised}
        self.games[worlds] = games
        self._fouls[:, worlds] += terms["fall"], penalised

        rewards = sum(self._weights[name] * term for name, term in terms.items())
        late = (games.decisions >= (TRAINING_DECISIONS if self._progress < 1 else DECISIONS)) & (goal == 0)
        results = rewards, (goal != 0)[:, None] & games.playing, late[:, None] & games.playing
        info = self._endings(worlds, games, goal, over) if (over := late | (goal != 0)).any() else {}
        self._tell(worlds, games, memory._replace(walk=self.orders.walk), sight, results, info, answer)
        self._within[worlds[over]] = False

    def _terms(self, before: np.recarray, games: np.recarray) -> dict[str, np.ndarray]:
        """Those that the referee has no part in."""
        goal = games.scale * rules.GOAL_LINE
        lead, lead_before = (np.abs(ball + goal) - np.abs(ball - goal) for ball in (games.ball, before.ball))
        posts, leeway = _posts(before)
        way, way_before = (np.maximum(np.abs(posts - it.place), leeway) for it in (games, before))
        return {
            "advance": (lead - lead_before)[:, None] / 2 * self._sides,
            "approach": (leeway == 0) * (way_before - way) * max(0.3, 1 - 1.4 * self._progress),
            "post": (leeway > 0) * (way_before - way - AMBLE * mind.DECISION * (way > leeway)) * games.playing,
            "fall": games.down & ~before.down,
            "bump": games.bumped,
        }

    def _endings(self, worlds: np.ndarray, games: np.recarray, goal: np.ndarray, over: np.ndarray) -> Info:
        """A game's result goes with its first seat's last row."""
        minutes = games.decisions * mind.DECISION / 60 * games.playing[:, self._sides > 0].sum(1)
        falls, penalties = self._fouls[:, worlds][..., self._sides > 0].sum(2)
        info = {name: np.array([outcome(lead, 0)[name] for lead in (0, 1, -1)])[goal] for name in outcome(0, 0)}
        info |= {"metric_falls_per_minute": falls / minutes, "metric_penalties": penalties}
        info[GAME_OVER] = np.zeros(len(games), int)
        info[GAME_OVER][over] = [zlib.crc32(places.tobytes()) for places in games.place[over]]
        given = over[:, None] & (np.arange(self._robots) == 0)
        return {name: column[:, None] for name, column in info.items()} | {f"_{name}": given for name in info}

    def _tell(
        self,
        worlds: np.ndarray,
        games: Any,
        memory: mind.Memory,
        sight: mind.Sight,
        results: Any,
        info: Info,
        answer: Answer,
    ) -> None:
        """Let the robots take in what they have seen, and give their seats a row."""
        rows, now = np.arange(self._robots)[:, None], self.now(games)
        memory = self.remembered(memory, sight, now)
        for whole, part in zip(self.memory, memory, strict=True):
            whole[worlds] = part
        told, info = games.playing, info | {AGENT: rows.T, "action_mask": self._options(worlds, games, memory, now)}
        info[CRITIC_INPUTS] = self._truth(games, mind.mirror(memory, now)).astype(np.float32)
        columns = {name: np.broadcast_to(part, told.shape + part.shape[2:])[told] for name, part in info.items()}
        observations = mind.observe(memory, now).astype(np.float32)[told].view(np.uint8)
        rewards, terminated, truncated = (part[told] for part in results)
        those = (self._robots * worlds[:, None] + rows.T)[told]
        answer.add_batch(those, wire.Outcomes(rewards, observations, terminated, truncated, columns))
        self._asking.flat[those] = self._starting.flat[those] = False

    def _options(self, worlds: np.ndarray, games: np.recarray, memory: mind.Memory, now: mind.Now) -> np.ndarray:
        """The robots' choices, of which training takes some away."""
        walk, line_up, passes = np.moveaxis(conduct.options(memory, now) > 0, -1, 0)
        must = self._direct[worlds] & _chases(games)
        walk, line_up = walk & ~(must & (line_up | passes)), line_up & np.where(must, ~passes, self._aided[worlds])
        return np.stack([walk, line_up, passes], -1)

    def remembered(self, memory: mind.Memory, sight: mind.Sight, now: mind.Now) -> mind.Memory:
        rows, used = np.arange(self._robots)[:, None], self._slots >= 0
        return mind.remember(memory, mind.Sight(*(part[:, rows, self._slots] * used for part in sight)), now)

    def now(self, games: np.recarray) -> mind.Now:
        scale, restart = games.scale[:, None], games.restart[:, None]
        body = games.place.real, games.place.imag, games.heading, games.passing, games.down, self._sides
        play = games.restart_side[:, None] * self._sides, restart == rules.KICK_OFF, restart == rules.GOAL_KICK
        field = scale * rules.GOAL_LINE, scale * rules.SIDE_LINE, scale * rules.CIRCLE
        return mind.Now(*np.array(np.broadcast_arrays(*body, *play, *field), float)[..., None])

    def _truth(self, games: np.recarray, mirror: np.ndarray) -> np.ndarray:
        """For the critic: the true ball, and each team's robots by their distance from it, in the policy's mirror."""
        count, its, from_ball = len(games), self._sides, games.place - games.ball[:, None]
        nearness = ~games.down / (1 + np.abs(from_ball))
        order = np.argsort(-nearness.reshape(count, 2, -1))
        each = np.array(
            [games.playing * from_ball.real / 12, games.playing * from_ball.imag / 12, nearness, games.passing]
        )
        teams = np.zeros((len(each), count, 2, MOST_PLAYERS))
        teams[..., : order.shape[2]] = np.take_along_axis(
            np.tanh(each).reshape(len(each), *order.shape), order[None], 3
        )
        x, y, near, passing = teams[:, :, np.transpose([its < 0, its > 0]) * 1].reshape(len(each), *nearness.shape, -1)
        ball = np.transpose([games.ball / games.scale, games.ball_velocity])[:, None]
        ahead, left = its[:, None], its[:, None] * mirror
        rest = np.broadcast_arrays(nearness, its * games.last_side[:, None], self._progress)
        parts = [ahead * ball.real, left * ball.imag, ahead * x, left * y, near, passing[..., ::MOST_PLAYERS]]
        return np.concatenate([*parts, np.stack(rest, axis=2)], axis=2)


def _least(values: np.ndarray) -> np.ndarray:
    """Who has the least in each team."""
    by_team = values.reshape(len(values), 2, -1)
    return (by_team == by_team.min(2, keepdims=True)).reshape(values.shape)


def _chases(games: np.recarray) -> np.ndarray:
    """Each team's nearest robot that stands, if it may play the ball."""
    nearest = _least(np.abs(games.ball[:, None] - games.place) + 99 * games.down)
    return nearest & (games.restart_side[:, None] != -rules.sides(games))


def _posts(games: np.recarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each robot is of use, and how near to that is near enough.

    One is wanted at the ball. Of the others, the hindmost is wanted where a long pass of the other team would stop, and
    the rest where one of their own would.
    """
    ball, goals = games.ball[:, None], games.scale[:, None] * rules.GOAL_LINE * rules.sides(games)
    chases = _chases(games)
    way = np.where(_least(np.abs(games.place + goals) + 999 * chases), -goals, goals) - ball
    return ball + ~chases * way * np.minimum(LONG_PASS / (np.abs(way) + 1e-9), 0.75), ~chases * LEEWAY


def _bodies(count: int, robots: int, skills: Any) -> Any:
    expect_robots()
    from ppomux.envs.robocup.soccer.bodies import Bodies  # the draft needs no MuJoCo

    return Bodies(count, robots, skills and str(skills))


def _posed(game: Any) -> Percept:
    """For a picture of robots that have no joints: each stands in the walk's pose, or lies on its front."""
    percept, tilt = Percept(np.zeros((len(game.place), len(to_si(True, len(game.place)))))), game.down * np.pi / 4
    cos, sin = np.cos(game.heading / 2), np.sin(game.heading / 2)
    percept.quaternion[:] = np.transpose(
        [cos * np.cos(tilt), -sin * np.sin(tilt), cos * np.sin(tilt), sin * np.cos(tilt)]
    )
    percept.position[:] = np.transpose([game.place.real, game.place.imag, np.where(game.down, 0.15, 0.65)])
    percept.angles[:] = MatchWalkController.nominal_pose
    percept.values[:, TRUTH.start : TRUTH.start + 3] = game.ball.real, game.ball.imag, BALL_RADIUS
    return percept
