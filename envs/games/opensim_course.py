"""OpenSimRun-v1: the NIPS 2017 "Learning to Run" challenge as it was set, with its obstacles and weakened muscles."""

from typing import Any

import numpy as np

from ppomux.envs.games.opensim_run import PIXELS_PER_METRE, SIZE, OpenSimRun
from ppomux.net.errors import PpomuxError

MOST_OBSTACLES = 20
NO_OBSTACLE = (100.0, 0.0, 0.0)
LIGAMENT_COST = 1e-7
LANDMARKS = ("head", "pelvis", "torso", "toes_l", "toes_r", "talus_l", "talus_r")
FEET = ("r_heel", "r_toe", "l_heel", "l_toe")
INTEGRATORS = {"euler": "SemiExplicitEuler2", "merson": "RungeKuttaMerson"}


def draw_course(rng: np.random.Generator, count: int) -> np.ndarray:
    """Each obstacle's distance, the height of its centre and its radius, from near to far."""
    near = min(count, 3)
    distances = np.r_[np.sort(rng.uniform(1, 5, near)), 5 + np.cumsum(rng.uniform(2, 4, count - near))]
    radii = 0.05 + rng.exponential(0.05, count)
    heights = radii * rng.uniform(np.where(np.arange(count) < 3, -0.25, -0.05), 0.25)
    return np.stack([distances, heights, radii], axis=1)


class OpenSimCourse(OpenSimRun):
    """Difficulty 0 is flat, 1 has obstacles, and 2 also weakens each psoas. "random" draws one for each episode.

    A reset's options may give a `difficulty`, or the `obstacles` themselves.
    """

    def __init__(
        self,
        difficulty: int | str = 0,
        max_obstacles: int = 3,
        min_pelvis_height: float = 0.65,
        integrator: str = "euler",
        accuracy: float = 1e-2,
        render_mode: str | None = None,
    ) -> None:
        _expect(max_obstacles in range(MOST_OBSTACLES + 1), f"max_obstacles from 0 to {MOST_OBSTACLES}", max_obstacles)
        _expect(integrator in list(INTEGRATORS), "the integrator euler or merson", integrator)
        for name, value, most in (("min_pelvis_height", min_pelvis_height, 0.9), ("accuracy", accuracy, 1)):
            _expect(isinstance(value, int | float) and 0 < value <= most, f"{name} above 0 and up to {most}", value)
        self.difficulty, self.max_obstacles, self._integrator = difficulty, int(max_obstacles), INTEGRATORS[integrator]
        self.obstacles, self.strengths = np.zeros((0, 3)), np.ones(2)  # the left and the right psoas
        self._stock: Any = None
        super().__init__(min_pelvis_height, accuracy, render_mode)

    def _build(self, model: Any) -> None:
        """A change made after this might never reach the physics, so each course gets a new model."""
        opensim = self._opensim
        self._stock = self._stock or opensim.Model(model)
        for side, strength in zip("lr", self.strengths.tolist(), strict=True):
            psoas = model.updMuscles().get(f"iliopsoas_{side}")
            psoas.setMaxIsometricForce(strength * psoas.getMaxIsometricForce())
        for number, (distance, height, radius) in enumerate(self.obstacles.tolist()):
            name, contact = f"obstacle_{number}", opensim.HuntCrossleyForce()
            sphere = opensim.ContactSphere(radius, opensim.Vec3(distance, height, 0), model.getGround(), name)
            model.addContactGeometry(sphere)
            contact.setName(f"{name}_contact")
            for geometry in (name, *FEET):
                contact.addGeometry(geometry)
            contact.setStiffness(1e6 / radius)
            contact.setDissipation(1e-5)
            model.addForce(contact)
        super()._build(model)
        self._ligaments = list(filter(None, map(opensim.CoordinateLimitForce.safeDownCast, model.getForceSet())))

    def _prepare(self, options: dict[str, Any]) -> None:
        rng, difficulty = self.np_random, options.get("difficulty", self.difficulty)
        _expect(difficulty in (0, 1, 2, "random"), "difficulty 0, 1, 2 or random", difficulty)
        difficulty = rng.integers(3) if difficulty == "random" else difficulty
        obstacles = draw_course(rng, self.max_obstacles if difficulty else 0)
        obstacles = np.reshape(sorted(map(list, options.get("obstacles", obstacles))), (-1, 3)).astype(float)
        strengths = np.maximum(0.5, 1 - rng.normal(0, 0.1, 2)) if difficulty == 2 else np.ones(2)
        if not (np.array_equal(obstacles, self.obstacles) and np.array_equal(strengths, self.strengths)):
            self.obstacles, self.strengths = obstacles, strengths
            self._build(self._opensim.Model(self._stock))
        self._score = 0.0

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        observation, advance, fallen, diverged, info = super().step(action)
        strain = np.linalg.norm([ligament.calcLimitForce(self._state) for ligament in self._ligaments])
        reward = advance - LIGAMENT_COST * float(strain)
        self._score += reward
        return observation, reward, fallen, diverged, info | {"metric_metres": self._score, "metric_fell": fallen}

    def render(self) -> Any:
        picture, pixels = super().render(), np.arange(SIZE)
        x, y = (
            self._place("pelvis")[0] + (pixels - SIZE / 2) / PIXELS_PER_METRE,
            (SIZE - 20 - pixels) / PIXELS_PER_METRE,
        )
        for distance, height, radius in self.obstacles:
            picture[(np.hypot(x - distance, y[:, None] - height) < radius) & (y[:, None] > 0)] = (230, 160, 40)
        return picture

    def _observe(self) -> np.ndarray:
        state, model = self._state, self._model
        model.realizeVelocity(state)
        values = [coordinate.getValue(state) for coordinate in self._coordinates]  # the pelvis's three, then the legs'
        speeds = [coordinate.getSpeedValue(state) for coordinate in self._coordinates]
        mass = [read(state).to_numpy()[:2] for read in (model.calcMassCenterPosition, model.calcMassCenterVelocity)]
        ahead = [(x - values[1], y, radius) for x, y, radius in self.obstacles if x + radius >= values[1]]
        body = [values[:3], speeds[:3], values[3:], speeds[3:], *mass, *map(self._place, LANDMARKS)]
        return np.concatenate([*body, self.strengths, ahead[0] if ahead else NO_OBSTACLE], dtype=np.float32)


def _expect(holds: bool, what: str, value: Any) -> None:
    if not holds:
        raise PpomuxError(f"OpenSimRun-v1 takes {what}, not {value!r}")
