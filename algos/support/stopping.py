"""Reasons to stop early: signals, and the memory limit."""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any

from ppomux.net.errors import PpomuxError
from ppomux.net.process import tree_memory

MEMORY_MARGIN = 0.9  # memory is only sampled, so stop at this share of the limit


class Stop(Exception):
    """End the run in good order. The message says why."""


class Watch:
    """Signal handlers only take note, and `check` raises at a point where the weights are whole."""

    def __init__(self, memory_limit: int | None) -> None:
        self.save_requested = False
        self._signal: int | None = None
        self._memory_limit = memory_limit
        self._next_sample = 0.0
        self._previous: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # leave nohup alone
                    self._previous[number] = signal.signal(number, self._note)

    def check(self) -> None:
        if self._signal is not None:
            raise Stop(f"Stopped by {signal.Signals(self._signal).name}")
        if self._memory_limit and (began := time.monotonic()) >= self._next_sample:
            used = tree_memory(os.getpid())
            self._next_sample = began + max(0.25, 20 * (time.monotonic() - began))  # at most 5% of the time
            if used > MEMORY_MARGIN * self._memory_limit:
                raise PpomuxError(
                    f"the run uses {used >> 20} MiB, near its --memory-limit of {self._memory_limit >> 20} MiB"
                )

    def close(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGUSR1:
            self.save_requested = True
        else:
            self._signal = number
