"""The true state of many games, how they start, and their referee. No I/O.

The rules are the official server's. Places and velocities are complex numbers, x + iy. The first half of a game's
robots play towards +x.
"""

from typing import Any, NamedTuple

import numpy as np

GOAL_LINE, SIDE_LINE, CIRCLE, HALF_GOAL = 27.5, 18.0, 5.5, 1.83  # metres, on the server's default field
GOAL_AREA = 4.0, 3.65  # its depth, and half its width
KICK_OFF, FREE_KICK, GOAL_KICK = 1, 2, 3  # a kick-in and a corner have the rules of a free kick
RESTART_DECISIONS = 75  # after which anyone may play the ball
NOBODY = -1
BENCH = 200j  # where the robots wait that are not in a game


def new_games(count: int, robots: int) -> np.recarray:
    each = (robots,)
    fields = [
        # What a pitch moves on.
        ("ball", complex),
        ("ball_velocity", complex),
        ("place", complex, each),
        ("velocity", complex, each),  # the mean over the last decision
        ("heading", float, each),
        ("turning", float, each),
        ("passing", bool, each),
        ("down", bool, each),
        ("toucher", int),  # who touched the ball in the last decision
        ("bumped", bool, each),  # it touched a teammate
        # What the referee has put somewhere, which a pitch must follow.
        ("ball_moved", bool),
        ("moved", bool, each),
        # The referee's own.
        ("playing", bool, each),
        ("scale", float),  # of the field, as a share of the default one's
        ("decisions", int),
        ("restart", int),
        ("restart_side", int),  # 1 for the first team, −1 for the other, and 0 in open play
        ("restart_began", int),
        ("last_side", int),  # that touched the ball
        ("taker", int),  # who may not touch the ball next
        ("taken", int),  # the decision at which it took the restart
        ("indirect", int),  # the side that cannot score until the ball is touched again
    ]
    return np.zeros(count, np.dtype(fields, align=True)).view(np.recarray)


def sides(games: np.recarray) -> np.ndarray:
    return np.repeat([1, -1], games.place.shape[-1] // 2)


def kick_off(game: Any, side: int, rng: np.random.Generator) -> None:
    """Start one game from the centre spot, with each robot somewhere in its own half."""
    its = sides(game)
    away = game.scale * (CIRCLE + 1 + rng.uniform(0, 8, len(its)))
    away[its == side] *= rng.uniform(0.15, 1, len(its) // 2)
    places = -its * away * np.exp(1j * rng.uniform(-1.2, 1.2, len(its)))
    _start(game, 0j, places, np.angle(-places))
    game.restart, game.restart_side, game.indirect = KICK_OFF, side, side


def scatter(game: Any, spread: float, rng: np.random.Generator) -> None:
    """Start one game in open play. Each team has one robot about so many metres from the ball, and the rest further."""
    corner, robots = game.scale * np.array([GOAL_LINE, SIDE_LINE]) - 0.5, len(game.place)
    ball = complex(*rng.uniform(-corner, corner))
    further = (np.arange(robots) % (robots // 2) > 0) * rng.uniform(0, game.scale * 18, robots)
    places = ball + (0.5 + rng.exponential(spread, robots) + further) * np.exp(2j * np.pi * rng.random(robots))
    places = places.real.clip(-corner[0] - 1, corner[0] + 1) + 1j * places.imag.clip(-corner[1] - 1, corner[1] + 1)
    _start(game, ball, places, np.angle(ball - places) + rng.normal(0, 1, robots))


def set_piece(game: Any, side: int, rng: np.random.Generator) -> None:
    """Start one game with a kick-in or a corner. The other team stands where it may."""
    its, corner = sides(game), game.scale * np.array([GOAL_LINE, SIDE_LINE])
    wing = rng.choice([-1, 1])
    ball = complex(side * min(rng.uniform(-1, 2), 1) * corner[0], wing * corner[1])
    away = (its != side) * (game.scale * CIRCLE + 2) + 1 + rng.uniform(0, game.scale * 12, len(its))
    places = ball + away * np.exp(-1j * wing * rng.uniform(0.8, np.pi - 0.8, len(its)))
    places = np.where(np.abs(places.real) > corner[0], 2 * ball.real - places.conj(), places)
    _start(game, ball, places, np.angle(ball - places))
    _award(game, FREE_KICK, side, ball)


def _start(game: Any, ball: complex, places: np.ndarray, headings: np.ndarray) -> None:
    for robot in range(1, len(places)):  # no two may stand in each other
        while np.abs(places[:robot] - places[robot]).min() < 0.8:
            places[robot] += 0.8j * (np.sign(places[robot].imag) or 1)
    game.ball, game.ball_velocity, game.ball_moved = ball, 0, True
    game.place, game.heading = np.where(game.playing, places, BENCH + 5 * np.arange(len(places))), headings
    game.velocity, game.turning, game.passing, game.down, game.moved = 0, 0, False, False, True
    game.decisions = game.restart = game.restart_side = game.restart_began = game.last_side = game.indirect = 0
    game.taker = game.toucher = NOBODY


class Verdict(NamedTuple):
    goal: np.ndarray  # 1 if the first team has scored, and −1 if the other has
    penalised: np.ndarray  # for each robot


def referee(games: np.recarray, ball_was: np.ndarray) -> Verdict:
    """Judge the decision that has just been played."""
    games.decisions += 1
    _follow_touches(games)
    late = (games.restart > 0) & (games.decisions - games.restart_began > RESTART_DECISIONS)
    cleared = (games.restart == GOAL_KICK) & ~_in_goal_area(games.ball, -games.restart_side, games.scale)
    games.restart[late | cleared] = games.restart_side[late | cleared] = 0
    goal = np.zeros(len(games), int)
    ball, scale = games.ball, games.scale
    for row in np.flatnonzero((np.abs(ball.real) > scale * GOAL_LINE) | (np.abs(ball.imag) > scale * SIDE_LINE)):
        goal[row] = _ball_out(games[row], ball_was[row])
    return Verdict(goal, _penalise(games))


def _follow_touches(games: np.recarray) -> None:
    its = sides(games)
    for row in np.flatnonzero((games.toucher != NOBODY) & ((games.restart | games.indirect) | (games.taker + 1) != 0)):
        game = games[row]
        side = its[game.toucher]
        if game.restart in (KICK_OFF, FREE_KICK):
            game.taker = game.toucher if game.playing[its == side].sum() > 1 else NOBODY
            game.restart, game.restart_side, game.taken = 0, 0, game.decisions
        elif game.toucher != game.taker or game.decisions - game.taken > 5:  # a kick may be several quick touches
            twice, game.taker = game.toucher == game.taker, NOBODY
            game.indirect *= side == game.indirect and abs(game.ball) < game.scale * CIRCLE
            if twice:
                _award(game, FREE_KICK, -side, game.ball)
    games.last_side = np.where(games.toucher == NOBODY, games.last_side, its[games.toucher])


def _ball_out(game: Any, was: complex) -> int:
    """Give a goal or a restart, by where the ball crossed a line."""
    corner, way = game.scale * np.array([GOAL_LINE, SIDE_LINE]), game.ball - was
    start, step = np.array([was.real, was.imag]), np.array([way.real, way.imag])
    shares = np.where(np.abs(start + step) > corner, (corner - np.abs(start)) / (np.abs(step) + 1e-9), np.inf)
    x, y = np.clip(start + step * shares.min(), -corner, corner)
    end = 1 if x > 0 else -1  # the side that attacks there
    if shares[1] < shares[0]:
        _award(game, FREE_KICK, -game.last_side or -end, complex(x, y))
    elif abs(y) < HALF_GOAL - 0.15 and game.indirect != end:  # nearer to a post, it would have hit that
        return end
    elif game.last_side == -end:
        _award(game, FREE_KICK, end, complex(x, np.copysign(corner[1], y)))
    else:
        _award(game, GOAL_KICK, -end, x - end * game.scale * GOAL_AREA[0] / 2)
    return 0


def _award(game: Any, restart: int, side: int, place: complex) -> None:
    game.restart, game.restart_side, game.restart_began = restart, side, game.decisions
    game.ball, game.ball_velocity, game.ball_moved = 0.999 * place, 0, True
    game.taker, game.indirect = NOBODY, 0


def _penalise(games: np.recarray) -> np.ndarray:
    """A robot in a forbidden place is put beside the field at once, even if it was there before the whistle."""
    its, place = sides(games), games.place
    scale, restart, ball = games.scale[:, None], games.restart[:, None], games.ball[:, None]
    near, theirs = np.abs(place - ball) < scale * CIRCLE, games.restart_side[:, None] == -its
    wrong = theirs & np.where(restart == GOAL_KICK, _in_goal_area(place, its, scale), near)
    beyond = np.where((restart == KICK_OFF) & (its * place.real > 0) & games.playing, np.abs(place), np.inf)
    taker = near & (beyond == np.where(theirs, np.inf, beyond).min(1, keepdims=True))  # only one may cross the line
    wrong |= np.isfinite(beyond) & ~taker
    at_home = _in_goal_area(place, -its, scale).reshape(len(games), 2, -1)
    wrong |= (at_home & (at_home.cumsum(2) > 2)).reshape(wrong.shape)
    if (wrong := wrong & games.playing).any():
        across = np.where(ball.imag > 0, -1, 1)
        beside = -its * (2 + 2 * (np.arange(len(its)) % (len(its) // 2))) + 1j * across * (scale * SIDE_LINE + 3)
        games.place, games.heading = np.where(wrong, beside, place), np.where(wrong, -across * np.pi / 2, games.heading)
        games.velocity[wrong], games.passing[wrong], games.down[wrong], games.moved[wrong] = 0, False, False, True
    return wrong


def _in_goal_area(place: np.ndarray, end: np.ndarray, scale: np.ndarray) -> np.ndarray:
    depth = GOAL_LINE - end * place.real / scale
    return (depth >= 0) & (depth < GOAL_AREA[0]) & (np.abs(place.imag) < scale * GOAL_AREA[1])
