"""Progress on the console: a bar on a terminal, plain lines anywhere else."""

import contextlib
import sys
import time

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from ppomux.algos.support.console import say

LINE_SECONDS = 10.0


class Progress:
    def __init__(self, step: int, total: int) -> None:
        self._total = total
        self._next_line = 0.0
        self._exits = contextlib.ExitStack()
        self._bar = None
        if sys.stdout.isatty():
            tqdm.monitor_interval = 0  # no helper thread
            layout = "{percentage:3.0f}%|{bar}| {desc}"
            bar = tqdm(total=total, initial=step, file=sys.stdout, bar_format=layout, dynamic_ncols=True)
            self._bar = self._exits.enter_context(bar)
            self._exits.enter_context(logging_redirect_tqdm())

    def show(self, step: int, scalars: dict[str, float]) -> None:
        speed = scalars["charts/SPS"]
        parts = [f"step {step:,}", f"{speed:,.0f} steps/s"]
        if "charts/return_last_100" in scalars:
            parts += [
                f"return {scalars['charts/return_last_100']:.1f}",
                f"length {scalars['charts/length_last_100']:.0f}",
            ]
        text = "  ".join([*parts, f"{tqdm.format_interval(max(0, self._total - step) / speed)} left"])
        if self._bar is not None:
            self._bar.n = min(step, self._total)
            self._bar.set_description_str(text)
        elif time.monotonic() >= self._next_line or step >= self._total:
            self._next_line = time.monotonic() + LINE_SECONDS
            say(text)

    def close(self) -> None:
        self._exits.close()
