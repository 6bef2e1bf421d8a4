"""Reads a run's curves from its TensorBoard event files."""

import logging
from pathlib import Path
from typing import NamedTuple


class Point(NamedTuple):
    step: int
    value: float
    time: float


def read_curves(folder: Path) -> dict[str, list[Point]]:
    """Every scalar of a run, by tag, through all its resumptions."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator  # slow to import

    if not folder.is_dir():
        return {}
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it warns of every resumption
    events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
    curves = {
        tag: [Point(e.step, e.value, e.wall_time) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }
    return {tag: points for tag, points in curves.items() if points}
