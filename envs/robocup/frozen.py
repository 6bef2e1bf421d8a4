"""A trained skill that drives robots without learning."""

import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from ppomux.envs import layers
from ppomux.envs.literals import parse_pairs
from ppomux.envs.registry import robot_task
from ppomux.envs.robocup.skill import Skill
from ppomux.envs.robocup.t1 import BALL_TO_SI, JOINTS, SENSOR_VALUES, WIRE_TO_SI, Percept
from ppomux.net.errors import PpomuxError, optional


class Frozen:
    """From a skill file, or from a skill's .npz export, which runs in its task's controller and is faster in batches.

    Set a robot's row of `commands`, and ask for its `targets` once for every percept.
    """

    def __init__(self, path: str | Path, count: int) -> None:
        self._path = Path(path).expanduser()
        command_size, state_size = self._load_graph() if self._path.suffix == ".onnx" else self._load_layers()
        self.commands, self._states = np.zeros((count, command_size)), np.zeros((count, state_size))
        self.done = np.zeros(count, bool)

    def start(self, ids: Any) -> None:
        self._states[ids], self.done[ids] = 0, False

    def targets(self, ids: np.ndarray, percept: Percept) -> np.ndarray:
        return self._step(ids, percept)

    def _load_layers(self) -> tuple[int, int]:
        try:
            with np.load(self._path) as file:
                self._layers = dict(file)
            metadata = json.loads(str(self._layers["metadata"]))
            task: Any = robot_task(metadata["env_id"])
            if not (task and issubclass(task, Skill)):
                raise PpomuxError(f"{self._path} is for {metadata['env_id']}, which is not a skill that is known here")
            self._controller = task(1, **_own_arguments(metadata)).tuned_controller()
            layers.act(self._layers, np.zeros((1, len(self._controller.mirror))))
        except OSError as error:
            raise PpomuxError(f"cannot read the skill {self._path}: {error.strerror}") from None
        except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile):
            raise PpomuxError(f"{self._path} is neither a skill file nor the .npz export of a skill") from None
        self.kp, self.kd, self._step = np.array(metadata["kp"]), np.array(metadata["kd"]), self._step_layers
        return self._controller.command_size, self._controller.state_size

    def _step_layers(self, ids: np.ndarray, percept: Percept) -> np.ndarray:
        controller, percept = self._controller, self._controller.part_of(percept)
        state = controller.sense(controller.unpack(self._states[ids]), percept, self.commands[ids])
        state, targets = controller.act(state, layers.act(self._layers, controller.observe(state, percept)))
        self._states[ids], self.done[ids] = controller.pack(state), controller.done(state)[:, 0]
        return targets

    def _load_graph(self) -> tuple[int, int]:
        runtime = optional("onnxruntime", "export")
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        try:
            self._session = runtime.InferenceSession(self._path.read_bytes(), options)
            self._feed = {entry.name: np.ones(entry.shape, np.float32) for entry in self._session.get_inputs()}
            (motors,) = self._session.run(["motors"], self._feed)[0]
            sizes = self._feed["command"].size, self._feed["state"].size
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise PpomuxError(f"cannot use {self._path} as a skill file: {' '.join(str(error).split())}") from None
        self.kp, self.kd, self._step = motors[:, 1].astype(float), motors[:, 2].astype(float), self._step_graph
        return sizes

    def _step_graph(self, ids: np.ndarray, percept: Percept) -> np.ndarray:
        percept = percept.sensed()
        inputs = {"sensors": percept.values[:, :SENSOR_VALUES] / WIRE_TO_SI, "command": self.commands[ids]}
        inputs |= {"state": self._states[ids]} | (
            {"ball": percept.ball / BALL_TO_SI[:3]} if "ball" in self._feed else {}
        )
        targets = np.empty((len(ids), JOINTS))
        for row, robot in enumerate(ids.tolist()):
            for name, rows in inputs.items():
                self._feed[name][0] = rows[row]
            motors, (self._states[robot],), (self.done[robot],) = self._session.run(None, self._feed)
            targets[row] = motors[0, :, 0]
        return np.radians(targets)


def _own_arguments(metadata: dict[str, Any]) -> dict[str, Any]:
    arguments = parse_pairs(metadata.get("env_kwargs", ()), "env_kwargs")
    return {name: value for name, value in arguments.items() if name != "max_episode_steps"}
