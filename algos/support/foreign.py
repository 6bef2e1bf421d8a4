"""Policies that were not trained here: an ONNX file, a Python function, or a baseline."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from ppomux.algos.support.actions import NO_BOUND, ActionLayout
from ppomux.algos.support.spaces import FlatInputs, HybridInputs, action_mask, flat_size
from ppomux.algos.support.wiring import FORMAT_1, Wiring
from ppomux.envs.opposed import Policy
from ppomux.envs.registry import import_users_module
from ppomux.net.errors import PpomuxError, optional

Teacher = Callable[[np.ndarray], np.ndarray]  # flat observations → flat actions, a row each
_TYPES = {"tensor(float)": "f4", "tensor(double)": "f8", "tensor(float16)": "f2"}


def is_onnx(name: str | None) -> bool:
    return str(name).lower().endswith(".onnx")


class Graph:
    """An ONNX policy: any with one input, whose first output is the action, or one of our plain exports."""

    def __init__(self, path: str) -> None:
        runtime = optional("onnxruntime", "export")
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        if not Path(path).is_file():
            raise PpomuxError(f"cannot read {path}: there is no such file")
        try:
            self._session = runtime.InferenceSession(path, options)
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise PpomuxError(f"cannot use {path} as an ONNX model: {one_line(error)}") from None
        self.path, self.inputs = path, {entry.name: entry for entry in self._session.get_inputs()}
        if "sensors" in self.inputs and "command" in self.inputs:
            raise PpomuxError(f"{path} is a skill file, which holds its controller too: export the run without --skill")
        ours = self.inputs.keys() <= {"obs", "image", "action_mask", "objective", "state"}
        if not self.inputs or (len(self.inputs) > 1 and not ours):
            raise PpomuxError(f"{path} must take one input, the observation, but takes {', '.join(self.inputs)}")
        self.metadata: dict[str, Any] = {}
        for key, text in self._session.get_modelmeta().custom_metadata_map.items():
            with contextlib.suppress(ValueError):
                self.metadata[key] = json.loads(text)

    def run(self, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        """The outputs for a batch, even from a graph that was exported for one row, or without a batch."""
        first, count = next(iter(self.inputs.values())), len(next(iter(feed.values())))
        try:
            if not first.shape or not isinstance(first.shape[0], int):
                return self._session.run(None, feed)
            rows = [{name: x[n].reshape(self.inputs[name].shape) for name, x in feed.items()} for n in range(count)]
            outputs = zip(*(self._session.run(None, row) for row in rows), strict=True)
            return [np.stack(parts).reshape(count, -1) for parts in outputs]
        except Exception as error:
            raise PpomuxError(f"{self.path} failed: {one_line(error)}") from None

    def flat_feed(self, obs: np.ndarray) -> dict[str, np.ndarray]:
        name, entry = next(iter(self.inputs.items()))
        shape = entry.shape[1:] if len(entry.shape) > 1 else entry.shape
        if shape and all(isinstance(size, int) for size in shape):
            if np.prod(shape) != obs.shape[1]:
                raise PpomuxError(f"{self.path} takes {np.prod(shape)} values, but the env observes {obs.shape[1]}")
            obs = obs.reshape(len(obs), *shape)
        return {name: obs.astype(_TYPES.get(entry.type, "u1"), copy=False)}


class GraphPolicy:
    """A graph as a policy to evaluate. Like a trained agent, it keeps a memory for each env."""

    def __init__(self, graph: Graph, observation_space: gym.Space, action_space: gym.Space) -> None:
        self._graph, self._actions = graph, ActionLayout(action_space)
        appended = 0 if "objective" in graph.inputs else graph.metadata.get("objectives_in_obs", 0)
        agents = len(graph.metadata.get("agents_in_obs", ()))
        self._flat = FlatInputs(observation_space, Wiring(objectives=appended, agents=agents, measured_pictures=False))
        objectives = len(graph.metadata.get("objectives") or "1") if "objective" in graph.inputs else 1
        self._reader = HybridInputs(observation_space, self._actions, objectives, Wiring(agents=agents), np.float64)
        if "image" in graph.inputs and tuple(graph.inputs["image"].shape[1:]) != self._reader.image_shape:
            self._reader = HybridInputs(observation_space, self._actions, objectives, FORMAT_1)
        self._states: dict[int, np.ndarray] = {}

    def __call__(self, observations: Any, info: dict[str, Any]) -> Any:
        graph, ids = self._graph, info["env_id"].tolist()
        feed = {name: rows for name, rows in self._reader.read(observations, info).items() if name in graph.inputs}
        if "image" not in graph.inputs:
            feed |= graph.flat_feed(self._flat.read(observations, info))
        elif "obs" in feed:
            feed |= graph.flat_feed(feed["obs"])
        if remembers := "state" in graph.inputs and len(graph.inputs) > 1:
            blank = np.zeros(graph.inputs["state"].shape[1], np.float32)
            self._states |= dict.fromkeys(info["env_id"][info["episode_start"]].tolist(), blank)
            feed["state"] = np.stack([self._states[env] for env in ids])
        outputs = graph.run(feed)
        if remembers:
            self._states.update(zip(ids, outputs[1], strict=True))
        return self._actions.for_env(_as_actions(graph.path, outputs[0], len(ids), self._actions.size))


def load_teacher(name: str, observation_space: gym.Space, actions: ActionLayout) -> Teacher:
    """From FILE.onnx or module:function. It is tried at once, so that one of the wrong shape costs no training."""
    if is_onnx(name):
        graph = Graph(name)
        if len(graph.inputs) > 1:
            raise PpomuxError(f"a teacher must take only the observation, but {name} takes {', '.join(graph.inputs)}")

        def ask(obs: np.ndarray) -> Any:
            return graph.run(graph.flat_feed(obs))[0]
    else:
        function, shape = (
            load_function(name, "teacher"),
            observation_space.shape if isinstance(observation_space, gym.spaces.Box) else None,
        )

        def ask(obs: np.ndarray) -> Any:
            try:
                return function(obs.reshape(len(obs), *shape or [-1]).astype(np.float32))
            except Exception as error:
                raise PpomuxError(
                    f"{name} failed on {len(obs)} observations of {obs.shape[1]} values: {one_line(error)}"
                ) from None

    size = flat_size(observation_space)

    def teacher(obs: np.ndarray) -> np.ndarray:
        own = obs[:, :size]  # without the objective that may follow
        return _as_actions(name, ask(own), len(obs), actions.size)

    teacher(np.zeros((3, size)))
    return teacher


def baseline(action_space: gym.Space, seed: int, *, random: bool = True) -> Policy:
    """Uniformly random legal actions (from -1 to 1 where there is no bound), or the legal ones closest to zero."""
    layout, rng = ActionLayout(action_space), np.random.default_rng(seed)
    low = np.where(np.abs(layout.low) < NO_BOUND, layout.low, np.minimum(layout.high, 1) - 2) - layout.whole / 2
    high = np.where(np.abs(layout.high) < NO_BOUND, layout.high, low + 2) + layout.whole / 2
    values = [start + np.arange(count) for start, count in zip(layout.starts, layout.options, strict=True)]

    def policy(observations: Any, info: dict[str, Any]) -> Any:
        count = len(info["env_id"])
        legal = action_mask(info, count, layout)
        columns, at = [], 0
        for choice in values:
            scores = rng.random((count, len(choice))) if random else np.tile(-np.abs(choice), (count, 1))
            columns.append(choice[np.where(legal[:, at : at + len(choice)], scores, -np.inf).argmax(1), None])
            at += len(choice)
        return layout.for_env(np.hstack([*columns, rng.uniform(low, high, (count, len(low))) * random]))

    return policy


def load_function(name: str, role: str) -> Callable:
    module, _, attribute = name.partition(":")
    if not attribute.isidentifier() or not all(map(str.isidentifier, module.split("."))) or module.endswith(".py"):
        raise PpomuxError(f"the {role} {name!r} is neither FILE.onnx nor module:function")
    try:
        function = getattr(import_users_module(module), attribute, None)
    except ModuleNotFoundError as error:
        raise PpomuxError(f"unknown {role} {name}: there is no module named {error.name!r}") from None
    if not callable(function):
        raise PpomuxError(f"unknown {role} {name}: {module} has no function {attribute}")
    return function


def _as_actions(name: str, result: Any, count: int, size: int) -> np.ndarray:
    try:
        rows = np.asarray(result.detach() if hasattr(result, "detach") else result, np.float32)
    except (TypeError, ValueError):
        raise PpomuxError(f"{name} must give one array of actions, but gave a {type(result).__name__}") from None
    if rows.shape[:1] != (count,) or rows.size != count * size:
        raise PpomuxError(f"{name} gave actions of shape {rows.shape} for {count} observations, not {(count, size)}")
    if not np.isfinite(rows).all():
        raise PpomuxError(f"{name} gave NaN or infinity as an action")
    return rows.reshape(count, size)


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
