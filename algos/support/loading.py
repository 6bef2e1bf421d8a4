"""From a checkpoint to its agent."""

import os
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ppomux.algos.support import checkpoint, origin
from ppomux.algos.support.agent import Agent
from ppomux.algos.support.settings import from_values
from ppomux.net.errors import PpomuxError


def algorithm_of(saved: checkpoint.Checkpoint, path: Path, named: str | os.PathLike | None) -> ModuleType:
    """The algorithm that the user has named, or else the stock one that trained the checkpoint."""
    if named is None and not (saved["origin"]["stock"] and saved["algorithm"] in origin.STOCK):
        raise origin.other_algorithm(path, saved | {"origin": saved["origin"] | {"stock": False}}, "a stock one")
    return origin.load_algorithm(saved["algorithm"] if named is None else named)


def load_agent(saved: checkpoint.Checkpoint, path: Path, algorithm: str | os.PathLike | None = None) -> Agent:
    """The checkpoint's agent, on the CPU."""
    module, spaces = algorithm_of(saved, path, algorithm), checkpoint.spaces(saved)
    with torch.random.fork_rng(devices=[]):  # its first weights must not use up the caller's random numbers
        agent: Any = module.Agent(*spaces, saved["description"], from_values(module.Args, saved["args"]))
    signature = origin.signature(agent, spaces[0])
    checkpoint.restore_weights(agent, saved)
    if not origin.same_signature(signature, saved):
        raise checkpoint.another_network(path, saved)
    return agent.eval()


def provenance(saved: checkpoint.Checkpoint, path: Path) -> str:
    """Which weights these are, and whether their run has gone on since."""
    text, last = f"{path}, step {saved['step']:,}", path.with_name("last.pt")
    if path.name == "best.pt" and last.exists():
        try:
            if (step := checkpoint.load(last)["step"]) != saved["step"]:
                text += f" (the best evaluated; {last} is at step {step:,})"
        except PpomuxError:
            pass
    return text
