"""The cores and the device that a run uses."""

import contextlib
import os
import socket

import psutil
import torch

from ppomux.algos.support import ranks
from ppomux.net.errors import PpomuxError
from ppomux.net.process import set_batch_scheduling, usable_cores

PARAMETERS_PER_THREAD = 100_000  # below this, a further thread costs an update more than it gives


def confine(cpus: int | None, exits: contextlib.ExitStack) -> None:
    """Keep this process, and the servers that it starts, on `cpus` cores, or on its rank's share of all."""
    if cpus is None and (ranks.local_size() == 1 or not hasattr(os, "sched_setaffinity")):
        return
    if not hasattr(os, "sched_setaffinity"):
        raise PpomuxError("--cpus needs Linux")
    allowed = sorted(os.sched_getaffinity(0))
    count = cpus or max(1, len(allowed) // ranks.local_size())
    if count > len(allowed):
        raise PpomuxError(f"--cpus {count} is more than the {len(allowed)} cores available")
    # A run claims a core by binding a name, which the kernel frees when the run ends. Further runs then go elsewhere,
    # and share a core only when all are taken.
    chosen: list[int] = []
    sharers = 0
    while len(chosen) < count:
        for core in allowed:
            if len(chosen) < count and core not in chosen and _claim(f"\0ppomux-core-{core}-{sharers}", exits):
                chosen.append(core)
        sharers += 1
    _set_affinity(chosen)
    exits.callback(_set_affinity, allowed)


def _claim(name: str, exits: contextlib.ExitStack) -> bool:
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(name)
    except OSError:
        claim.close()
        return False
    exits.enter_context(claim)
    return True


def _set_affinity(cores: list[int]) -> None:
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)


def make_way_for_servers(exits: contextlib.ExitStack) -> None:
    """While it collects, the trainer keeps to one thread, and does not push a server off a core."""
    set_batch_scheduling(0, True)
    exits.callback(set_batch_scheduling, 0, False)
    exits.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(1)


def update_threads(agent: torch.nn.Module) -> int:
    parameters = sum(parameter.numel() for parameter in agent.parameters())
    return min(usable_cores(), 1 + parameters // PARAMETERS_PER_THREAD)


def choose_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise PpomuxError(f"unknown --device {name!r}: choose cpu, cuda or cuda:N")
    if device.type == "cuda":
        index = ranks.local_rank() if device.index is None else device.index
        if index >= torch.cuda.device_count():
            raise PpomuxError(f"--device {name} needs GPU {index}, and torch finds {torch.cuda.device_count()} GPUs")
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
    return device
