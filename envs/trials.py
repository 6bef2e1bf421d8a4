"""The standard that a task holds its policies to. `ppomux eval` plays the trials, and prints a row for each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Episode(NamedTuple):
    env: int
    total: float
    length: int
    metrics: dict[str, float]


class Trial(NamedTuple):
    name: str
    goal: str
    judge: Callable[[Sequence[Episode]], tuple[str, bool]]  # what was measured, in words, and whether that passes
    options: Mapping[str, Any] | None = None  # to reset its own episodes with; if None it judges the ordinary ones
    episodes: int = 1  # of its own


@dataclass(frozen=True)
class Trials:
    name: str  # the table's key in `ppomux eval --json`
    rows: Sequence[Trial]
    episodes: int = 100  # ordinary ones, unless --episodes says otherwise
    options: Mapping[str, Any] = field(default_factory=dict)  # to reset those with
