"""What a player does with its policy's action: it turns that into `wishes`, and will `obey` the rules in them.

As in mind.py, the functions are pure, and take arrays with any leading axes.
"""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from ppomux.envs.robocup.soccer.mind import (
    MATES,
    Memory,
    Now,
    columns,
    free_to_play,
    from_me,
    join,
    may_pass,
    mirror,
    nearest,
    teams,
)
from ppomux.envs.robocup.t1 import wrap
from ppomux.envs.robocup.tasks.match_walk import FASTEST, SLOWEST, feasible
from ppomux.envs.robocup.tasks.passing import LENGTHS, MOST

WIDEST_AIM, AIM_OFFSET = MOST[4], 0.8  # radians: from the heading, and the most by which the policy changes an aim
BRAKING = 0.7  # the m/s at which it may near a forbidden place, for each metre that is left
ELBOW_ROOM = 1.0  # metres to keep from a teammate, and from an opponent whom a push could have removed
DRIBBLE = 2.5  # metres that a running robot follows a ball which it has just knocked away
TACKLE_ROOM, AT_THE_TOES, FAR = 3.0, 0.55, 99.0  # metres from the ball
SHOT = 17.0  # metres that the longest pass can be trusted to roll
LOST = 0.2  # the freshness of a ball that it has not seen for three seconds
APPROACH = 5.0  # metres from the ball, within which it can choose to line up behind that

# An action is one of these choices; then the walk's three speeds, and changes to a pass's aim and length.
WALK, LINE_UP, PASS = range(3)
_LOW, _HIGH = np.array([[*SLOWEST, -1, -1], [*FASTEST, 1, 1]], np.float32)
ACTIONS = gym.spaces.Tuple([gym.spaces.Discrete(3), gym.spaces.Box(_LOW, _HIGH)])


class Orders(NamedTuple):
    walk: Any  # forward, sideways, turn
    kick: Any  # 1 to start a pass, its aim from the heading, and its length


def options(memory: Memory, now: Now) -> Any:
    """1 for each of the choices that it has. A shot must be able to go where it is aimed, and a clearance nearly."""
    forward, left, aim, length = _plain_pass(memory, now)
    near, aimed = np.hypot(forward, left) < APPROACH, np.abs(aim) < WIDEST_AIM + 0.4 * (length > SHOT + 8)
    return join(1 + 0 * now.x, 1.0 * (near & free_to_play(memory, now)), aimed * may_pass(memory, now))


def wishes(choice: Any, values: Any, memory: Memory, now: Now) -> Orders:
    """What an action asks for. Its changes to a pass are cubed, so that the policy's noise spoils few shots."""
    forward, left, aim, length = _plain_pass(memory, now)
    values = join(values[..., :1], mirror(memory, now) * values[..., 1:4], values[..., 4:])
    walk = np.where(choice == WALK, values[..., :3], _line_up(forward, left, aim))
    searching = join(0 * aim, 0 * aim, np.where(memory.walk[..., 2:] < 0, -1.0, 1.0))  # it keeps turning as it was
    walk = np.where(memory.fresh[..., :1] < LOST, searching, walk)
    aim, length = aim + AIM_OFFSET * values[..., 3:4] ** 3, length * (1 + 0.5 * values[..., 4:] ** 3)
    return Orders(walk, join(1.0 * (choice == PASS), aim, length))


def _plain_pass(memory: Memory, now: Now) -> tuple[Any, ...]:
    """Where the ball will be in half a second, and the aim and length of a shot, or else of a pass before the goal."""
    x, y = (place[..., :1] + 0.5 * speed[..., :1] for place, speed in ((memory.x, memory.vx), (memory.y, memory.vy)))
    to_go = now.goal_line - now.side * x
    shot = (np.abs(y) < 1.5 + 1.5 * to_go) & (np.hypot(to_go, y) < SHOT)
    ahead = now.side * np.where(shot, to_go, to_go - 8)
    return *from_me(x, y, now), wrap(np.arctan2(-y, ahead) - now.heading), np.hypot(ahead, y) + 8.0 * shot


def _line_up(forward: Any, left: Any, aim: Any) -> Any:
    """The walk's command that leads around the ball, to where it can be passed along the aim."""
    bearing = np.arctan2(left, forward)
    around = np.clip(wrap(aim - bearing), -1, 1)
    behind = 0.6 + 0.12 * np.abs(around)
    forward, left = forward - behind * np.cos(bearing + around), left - behind * np.sin(bearing + around)
    way = np.hypot(forward, left) + 1e-6
    turn, pace = np.where(way > 1.2, np.arctan2(left, forward), bearing), np.minimum(0.3 / way + 0.7, 2)
    return join(pace * forward * np.maximum(np.cos(turn), 0), pace * left, 2 * turn)


def obey(orders: Orders, memory: Memory, now: Now) -> Orders:
    """Keep to what the skills can do, and out of the circles that the referee and the teammates claim."""
    ball_x, ball_y, goal, nowhere = memory.x[..., :1], memory.y[..., :1], now.side * now.goal_line, 0 * now.x
    x, y, _, _, fresh, _ = nearest(memory, now)
    opponent = x[..., MATES : MATES + 1], y[..., MATES : MATES + 1], ELBOW_ROOM
    pushes = (now.restart > 0) & (fresh[..., MATES : MATES + 1] > 0.4)
    x, y, fresh = (part[..., :MATES] for part in (x, y, fresh))
    theirs, to_ball = now.restart < 0, np.hypot(ball_x - now.x, ball_y - now.y)
    rival = np.where(fresh > 0.2, np.hypot(x - ball_x, y - ball_y), FAR).min(-1, keepdims=True)
    takes_it = ~theirs & (to_ball < np.minimum(rival, 2.5))
    defenders = (1.0 * ((fresh > 0.05) & (np.hypot(x + goal, y) < now.circle + 1))).sum(-1, keepdims=True)
    circles = [  # each is its centre, its radius, and where it holds
        *((x[..., n : n + 1], y[..., n : n + 1], ELBOW_ROOM, fresh[..., n : n + 1] > 0.4) for n in range(MATES)),
        (*opponent, pushes),
        (ball_x, ball_y, TACKLE_ROOM + 1.5, memory.barred > 0),  # so far that no opponent gives way to it
        (ball_x, ball_y, AT_THE_TOES, now.restart > 0),  # a dribble would be a second touch
        (-goal, nowhere, 1.2 * now.circle, defenders > 1),  # a third robot may not enter its own goal area
        (goal, nowhere, 1.2 * now.circle, _their_goal_area_is_risky(memory, now)),
        (goal, nowhere, 1.7 * now.circle, theirs & (now.goal_kick > 0)),  # so far that nobody pushes it in
        (ball_x, ball_y, now.circle + 0.8, theirs & (now.goal_kick == 0)),
        _kick_in_to_come(memory, now),
        _way_of_their_kick_in(memory, now),
        _ball_beside_a_line(memory, now),
        (*_all_beyond(-0.4 * now.side, now.y, now.side, 0), (now.kick_off > 0) & ~takes_it),  # the other half
    ]
    centre_x, centre_y, radius, holds = (join(*(nowhere + n for n in part)) for part in zip(*circles, strict=True))
    ahead, aside = from_me(centre_x, centre_y, now)
    distance = np.hypot(ahead, aside) + 1e-6
    ahead, aside, allowed = holds * ahead / distance, holds * aside / distance, holds * BRAKING * (distance - radius)

    # It slides along a circle as far as the walk can step aside, and slows down for the rest.
    forward, left, _ = columns(orders.walk)
    too_fast = np.maximum(forward * ahead + left * aside - allowed, 0)
    slide = join((too_fast * ahead).sum(-1, keepdims=True), (too_fast * aside).sum(-1, keepdims=True), nowhere)
    forward, left, turn = columns(feasible((orders.walk - slide).reshape(-1, 3)).reshape(slide.shape))
    excess = 1 - (np.maximum(allowed, 0) + 0.01) / np.maximum(forward * ahead + left * aside, 0.01)
    pace = 1 - np.maximum(excess, 0).max(-1, keepdims=True)
    # The ball of the others' restart may have been put anywhere, so a player that has lost it only turns.
    pace = pace * (1.0 - theirs * (memory.fresh[..., :1] < 0.5) * (1 - now.goal_kick))
    walk = join(pace * forward, pace * left, turn)
    go, aim, length = columns(orders.kick)
    return Orders(
        walk, join(go * may_pass(memory, now), np.clip(aim, -WIDEST_AIM, WIDEST_AIM), np.clip(length, *LENGTHS))
    )


def _all_beyond(x: Any, y: Any, way_x: Any, way_y: Any, radius: float = 100.0) -> tuple[Any, ...]:
    """A circle so large that it holds all of the field that lies beyond this place, in this direction."""
    return x + radius * way_x, y + radius * way_y, radius


def _kick_in_to_come(memory: Memory, now: Now) -> tuple[Any, ...]:
    """The circle where the ball will roll over a side line. The referee gives nobody time to leave that afterwards."""
    x, y, vx, vy, fresh = (part[..., :1] for part in memory[:5])
    line, speed = np.where(vy > 0, now.side_line, -now.side_line), np.hypot(vx, vy)
    seconds = np.abs(line - y) / (np.abs(vy) + 1e-6)  # at its present speed. It rolls for up to three such
    leaves = (speed > 0.3) & (seconds < 3.2 * speed / (speed + 0.8)) & (np.abs(x + seconds * vx) < now.goal_line)
    return x + np.minimum(seconds, 3) * vx, line, now.circle + 0.8, leaves & (fresh > 0.5) & (now.restart == 0)


def _way_of_their_kick_in(memory: Memory, now: Now) -> tuple[Any, ...]:
    """The strip along that side line. A ball that hit it there could rebound over the line, and have it removed."""
    y = memory.y[..., :1]
    outwards, holds = np.where(y > 0, 1, -1), (now.restart < 0) & (np.abs(y) > now.side_line - 1)
    return *_all_beyond(now.x, outwards * (now.side_line - now.circle), 0, outwards), holds


def _their_goal_area_is_risky(memory: Memory, now: Now) -> Any:
    """At a goal kick it must be empty at once. So it is entered only for a ball that is easy to put into the goal."""
    to_go, y, vx = now.goal_line - now.side * memory.x[..., :1], memory.y[..., :1], now.side * memory.vx[..., :1]
    elsewhere, leaving = np.hypot(to_go, y) > 1.2 * now.circle + 1, (vx > 1.2) & (2.5 * vx > to_go)
    opponent, narrow = _nearest_opponent(memory, memory.fresh > 0.05), np.abs(y) > 1.3 + 0.5 * to_go
    return elsewhere | leaving | ((to_go < 0.9 * now.circle) & (opponent < np.where(narrow, FAR, TACKLE_ROOM)))


def _ball_beside_a_line(memory: Memory, now: Now) -> tuple[Any, ...]:
    """A robot that knocks it out from there is removed. So it only passes, and gives way if an opponent is first."""
    x, y = memory.x[..., :1], memory.y[..., :1]
    near = np.minimum(now.goal_line - now.side * x, now.side_line - np.abs(y)) < now.circle
    opponent = _nearest_opponent(memory, (memory.fresh > 0.5) & (memory.lying == 0))
    distance = np.hypot(now.x - x, now.y - y) + 1e-6
    second = near & (opponent < np.minimum(distance, TACKLE_ROOM + 1))
    outwards = (np.abs(y) - np.where(y > 0, now.y, -now.y)) / distance  # 1 if a dribble would go straight at that line
    dribbles_there = now.side_line - np.abs(y) < now.circle + DRIBBLE * outwards
    return x, y, np.where(second, TACKLE_ROOM, AT_THE_TOES), near | dribbles_there


def _nearest_opponent(memory: Memory, counts: Any) -> Any:
    """Its distance from the ball."""
    gaps = np.where(counts, np.hypot(memory.x - memory.x[..., :1], memory.y - memory.y[..., :1]), FAR)
    return gaps[..., teams(gaps)[1]].min(-1, keepdims=True)
