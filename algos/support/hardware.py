"""The cores and the device that a run uses."""

import contextlib
import os
import socket
import time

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


class UpdateThreads:
    """A context for updates, in which torch has as many threads as the network can use and as there are idle cores.

    Its threads spin while they wait for each other, so one that shares a core with another program stalls them all.
    """

    def __init__(self, agent: torch.nn.Module, fixed: int | None) -> None:
        parameters = sum(parameter.numel() for parameter in agent.parameters())
        self._useful = 1 if fixed else min(usable_cores(), 1 + parameters // PARAMETERS_PER_THREAD)
        self._count = fixed or 1

    def __enter__(self) -> None:
        torch.set_num_threads(self._count)
        if self._useful > 1:
            self._began = time.monotonic(), _seconds_of_others()

    def __exit__(self, *exception: object) -> None:
        torch.set_num_threads(1)
        if self._useful > 1:
            load = (_seconds_of_others() - self._began[1]) / (time.monotonic() - self._began[0])
            self._count = max(1, min(self._useful, int(usable_cores() - load + 0.7)))


def _seconds_of_others() -> float:
    """The CPU time that other processes have had on our cores."""
    cores = psutil.cpu_times(percpu=True)
    ours = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    return (
        sum(times.user + times.nice + times.system for n, times in enumerate(cores) if n in ours) - time.process_time()
    )


def choose_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise PpomuxError(f"unknown --device {name!r}: choose cpu, cuda or cuda:N")
    if device.type == "cuda":
        index = ranks.local_rank() if device.index is None else device.index
        if index >= (count := torch.cuda.device_count()):
            raise PpomuxError(f"--device {name} needs GPU {index}, and the number of GPUs that torch finds is {count}")
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
        if len(set(ranks.gather(str(torch.cuda.get_device_properties(device).uuid)))) < ranks.size():
            raise PpomuxError(f"--device {name} puts two ranks on one GPU, and NCCL needs a GPU for each")
    return device
