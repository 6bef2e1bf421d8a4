"""A server process that listens on a free loopback port and never outlives its parent."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

import psutil

from ppomux.net.address import LOOPBACK, Address, listen

_LISTENER_VARIABLE = "PPOMUX_LISTENER_FD"
# Waits on a pipe that only the parent holds, so it also fires when the parent gets SIGKILL or the server is frozen.
_WATCHDOG = 'trap "" HUP INT TERM; read _; kill -s KILL -- "-$0"'


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def environment() -> dict[str, str]:
    """For a Python child that is to import what we can import."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def set_batch_scheduling(pid: int, batch: bool) -> None:
    """Tell Linux that a process which wakes up need not take a core at once.

    Otherwise a client and a server on one core interrupt each other at every message, and both run with cold caches.
    """
    if hasattr(os, "SCHED_BATCH"):
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(pid) in (os.SCHED_OTHER, os.SCHED_BATCH):
                os.sched_setscheduler(pid, os.SCHED_BATCH if batch else os.SCHED_OTHER, os.sched_param(0))


def tree_memory(pid: int) -> int:
    """Bytes held by a process and its descendants. Where the system reports PSS, shared pages count once."""
    total = 0
    for process in _tree(pid):
        with contextlib.suppress(psutil.Error):
            # Only Linux has PSS, and macOS refuses the full figures of any process but the caller.
            memory = process.memory_full_info() if psutil.LINUX else process.memory_info()
            total += getattr(memory, "pss", memory.rss)
    return total


def _tree(pid: int) -> list[psutil.Process]:
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def inherited_listener() -> socket.socket:
    """In a process that `ServerProcess` started: the socket to accept connections on."""
    listener = socket.socket(fileno=int(os.environ.pop(_LISTENER_VARIABLE)))
    listener.set_inheritable(False)
    return listener


class ServerProcess:
    """Runs `python -m MODULE ARGUMENTS...` in a process group of its own, with its output in `log`, and
    `given` as its standard input.

    The parent opens the listening socket and hands it down. So no two servers race for a port, and clients can
    connect before the server has finished its imports.
    """

    def __init__(self, command: Sequence[str], log: Path, given: bytes = b"") -> None:
        self._log, self._given = log.open("a+b"), given  # open for good, since its folder may be moved
        weakref.finalize(self, self._log.close)
        self.address = Address(LOOPBACK, 0)
        self._command = [sys.executable, "-P", "-u", "-m", *command]
        self._processes: list[subprocess.Popen[bytes]] = []  # the server, then its watchdog
        self._descendants: list[psutil.Process] = []

    @property
    def pid(self) -> int:
        return self._processes[0].pid

    def start(self) -> None:
        """Start the server, or replace the one that runs."""
        self.stop()
        with listen(Address(LOOPBACK, 0)) as listener, tempfile.TemporaryFile() as given:
            log = self._log
            given.write(self._given)
            given.seek(0)
            self.address = Address(*listener.getsockname())
            variables = environment() | {
                _LISTENER_VARIABLE: str(listener.fileno()),
                "OMP_NUM_THREADS": "1",
                "OPENBLAS_NUM_THREADS": "1",
            }
            server = subprocess.Popen(
                self._command,
                stdin=given,
                stdout=log,
                stderr=log,
                env=variables,
                pass_fds=[listener.fileno()],
                process_group=0,
            )
            self._processes = [server]
            watchdog = ["/bin/sh", "-c", _WATCHDOG, str(server.pid)]
            self._processes.append(
                subprocess.Popen(watchdog, stdin=subprocess.PIPE, stdout=log, stderr=log, process_group=0)
            )
        set_batch_scheduling(server.pid, True)

    def exit_reason(self) -> str | None:
        """How the server ended, or None while it runs."""
        code = self._processes[0].poll()
        if code is None:
            return None
        return f"exited with status {code}" if code >= 0 else f"died ({signal.strsignal(-code)})"

    def last_lines(self, count: int = 12) -> str:
        tail = os.pread(self._log.fileno(), 4096, max(0, os.fstat(self._log.fileno()).st_size - 4096))
        return "\n".join(tail.decode(errors="replace").splitlines()[-count:])

    def ask_to_stop(self) -> None:
        """Send SIGTERM, so that the server can close its simulators before `stop`."""
        if self._processes and self.exit_reason() is None:
            self._descendants = _tree(self.pid)
            self._processes[0].terminate()

    def stop(self, grace: float = 0.0) -> bool:
        """Give the server `grace` seconds to exit, then kill it and whatever it started. Return whether it exited."""
        if not self._processes:
            return True
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._processes[0].wait(grace)
        if not (exited := self.exit_reason() is not None):
            self._descendants += _tree(self.pid)
        with contextlib.suppress(OSError):
            os.killpg(self.pid, signal.SIGKILL)
        for descendant in self._descendants:  # some may have left the group
            with contextlib.suppress(psutil.Error):
                descendant.kill()
        for process in self._processes:
            with process:  # closes its pipe and reaps it
                process.kill()
        self._processes, self._descendants = [], []
        return exited
