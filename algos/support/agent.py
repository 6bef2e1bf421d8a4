"""An algorithm's `Agent` from outside: what the commands may ask of it, how it is loaded, and how it is told apart.

A run must not get another file's loss or network. Its `origin` names the file, which settles the loss. Its `signature`
holds what the network computes, which also catches a file that was edited after the run.
"""

import copy
import hashlib
import importlib
import importlib.util
import inspect
import linecache
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol, runtime_checkable

import cloudpickle
import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from ppomux.algos.support import checkpoint, flags
from ppomux.algos.support.actions import ActionLayout, Bounds
from ppomux.algos.support.checkpoint import Checkpoint
from ppomux.algos.support.log import warn
from ppomux.algos.support.spaces import PROBES, probes
from ppomux.algos.support.wiring import Wiring
from ppomux.net.errors import PpomuxError

STOCK = ("ppo_continuous", "ppo_hybrid", "ppo_recurrent", "imitate")


class Agent(Protocol):
    """A torch module, made as `Agent(observation_space, action_space, description, args)`."""

    actions: ActionLayout

    def inputs(self, observations: Any, info: dict[str, Any]) -> dict[str, np.ndarray]:
        """The arguments of `forward`, from a batch of the env's observations. An export has them as its inputs."""

    def __call__(self, **inputs: Tensor) -> Any:
        """`forward`: a row of legal actions for each row of inputs, without noise unless `noisy=True`."""

    def parameters(self) -> Iterator[nn.Parameter]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> Any: ...


@runtime_checkable
class Remembers(Protocol):
    """An agent with memory. Its `forward` also takes `state`, and returns the actions and the next state."""

    def initial_state(self, count: int) -> Tensor:
        """The state at an episode's start, [count, k]."""


class Scaler(Protocol):
    mean: Tensor
    limit: float


class Stacked(Protocol):
    """An agent whose `forward` is these three in turn. It can be exported as plain arrays."""

    obs_normalizer: Scaler
    actor: nn.Sequential
    bounds: Bounds


def decide(agent: Agent, inputs: Mapping[str, Tensor], state: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """One noiseless step of any agent: its actions, and its next state if it has memory."""
    if not isinstance(agent, Remembers):
        return agent(**inputs), None
    return agent(**inputs, state=agent.initial_state(len(next(iter(inputs.values())))) if state is None else state)


class AgentPolicy:
    """An agent as a function from a batch of observations and its info to the env's actions.

    It keeps a memory for each `info["env_id"]`, and clears it where `info["episode_start"]` is true.
    """

    def __init__(self, agent: Any, *, sample: bool = False) -> None:
        if sample and "noisy" not in inspect.signature(agent.forward).parameters:
            raise PpomuxError("--sample needs an algorithm file whose Agent.forward takes noisy=True")
        self._how = {"noisy": True} if sample else {}
        self._agent, self._device = agent, next(agent.parameters()).device
        self._blank = agent.initial_state(1)[0] if isinstance(agent, Remembers) else None
        self._states: dict[int, Tensor] = {}

    @torch.inference_mode()
    def __call__(self, observations: Any, info: dict[str, Any]) -> Any:
        rows = self._agent.inputs(observations, info)
        inputs = {name: torch.from_numpy(np.require(array, requirements=("C", "W"))) for name, array in rows.items()}
        inputs = {name: tensor.to(self._device) for name, tensor in inputs.items()}
        if self._blank is None:
            actions = self._agent(**inputs, **self._how)
        else:
            ids = info["env_id"].tolist()
            self.forget(info["env_id"][info["episode_start"]].tolist())
            state = torch.stack([self._states.get(env, self._blank) for env in ids])
            actions, state = self._agent(**inputs, state=state, **self._how)
            self._states.update(zip(ids, state, strict=True))
        return self._agent.actions.for_env(actions.cpu().numpy())

    def forget(self, ids: list[int] | None = None) -> None:
        for env in list(self._states) if ids is None else ids:
            self._states.pop(env, None)


def load_algorithm(name_or_file: str | os.PathLike) -> ModuleType:
    """Import a stock algorithm by its name, or any by its file. Only the user's own word leads to a file."""
    if name_or_file in STOCK:
        return importlib.import_module(f"ppomux.algos.{name_or_file}")
    path = Path(name_or_file).expanduser().resolve()
    spec = importlib.util.spec_from_file_location(f"ppomux_algorithm_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise PpomuxError(f"--algorithm takes a .py file or one of {', '.join(STOCK)}, and {name_or_file} is neither")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for its neighbours, as when it runs as a script
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    cloudpickle.register_pickle_by_value(module)  # for an env that it defines, which no server could import
    exec(compile(path.read_bytes(), path, "exec"), vars(module))  # not the loader, which leaves a __pycache__
    if missing := [name for name in ("Args", "Agent", "main") if not hasattr(module, name)]:
        raise PpomuxError(f"{name_or_file} is not an algorithm file: it has no {missing[0]}")
    return module


def algorithm_of(saved: Checkpoint, named: str | os.PathLike | None) -> ModuleType:
    """The algorithm that the user has named, or else the stock one that trained the checkpoint."""
    if named is None and not (saved["origin"]["stock"] and saved["algorithm"] in STOCK):
        raise other_algorithm(saved | {"origin": saved["origin"] | {"stock": False}}, "a stock one")
    return load_algorithm(saved["algorithm"] if named is None else named)


def owner(algorithm: str) -> str:
    """The algorithm whose `Agent` this one trains."""
    return "ppo_continuous" if algorithm == "imitate" else algorithm


def load_agent(saved: Checkpoint, algorithm: str | os.PathLike | None = None) -> Agent:
    """The checkpoint's agent, on the CPU."""
    module, spaces = algorithm_of(saved, algorithm), checkpoint.spaces(saved)
    known = {name: value for name, value in saved["args"].items() if name in flags.declared(module.Args)}
    with torch.random.fork_rng(devices=[]):  # its first weights must not use up the caller's random numbers
        agent = module.Agent(*spaces, saved["description"], module.Args(**flags.converted(module.Args, known)))
    ours = signature(agent, spaces[0])
    restore_weights(agent, saved)
    check_signature(ours, saved)
    return agent.eval()


def restore_weights(agent: Any, saved: Checkpoint, but: Sequence[str] = ()) -> None:
    """Load all weights, except those with a word of `but` in their name."""
    ours = agent.state_dict()
    if saved["format_version"] == 1:  # it has no inputs for the critic alone, and so nothing that scales them
        but = [*but, "critic_normalizer"]
    if not Wiring.of(saved["description"]).measured_pictures:  # such runs go on scaling pictures by their bounds
        but = [*but, "pixel_normalizer"]
    theirs = {n: t for n, t in _for_todays_normalizer(saved["agent"], ours).items() if not any(w in n for w in but)}
    theirs |= {name: tensor for name, tensor in ours.items() if any(word in name for word in but)}
    for name in ours | theirs:
        there, here = (tuple(state[name].shape) if name in state else "absent" for state in (theirs, ours))
        if there != here:
            hidden = " ".join(map(str, saved["args"].get("hidden", ())))
            raise PpomuxError(
                f"the checkpoint's network (--hidden {hidden}) has another shape: "
                f"{name} is {there} there and {here} here"
            )
    agent.load_state_dict(theirs)


def _for_todays_normalizer(theirs: dict[str, Tensor], ours: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert weights that were trained with the float32 normaliser, so that they give the same actions and values.

    That one added 1e-8 to every variance, and its critics estimated the return itself, not its distance from the mean.
    """
    kinds = [getattr(state.get("return_normalizer.var"), "dtype", None) for state in (theirs, ours)]
    if kinds != [torch.float32, torch.float64]:
        return theirs
    new = {name: t.double() + 1e-8 if name.endswith("normalizer.var") else t for name, t in theirs.items()}
    shift = new["return_normalizer.mean"] / new["return_normalizer.var"].sqrt()
    last_biases = {name.partition("critic.")[0]: name for name in new if "critic." in name and name.endswith(".bias")}
    return new | {name: new[name] - shift.float() for name in last_biases.values()}


def origin(file: str, algorithm: str) -> dict[str, Any]:
    """A file is stock if its text is that of the installed one. That is judged once, so an upgrade changes nothing."""
    linecache.checkcache(file)
    text = "".join(linecache.getlines(file))  # which also knows a notebook's cells
    installed = Path(__file__).parent.parent / f"{algorithm}.py"
    stock = algorithm in STOCK and text == installed.read_text(encoding="utf-8")
    return {"file": Path(file).name, "sha256": hashlib.sha256(text.encode()).hexdigest(), "stock": stock}


def other_algorithm(saved: Checkpoint, other: str) -> PpomuxError:
    if saved["origin"]["stock"]:
        return PpomuxError(
            f"{saved['path']} was trained by algos/{saved['algorithm']}.py, not {other}: "
            f"use that file, or --algorithm {saved['algorithm']}"
        )
    return PpomuxError(
        f"{saved['path']} was trained by {saved['origin']['file']}, a changed or own algorithm file, not by {other}: "
        "name that file with --algorithm FILE.py (the run folder's source/ has a copy)"
    )


def check_origin(saved: Checkpoint, ours: Mapping[str, Any]) -> None:
    """A run goes on under its own file, which its owner may have edited or renamed since, but not both."""
    theirs = saved["origin"]
    if theirs["sha256"] == ours["sha256"] or (theirs["stock"] and ours["stock"]):
        return
    if theirs["stock"] or ours["stock"] or theirs["file"] != ours["file"]:
        raise other_algorithm(saved, f"{'the stock ' if ours['stock'] else 'this '}{ours['file']}")
    warn(f"{ours['file']} has changed since it last trained this run")


@torch.no_grad()
def signature(fresh_agent: Any, observation_space: gym.Space) -> list[list[float]]:
    """What a new agent computes from fixed weights and observations. Two networks of one shape differ in this."""
    agent = copy.deepcopy(fresh_agent).cpu().eval()
    for parameter in agent.parameters():
        values = np.random.RandomState(parameter.numel()).uniform(-2, 2, parameter.shape)
        parameter.copy_(torch.from_numpy(values / np.sqrt(max(1, np.prod(parameter.shape[1:])))))
    outputs: list[torch.Tensor] = []  # a discrete action alone would say too little
    for layer in agent.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda _, __, output: outputs.append(output))
    inputs = agent.inputs(probes(observation_space), {})
    actions, _ = decide(agent, {name: torch.from_numpy(rows) for name, rows in inputs.items()})
    return torch.cat([part.reshape(PROBES, -1)[:, :8] for part in (actions, *outputs[-1:])], dim=1).tolist()


def check_signature(ours: list[list[float]], saved: Checkpoint) -> None:
    """One row may differ, as rounding can tip a discrete choice. Format 1 has no signature to differ from."""
    if (theirs := saved["signature"]) is None:
        return
    if np.shape(ours) != np.shape(theirs) or np.isclose(ours, theirs, 1e-3, 1e-3).all(1).sum() < PROBES - 1:
        raise PpomuxError(
            f"the network that trained {saved['path']} has the shape of this one, but computes something else. Name "
            f"the {saved['origin']['file']} of that time with --algorithm FILE.py (the run folder's source/ has a copy)"
        )
