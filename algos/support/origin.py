"""Which file trained a run, so that no other file's network or loss is put in its place."""

import copy
import hashlib
import importlib
import importlib.util
import linecache
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box

from ppomux.algos.support.actions import NO_BOUND
from ppomux.algos.support.agent import decide
from ppomux.algos.support.console import warn
from ppomux.envs.batches import assemble, choices, leaves
from ppomux.net.errors import PpomuxError

STOCK = ("ppo_continuous", "ppo_hybrid", "ppo_recurrent", "imitate")
PROBES = 16  # rows of a signature


def agent_of(algorithm: str) -> str:
    """The algorithm whose agent this one trains."""
    return "ppo_continuous" if algorithm == "imitate" else algorithm


def identify(file: str, algorithm: str) -> dict[str, Any]:
    """A file is stock if its text is that of the installed one. That is judged once, so an upgrade changes nothing."""
    linecache.checkcache(file)
    text = "".join(linecache.getlines(file))  # which also knows a notebook's cells
    installed = Path(__file__).parent.parent / f"{algorithm}.py"
    stock = algorithm in STOCK and text == installed.read_text(encoding="utf-8")
    return {"file": Path(file).name, "sha256": hashlib.sha256(text.encode()).hexdigest(), "stock": stock}


def other_algorithm(path: Path, saved: Mapping[str, Any], other: str) -> PpomuxError:
    if saved["origin"]["stock"]:
        return PpomuxError(
            f"{path} was trained by algos/{saved['algorithm']}.py, not {other}: "
            f"use that file, or --algorithm {saved['algorithm']}"
        )
    return PpomuxError(
        f"{path} was trained by {saved['origin']['file']}, a changed or own algorithm file, not by {other}: "
        "name that file with --algorithm FILE.py (the run folder's source/ has a copy)"
    )


def check_resumption(path: Path, saved: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
    """A run goes on under its own file, which its owner may have edited or renamed since, but not both."""
    theirs = saved["origin"]
    if theirs["sha256"] == ours["sha256"] or (theirs["stock"] and ours["stock"]):
        return
    if theirs["stock"] or ours["stock"] or theirs["file"] != ours["file"]:
        raise other_algorithm(path, saved, f"{'the stock ' if ours['stock'] else 'this '}{ours['file']}")
    warn(f"{ours['file']} has changed since it last trained this run")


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
    exec(compile(path.read_bytes(), path, "exec"), vars(module))  # not the loader, which leaves a __pycache__
    if missing := [name for name in ("Args", "Agent", "main") if not hasattr(module, name)]:
        raise PpomuxError(f"{name_or_file} is not an algorithm file: it has no {missing[0]}")
    return module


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


def same_signature(ours: list[list[float]], saved: Mapping[str, Any]) -> bool:
    """One row may differ: rounding can tip a discrete choice. Format 1 has no signature to differ from."""
    if (theirs := saved["signature"]) is None:
        return True
    return np.shape(ours) == np.shape(theirs) and np.isclose(ours, theirs, 1e-3, 1e-3).all(1).sum() >= PROBES - 1


def probes(space: gym.Space) -> Any:
    """A fixed batch of observations from all over a space."""
    rng = np.random.RandomState(0)  # whose stream NumPy never changes
    return assemble(space, [_probes(leaf, rng) for leaf in leaves(space)])


def _probes(leaf: Any, rng: np.random.RandomState) -> np.ndarray:
    if isinstance(leaf, Box):
        low, high = leaf.low.astype(float), leaf.high.astype(float)
        low = np.where(np.abs(low) < NO_BOUND, low, np.minimum(high, 1) - 2)
        high = np.where(np.abs(high) < NO_BOUND, high, low + 2)
    else:
        counts, low = (part.reshape(leaf.shape) for part in choices(leaf))
        high = low + counts - 1
    values = low + (high - low) * rng.random_sample((PROBES, *leaf.shape))
    return (values if leaf.dtype.kind == "f" else values.round()).astype(leaf.dtype)
