"""Reasons to stop early, which are signals, failures and the memory limit, and the ranks' agreement on them."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

from ppomux.algos.support import ranks
from ppomux.net.errors import PpomuxError
from ppomux.net.process import tree_memory

MEMORY_MARGIN = 0.9  # memory is only sampled, so stop at this share of the limit
GRACE = 2.0  # seconds from a second signal to interrupting the run, and three times that to ending it unsaved


class Stop(BaseException):
    """End the run in good order. The message says why. Like Ctrl-C, it passes through `except Exception`."""


class Watch:
    """Signal handlers only take note, and `check` raises at a point where the weights are whole.

    A user's task or teacher may hang, and never get there. So a second signal has a thread interrupt it.
    """

    def __init__(self, memory_limit: int | None) -> None:
        self.signal: int | None = None
        self.ending = False  # the run is saving and closing, which must not be interrupted
        self._save_requested = False
        self._reason: BaseException | None = None  # why this rank wants to stop
        self._memory_limit = memory_limit
        self._next_sample = 0.0
        self._torchrun = os.getppid() if ranks.job_id() else None
        self._overdue, self._closed, self._exits = False, threading.Event(), contextlib.ExitStack()
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # leave nohup alone
                    self._exits.callback(signal.signal, number, signal.signal(number, self._note))
            signals, wakeup = os.pipe()  # Python writes to it even while the main thread is stuck in native code
            os.set_blocking(wakeup, False)
            self._exits.callback(os.close, wakeup)
            self._exits.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wakeup))
            threading.Thread(target=self._insist, args=[signals], daemon=True).start()

    def check(self) -> None:
        if self.signal is not None:
            raise Stop(f"Stopped by {signal.Signals(self.signal).name}")
        if self._torchrun not in (None, os.getppid()):  # as after a SIGUSR1 that was meant for its ranks
            raise Stop("Stopped because torchrun has died")
        if self._memory_limit and (began := time.monotonic()) >= self._next_sample:
            used = tree_memory(os.getpid())
            self._next_sample = began + max(0.25, 20 * (time.monotonic() - began))  # at most 5% of the time
            if used > MEMORY_MARGIN * self._memory_limit:
                raise PpomuxError(
                    f"the run uses {used >> 20} MiB, near its --memory-limit of {self._memory_limit >> 20} MiB"
                )

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Hold back a reason to stop until `agree`, where the other ranks can hear of it."""
        try:
            yield
        except (Stop, PpomuxError) as reason:
            self._reason = self._reason or reason

    def agree(self) -> None:
        """Stop if any rank has a reason to. Pass any rank's request for a save on to rank 0."""
        passed_on = ranks.rank() > 0 and self.take_save_request()
        reasons, requests = zip(*ranks.gather((self._reason, passed_on)), strict=True)
        if ranks.rank() == 0 and any(requests):
            self._save_requested = True
        if any(reasons):
            raise max(filter(None, reasons), key=lambda reason: isinstance(reason, PpomuxError))

    def take_save_request(self) -> bool:
        requested, self._save_requested = self._save_requested, False
        return requested

    def close(self) -> None:
        self._closed.set()
        self._exits.close()

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGUSR1:
            self._save_requested = True
            return
        self.signal = number
        if self._overdue:
            self._overdue = False
            self.check()

    def _insist(self, signals: int) -> None:
        """torchrun and `timeout` pass one signal on twice, so even a second one leaves the run a moment to stop."""
        with open(signals, "rb", buffering=0) as pipe:
            stops = (byte[0] for byte in iter(lambda: pipe.read(1), b"") if byte[0] in (signal.SIGINT, signal.SIGTERM))
            if next(stops, None) and (number := next(stops, None)) and not self._closed.wait(GRACE):
                self._overdue = not self.ending
                signal.pthread_kill(threading.main_thread().ident or 0, number)
                if not self._closed.wait(3 * GRACE) and not self.ending:
                    os._exit(128 + number)
            pipe.read()
