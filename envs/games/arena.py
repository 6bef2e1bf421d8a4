"""Arena-v0: a small top-down game with keys, a mouse axis and two objectives."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ppomux.net.errors import PpomuxError

HALF_WIDTH = 4.0  # metres from the middle to each wall
ZONE, TARGET, PILLARS = 0, 1, slice(2, 4)  # rows of `circles`; an objective's number is the row of its goal
RADII = np.array([0.6, 0.4, 0.5, 0.5])
PLAYER_RADIUS = 0.2
SPEED, TURN_RATE = 0.2, 0.3  # per step
TIME_LIMIT = 80  # steps
AMMO, COOLDOWN = 3, 4
WIN_REWARD = 3.0
SIGHT = 4 * HALF_WIDTH / math.sqrt(2)
_SPREAD = np.linspace(-1, 1, 32, endpoint=False)
RAYS = np.pi * (0.3 * _SPREAD + 0.7 * _SPREAD * np.abs(_SPREAD))  # all round, and densest straight ahead
AHEAD = len(RAYS) // 2
PIXELS, VIEW = 48, 7.0  # the picture as an observation, and the metres from its middle to its edge
COLOURS = np.array([(40, 220, 70), (240, 50, 50), (130, 130, 150), (130, 130, 150)], np.uint8)
FLOOR, WALL, PLAYER = 0, 1, 2
PALETTE = np.array([(15, 15, 25), (70, 70, 80), (80, 160, 255), *COLOURS], np.uint8)


class Arena(gym.Env):
    """Each round has one objective: walk into the green zone, or shoot the red target with one of three shots.

    `observation` is "rays", "pixels" or "both". Places are complex numbers, x + iy.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10, "objectives": ["reach", "shoot"]}  # noqa: RUF012

    def __init__(self, observation: str = "rays", render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.action_space = spaces.Dict(
            {
                "fire": spaces.Discrete(2),
                "move": spaces.MultiDiscrete([3, 3], start=[-1, -1]),  # back or forward, right or left
                "turn": spaces.Box(-1, 1, (1,), np.float32),
            }
        )
        views: dict[str, spaces.Space] = {
            "rays": spaces.Box(0, 1, (3 * len(RAYS) + 3,), np.float32),
            "pixels": spaces.Box(0, 255, (PIXELS, PIXELS, 3), np.uint8),
        }
        if observation not in (*views, "both"):
            raise PpomuxError(f"Arena-v0's observation is rays, pixels or both, not {observation!r}")
        self.observation = observation
        self.observation_space = spaces.Dict(views) if observation == "both" else views[observation]
        self._grids: dict[int, np.ndarray] = {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        places: list[complex] = []
        while len(places) < 5:  # the player, then the circles
            place = complex(*self.np_random.uniform(0.7 - HALF_WIDTH, HALF_WIDTH - 0.7, 2))
            if all(abs(place - other) > 2 for other in places):
                places.append(place)
        self.place, self.circles = places[0], np.array(places[1:])
        self.heading = self.np_random.uniform(-math.pi, math.pi)
        self.objective = int(self.np_random.integers(2))
        self.steps, self.ammo, self.cooldown = 0, AMMO, 0
        return self._observe(self._cast()), self._info()

    def step(self, action: dict[str, Any]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        before = self._distance_from_winning()
        self.steps += 1
        self.heading += TURN_RATE * min(1.0, max(-1.0, float(action["turn"][0])))
        self._move(complex(*action["move"]))
        distances = self._cast()
        fired = bool(action["fire"]) and self._can_fire()
        self.ammo -= fired
        self.cooldown = COOLDOWN if fired else max(0, self.cooldown - 1)
        if self.objective == ZONE:
            won, lost = bool(abs(self.circles[ZONE] - self.place) < RADII[ZONE]), False
        else:
            won = fired and bool(np.isfinite(distances[1 + TARGET, AHEAD]))
            lost = not won and not self.ammo
        reward = WIN_REWARD * won + 0.3 * (before - self._distance_from_winning()) - 0.01 - 0.1 * fired
        truncated = self.steps >= TIME_LIMIT and not (won or lost)
        info = self._info()
        if won or lost or truncated:
            info |= {"is_success": won, "result_reward": WIN_REWARD * won}
        return self._observe(distances), reward, won or lost, truncated, info

    def render(self) -> Any:
        return self._draw(320)

    def _can_fire(self) -> bool:
        return self.ammo > 0 and not self.cooldown

    def _info(self) -> dict[str, Any]:
        mask = np.array([1, self._can_fire(), 1, 1, 1, 1, 1, 1], np.int8)
        return {"objective": self.objective, "action_mask": mask, "time_left": 1 - self.steps / TIME_LIMIT}

    def _distance_from_winning(self) -> float:
        """What the reward pays to reduce: metres to the goal and, for a shot, the error of the aim."""
        offset = (self.circles[self.objective] - self.place) * np.exp(-1j * self.heading)
        return float(abs(offset) if self.objective == ZONE else abs(np.angle(offset)) + 0.3 * abs(offset))

    def _move(self, keys: complex) -> None:
        if keys:
            self.place += SPEED * keys / abs(keys) * complex(math.cos(self.heading), math.sin(self.heading))
        for centre, radius in zip(self.circles[TARGET:].tolist(), RADII[TARGET:].tolist(), strict=True):
            if 0 < abs(offset := self.place - centre) < radius + PLAYER_RADIUS:  # slide round it
                self.place = centre + offset / abs(offset) * (radius + PLAYER_RADIUS)
        edge = HALF_WIDTH - PLAYER_RADIUS
        self.place = complex(min(edge, max(-edge, self.place.real)), min(edge, max(-edge, self.place.imag)))

    def _cast(self) -> np.ndarray:
        """How far each ray goes to an obstacle, the zone and the target, [3, rays]. Obstacles hide the other two."""
        directions = np.exp(1j * (self.heading + RAYS))
        seen = (self.circles - self.place)[:, None] / directions  # real: along the ray; imaginary: beside it
        inside = RADII[:, None] ** 2 - seen.imag**2
        hits = np.where((inside > 0) & (seen.real > 0), seen.real - np.sqrt(np.abs(inside)), np.inf)
        steps = directions.view(float).reshape(-1, 2)
        walls = (HALF_WIDTH - np.sign(steps) * (self.place.real, self.place.imag)) / (np.abs(steps) + 1e-9)
        solid = np.minimum(walls.min(1), hits[PILLARS].min(0))
        return np.vstack([solid, np.where(hits[:2] < solid, hits[:2], np.inf)])

    def _observe(self, distances: np.ndarray) -> Any:
        if self.observation == "pixels":
            return self._draw(PIXELS)
        closeness = 1 - np.minimum(np.maximum(distances / SIGHT, 0), 1)
        status = (self.ammo / AMMO, self.cooldown / COOLDOWN, 1 - self.steps / TIME_LIMIT)
        rays = np.concatenate([closeness.ravel(), status], dtype=np.float32)
        return rays if self.observation == "rays" else {"pixels": self._draw(PIXELS), "rays": rays}

    def _draw(self, size: int) -> np.ndarray:
        """The view from above, with the player in the middle and facing up."""
        if size not in self._grids:
            axis = np.linspace(VIEW, -VIEW, size)
            self._grids[size] = (axis[:, None] + 1j * axis).astype(np.complex64)
        ground = self._grids[size] * complex(math.cos(self.heading), math.sin(self.heading)) + self.place
        kinds = np.where(np.maximum(np.abs(ground.real), np.abs(ground.imag)) > HALF_WIDTH, WALL, FLOOR)
        circles = zip([self.place, *self.circles.tolist()], [1.5 * PLAYER_RADIUS, *RADII.tolist()], strict=True)
        for kind, (centre, radius) in enumerate(circles, start=PLAYER):
            kinds[np.abs(ground - centre) < radius] = kind
        return PALETTE.take(kinds, axis=0)
