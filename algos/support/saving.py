"""What goes into a run's checkpoints, and when one is due by the clock."""

import time
from collections.abc import Callable

from ppomux.algos.support import checkpoint
from ppomux.algos.support.console import say
from ppomux.algos.support.folder import RunFolder

SAVE_SECONDS = 30.0  # between saves of last.pt: the most that a SIGKILL can cost, besides the iteration under way


class Saver:
    def __init__(self, folder: RunFolder, contents: Callable[[], checkpoint.Checkpoint]) -> None:
        """`contents` gives all of a checkpoint but `best_return`, as it is at that moment."""
        self._folder, self._contents = folder, contents
        self.best_return = folder.best_return()
        self._saved_at = time.monotonic()

    def save(self, *, best: bool = False, numbered: bool = False, announce: str | None = None) -> None:
        """Write `last.pt`, and the other copies that are asked for. `announce` begins a line that says so."""
        contents: checkpoint.Checkpoint = self._contents() | {"best_return": self.best_return}
        self._saved_at = time.monotonic()
        self._folder.save(checkpoint.serialize(contents), best=best, numbered=contents["step"] if numbered else None)
        if announce is not None:
            say(f"{announce}Saved {self._folder.path / 'last.pt'} at step {contents['step']:,}.")

    def save_if_stale(self) -> None:
        if time.monotonic() - self._saved_at > SAVE_SECONDS:
            self.save()

    def save_evaluated(self, mean_return: float) -> bool:
        """Save, also as `best.pt` if this is the best return so far. Return whether it is."""
        best = self.best_return is None or mean_return >= self.best_return
        self.best_return = mean_return if best else self.best_return
        self.save(best=best)
        return best
