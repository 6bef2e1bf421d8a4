"""OpenSimRun-v0: the musculoskeletal runner of the NIPS 2017 "Learning to Run" challenge, on flat ground."""

import contextlib
import importlib.util
import tempfile
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from ppomux.net.errors import PpomuxError, install_advice

STEP = 0.01  # seconds
LANDMARKS = ("head", "talus_l", "talus_r", "toes_l", "toes_r")
SIZE, PIXELS_PER_METRE = 320, 150  # of a picture
BONES = [("pelvis", "head"), ("pelvis", "femur_l")] + [
    (f"{upper}_{side}", f"{lower}_{side}")
    for side in "lr"
    for upper, lower in (("femur", "tibia"), ("tibia", "talus"), ("talus", "calcn"), ("calcn", "toes"))
]


class OpenSimRun(gym.Env):
    """18 muscle excitations in [0, 1]. The reward is the pelvis's forward progress in metres.

    The observation holds the 9 coordinates (without the distance run) and their speeds, the muscles' activations, and
    where the head, ankles and toes are relative to the pelvis.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1 / STEP}  # noqa: RUF012
    _integrator = "RungeKuttaMerson"

    def __init__(self, min_pelvis_height: float = 0.65, accuracy: float = 1e-3, render_mode: str | None = None) -> None:
        model_file = _model_file()
        # OpenSim opens a log file in the working directory as soon as it is imported.
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            import opensim

            opensim.Logger.removeFileSink()
        opensim.Logger.setLevelString("error")
        self._opensim, self._accuracy = opensim, accuracy
        self.min_pelvis_height, self.render_mode = min_pelvis_height, render_mode

        self._manager: Any = None
        self._build(opensim.Model(str(model_file)))
        self.action_space = gym.spaces.Box(0, 1, (len(self._muscles),), np.float32)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.reset()[0].shape, np.float32)

    def _build(self, model: Any) -> None:
        opensim, self._manager = self._opensim, None  # a manager must not outlive its model
        self._model, self._muscles = model, list(model.getMuscles())
        self._controller = opensim.PrescribedController()
        for muscle in self._muscles:
            self._controller.addActuator(muscle)
            self._controller.prescribeControlForActuator(muscle.getName(), opensim.Constant(0))
        model.addController(self._controller)
        model.initSystem()
        functions = self._controller.get_ControlFunctions()
        self._excitations = [opensim.Constant.safeDownCast(functions.get(n)) for n in range(len(self._muscles))]
        coordinates = model.getCoordinateSet()
        self._coordinates = [coordinate for coordinate in coordinates if not coordinate.get_locked()]
        self._forward, self._height = coordinates.get("pelvis_tx"), coordinates.get("pelvis_ty")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._prepare(options or {})
        self._state = self._model.initializeState()
        self._model.equilibrateMuscles(self._state)
        self._manager = self._opensim.Manager(self._model)
        self._manager.setIntegratorMethod(getattr(self._opensim.Manager, f"IntegratorMethod_{self._integrator}"))
        self._manager.setIntegratorAccuracy(self._accuracy)
        self._manager.setWriteToStorage(False)
        self._manager.initialize(self._state)
        self._steps = 0
        return self._observe(), {}

    def _prepare(self, options: dict[str, Any]) -> None:
        """Change the model for a new episode."""

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        for excitation, value in zip(self._excitations, np.clip(action, 0, 1).tolist(), strict=True):
            excitation.setValue(value)
        before = self._forward.getValue(self._state)
        self._steps += 1
        try:
            self._state = self._opensim.State(self._manager.integrate(self._steps * STEP))  # a copy outlasts a failure
        except RuntimeError:  # the integrator gave up, which should cost an episode and not a whole training
            return self._observe(), 0.0, False, True, {"metric_diverged": True}
        advance = self._forward.getValue(self._state) - before
        fallen = self._height.getValue(self._state) < self.min_pelvis_height
        return self._observe(), advance, fallen, False, {"metric_diverged": False}

    def render(self) -> Any:
        """A stick figure from the side, over marks a quarter of a metre apart."""
        picture = np.full((SIZE, SIZE, 3), 245, np.uint8)
        x, ground = self._place("pelvis")[0], SIZE - 20
        stripes = ((np.arange(SIZE) - SIZE / 2) / PIXELS_PER_METRE + x) // 0.25 % 2
        picture[ground:] = (120 + 50 * stripes)[:, None]
        for upper, lower in BONES:
            points = (np.linspace(self._place(upper), self._place(lower), 100) - (x, 0)) * PIXELS_PER_METRE
            for column, row in np.clip(points * (1, -1) + (SIZE / 2, ground), 2, SIZE - 3).astype(int):
                picture[row - 2 : row + 3, column - 2 : column + 3] = (
                    (200, 60, 60) if lower[-1] == "r" else (50, 70, 160)
                )
        return picture

    def _place(self, body: str) -> np.ndarray:
        return self._model.getBodySet().get(body).getPositionInGround(self._state).to_numpy()[:2]

    def _observe(self) -> np.ndarray:
        state = self._state
        self._model.realizeVelocity(state)
        pelvis = self._place("pelvis")
        values = [c.getValue(state) for c in self._coordinates if c.getName() != "pelvis_tx"]
        speeds = [coordinate.getSpeedValue(state) for coordinate in self._coordinates]
        activations = [muscle.getActivation(state) for muscle in self._muscles]
        landmarks = [self._place(body) - pelvis for body in LANDMARKS]
        return np.concatenate([values, speeds, activations, *landmarks], dtype=np.float32)


def _model_file() -> Path:
    """The model, from the installed osim-rl, which is not imported."""
    package = importlib.util.find_spec("osim")
    if not package or not package.origin or not importlib.util.find_spec("opensim"):
        raise PpomuxError(f"OpenSim needs Python 3.13 or earlier, and {install_advice('opensim')}")
    return Path(package.origin).parent / "models" / "gait9dof18musc.osim"
