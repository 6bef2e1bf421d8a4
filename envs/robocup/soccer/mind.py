"""What a player knows of the game, and where it looks. An export carries this very code, and that of conduct.py.

In every cycle it takes a `glimpse`. At every decision it will `remember` what it has seen, and `observe` that for the
policy.

The functions are pure, and take arrays with any leading axes. Places are in the field's frame. The things that a
player tracks are the ball, then a slot for each number of its own team, and then as many for the other team.
"""

from typing import Any, NamedTuple

import numpy as np

from ppomux.envs.robocup.t1 import CYCLE, Percept, turned, wrap

CYCLES = 10  # from one decision to the next
DECISION = CYCLES * CYCLE
MATES, OPPONENTS = 2, 3  # the nearest, which are those that the policy observes
FADE, JUST_SEEN = 0.9, 0.85  # a memory's freshness falls by the first at each decision, and so below the second
HEAD_PITCH, HEAD_SPEED, WIDEST_LOOK = 0.55, 5.0, 1.5  # rad, rad/s and rad. That pitch sees from the toes to the horizon
PASS_PACES = -0.1, 1.0  # m/s. A robot that starts a pass while it backs away, or from a faster walk, mostly falls


class Now(NamedTuple):
    """What a player knows without looking. Each is one column."""

    x: Any
    y: Any
    heading: Any
    passing: Any  # 1 while that skill runs
    down: Any  # 1 until it has got up
    side: Any  # 1 if it plays towards +x, and else −1
    restart: Any  # 1 while its team has a restart to take, and −1 while the other has
    kick_off: Any  # 1 if the restart is of this kind
    goal_kick: Any
    goal_line: Any  # the metres from the centre spot to the goal lines
    side_line: Any
    circle: Any  # the centre circle's radius, which is also the distance to keep from a restart


class Sight(NamedTuple):
    """The sums of the places at which each thing was seen since the last decision, and their number."""

    x: Any
    y: Any
    z: Any
    count: Any


class Eyes(NamedTuple):
    """The newest report of each thing, and the cycles for which that still counts."""

    x: Any
    y: Any
    left: Any


class Memory(NamedTuple):
    """It starts as zeros. The first six have a column for each thing."""

    x: Any
    y: Any
    vx: Any
    vy: Any
    fresh: Any  # 1 if it was seen since the last decision, and 0 if never
    lying: Any
    pose: Any  # its own x, y and heading
    motion: Any  # its forward, sideways and turning speed
    walk: Any  # its last command
    sweep: Any  # the phase of the head's motion
    restart: Any  # as it was at the last decision
    taking: Any  # 1 while its team has a restart whose taker may not touch the ball twice
    barred: Any  # 1 from when it has taken one until another robot has moved the ball

    @staticmethod
    def widths(slots: int) -> "Memory":
        return Memory(*[1 + 2 * slots] * 6, pose=3, motion=3, walk=3, sweep=1, restart=1, taking=1, barred=1)  # type: ignore[misc]


def glimpse(eyes: Eyes, sight: Sight, percept: Percept, reports: Any) -> tuple[Eyes, Sight]:
    """Add one cycle's vision to the sight. `reports` is [robot, thing, distance or azimuth or elevation].

    Vision takes some things for others. So a report counts only if it agrees with the one just before it.
    """
    robots, things, _ = reports.shape
    each = Percept((percept.values[:, None] + np.zeros((things, 1))).reshape(robots * things, -1))
    places = (each.position + each.from_torso(reports.reshape(-1, 3))).reshape(robots, things, 3)
    x, y, z, distance = places[..., 0], places[..., 1], places[..., 2], reports[..., 0]
    reported = distance > 0
    good = 1.0 * (reported & (eyes.left > 0) & (np.hypot(x - eyes.x, y - eyes.y) < 0.6 + 0.06 * distance))
    eyes = Eyes(np.where(reported, x, eyes.x), np.where(reported, y, eyes.y), np.where(reported, 4.0, eyes.left - 1))
    return eyes, Sight(sight.x + good * x, sight.y + good * y, sight.z + good * z, sight.count + good)


def remember(memory: Memory, sight: Sight, now: Now) -> Memory:
    """What it has not seen goes on as it went, and slows down."""
    seen, count = sight.count > 0, np.maximum(sight.count, 1)
    x, y = memory.x + DECISION * memory.vx, memory.y + DECISION * memory.vy
    off_x, off_y = seen * (sight.x / count - x), seen * (sight.y / count - y)
    x, y, surprise = x + off_x, y + off_y, np.hypot(off_x, off_y)
    distance = np.hypot(x - now.x, y - now.y)
    # A small surprise is mostly noise, a larger one a change of speed, and a very large one the referee's doing.
    keep = np.where(seen, 1.0 * ((memory.fresh > JUST_SEEN) & (surprise < 2.5)), FADE)
    gain = (0.2 + 0.8 * surprise / (surprise + 0.05 + 0.02 * distance)) / DECISION

    last_x, last_y, last_heading = columns(memory.pose)
    forward, left = turned(now.x - last_x, now.y - last_y, -now.heading)
    motion = join(forward, left, wrap(now.heading - last_heading)) / DECISION * (np.hypot(forward, left) < 1)

    fresh = np.where(seen, 1.0, FADE * memory.fresh)
    # For a restart the referee puts the ball down. Once seen there, or on the centre spot, it needs no watching.
    lies = (np.arange(x.shape[-1]) == 0) & (now.restart != 0)
    found = ((memory.restart == now.restart) & (memory.fresh > 0.75)) | (now.kick_off > 0)
    fresh, keep = np.where(lies & ~seen, np.where(found, 0.8, 0.3), fresh), keep * ~lies
    x, y = (np.where(lies & (now.kick_off > 0), 0.0, part) for part in (x, y))
    has_mates = fresh[..., teams(fresh)[0]].sum(-1, keepdims=True) > 0
    at_ball = (fresh[..., 1:] > 0.5) & (np.hypot(x[..., 1:] - x[..., :1], y[..., 1:] - y[..., :1]) < 1.2)
    vx, vy = keep * (memory.vx + gain * off_x), keep * (memory.vy + gain * off_y)
    # Only a touch can speed the ball up. Any other surprise may be the player's own mistake.
    jolted = ((np.hypot(vx, vy) > np.hypot(memory.vx, memory.vy) + 0.8) & (distance > 2))[..., :1]
    played_on = jolted & (now.passing == 0) & ((1.0 * at_ball).sum(-1, keepdims=True) > 0)
    took = (memory.taking > 0) & (distance[..., :1] < 1.5) & has_mates
    return memory._replace(
        x=x,
        y=y,
        vx=vx,
        vy=vy,
        fresh=fresh,
        lying=np.where(seen, 1.0 * (sight.z / count < 0.55), memory.lying),
        pose=join(now.x, now.y, now.heading),
        motion=0.5 * (memory.motion + motion),
        sweep=wrap(memory.sweep + np.pi / 4),
        restart=now.restart,
        taking=(now.restart > 0) * (1 - now.goal_kick),
        barred=1.0 * ((took | (memory.barred > 0)) & (now.restart == 0) & ~played_on),
    )


def mirror(memory: Memory, now: Now) -> Any:
    """−1 for a player to the right of the line from the ball to the goal, and else 1.

    The policy sees and acts as if it were always to the left. So all that it learns on one wing holds on the other.
    """
    return np.where(_from_the_ball(now.x, now.y, memory, now)[1] < 0, -1.0, 1.0)


def observe(memory: Memory, now: Now) -> Any:
    """All is told from the player's own place, and distances saturate. So it suits either side, and any field."""
    sign = mirror(memory, now)
    planar, now = join(sign * sign, sign, sign), now._replace(y=sign * now.y, heading=sign * now.heading)
    memory = memory._replace(
        y=sign * memory.y, vy=sign * memory.vy, motion=planar * memory.motion, walk=planar * memory.walk
    )
    ball_x, ball_y, goal = memory.x[..., :1], memory.y[..., :1], now.side * now.goal_line
    forward, left = from_me(ball_x, ball_y, now)
    lines = join(goal - ball_x, goal + ball_x, now.side * now.side_line - ball_y, now.side * now.side_line + ball_y)
    own_lines = join(goal - now.x, goal + now.x, now.side * now.side_line - now.y, now.side * now.side_line + now.y)
    parts = [
        memory.motion,
        memory.walk,
        join(now.passing, now.down, memory.barred, may_pass(memory, now), now.restart, now.kick_off, now.goal_kick),
        now.side * join(np.cos(now.heading), np.sin(now.heading)),
        _way(forward, left),
        np.tanh(join(forward, left)),  # the last metre matters most
        np.tanh(join(forward, left) / 20),
        np.tanh(join(*turned(memory.vx[..., :1], memory.vy[..., :1], -now.heading)) / 3),
        memory.fresh[..., :1],
        _way(*turned(goal - ball_x, -ball_y, -now.heading)),
        _way(*turned(-goal - ball_x, -ball_y, -now.heading)),
        np.tanh(join(*_from_the_ball(now.x, now.y, memory, now)) / 12),
        np.tanh(now.side * lines / 12),
        np.tanh(now.side * own_lines / 4),
    ]
    x, y, vx, vy, fresh, lying = nearest(memory, now)
    along, across = _from_the_ball(x, y, memory, now)
    others = [
        _way(*from_me(x, y, now), half=1.5),
        np.tanh(join(*turned(vx, vy, -now.heading))),
        np.tanh(join(along, across) / 12),
        np.tanh((np.hypot(along, across) - np.hypot(forward, left)) / 2),  # who is nearer to the ball
        1 / (1 + np.hypot(along, across)),
        lying,
        fresh,
    ]
    known = np.minimum(20 * fresh, 1)  # a robot that has not been seen for ten seconds is forgotten
    return join(*parts, join(*others) * join(*[known] * 11))


def may_pass(memory: Memory, now: Now) -> Any:
    """1 where the ball lies and the robot walks as the pass needs it."""
    forward, left = from_me(memory.x[..., :1], memory.y[..., :1], now)
    pace = 0.7 * memory.motion[..., :1] + 0.3 * memory.walk[..., :1]  # its measured speed lags behind the true one
    slow = (np.hypot(memory.vx[..., :1], memory.vy[..., :1]) < 0.55) & (pace > PASS_PACES[0]) & (pace < PASS_PACES[1])
    placed = (forward > 0.45) & (forward < 1.0) & (np.abs(left) < 0.3) & (memory.fresh[..., :1] > JUST_SEEN)
    return 1.0 * (slow & placed & free_to_play(memory, now))


def free_to_play(memory: Memory, now: Now) -> Any:
    return (now.passing + now.down + memory.barred == 0) & (now.restart >= 0) & (memory.fresh[..., :1] > 0.5)


def look(memory: Memory, now: Now) -> Any:
    """The head's yaw. It sweeps as far as it can with the ball in view, but keeps still on a ball that is near."""
    forward, left = from_me(memory.x[..., :1], memory.y[..., :1], now)
    watching = np.arctan2(left, forward) + np.clip(np.hypot(forward, left) - 0.8, 0, 0.7) * np.sin(memory.sweep)
    yaw = np.where(memory.fresh[..., :1] > 0.7, watching, WIDEST_LOOK * np.sin(memory.sweep))
    return np.clip(yaw, -WIDEST_LOOK, WIDEST_LOOK)


def turn_head(yaw: Any, wanted: Any, seconds: float) -> Any:
    return yaw + np.clip(wanted - yaw, -HEAD_SPEED * seconds, HEAD_SPEED * seconds)


def teams(things: Any) -> tuple[slice, slice]:
    slots = things.shape[-1] // 2
    return slice(1, 1 + slots), slice(1 + slots, None)


def nearest(memory: Memory, now: Now) -> list[Any]:
    """The memory's six parts for the nearest teammates, and then for the nearest opponents."""
    rank = np.hypot(memory.x - now.x, memory.y - now.y) + 1000 * (memory.fresh < 0.005)
    things = []
    for team, count in zip(teams(rank), (MATES, OPPONENTS), strict=True):
        left = rank[..., team]
        for _ in range(count):  # an export cannot sort
            first = np.argmin(left, axis=-1)[..., None]
            things.append(team.start + first)
            left = left + 2000.0 * (first == np.arange(left.shape[-1]))
    return [np.take_along_axis(part, join(*things), axis=-1) for part in memory[:6]]


def from_me(x: Any, y: Any, now: Now) -> tuple[Any, Any]:
    return turned(x - now.x, y - now.y, -now.heading)


def _from_the_ball(x: Any, y: Any, memory: Memory, now: Now) -> tuple[Any, Any]:
    """How far beyond the ball towards the goal, and how far to the left of that line."""
    ball_x, ball_y = memory.x[..., :1], memory.y[..., :1]
    return turned(x - ball_x, y - ball_y, -np.arctan2(-ball_y, now.side * now.goal_line - ball_x))


def _way(forward: Any, left: Any, half: float = 8.0) -> Any:
    """A direction, and a nearness that is a half at so many metres."""
    distance = np.hypot(forward, left) + 1e-6
    return join(forward / distance, left / distance, half / (half + distance))


def join(*parts: Any) -> Any:
    return np.concatenate(parts, axis=-1)


def columns(array: Any) -> list[Any]:
    return [array[..., n : n + 1] for n in range(array.shape[-1])]
