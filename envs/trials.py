"""The standard that a task holds its policies to. `ppomux eval` plays the trials, and prints a row for each."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Episode(NamedTuple):
    env: int
    total: float
    length: int
    metrics: dict[str, float]
    game: int | None = None  # in a PettingZoo env, a number that two games share only if they went alike


class Trial(NamedTuple):
    name: str
    goal: str
    judge: Callable[[Sequence[Episode]], tuple[str, bool]]  # what was measured, in words, and whether that passes
    options: Mapping[str, Any] | None = None  # reset options for its own episodes; if None, it judges the ordinary ones
    episodes: int = 1  # how many episodes of its own it gets


@dataclass(frozen=True)
class Trials:
    name: str  # the table's key in `ppomux eval --json`
    rows: Sequence[Trial]
    episodes: int = 100  # how many ordinary episodes are played, unless --episodes says otherwise
    options: Mapping[str, Any] = field(default_factory=dict)  # the reset options of the ordinary episodes


def median(name: str, metric: str, goal: str, unit: str, passes: Callable[[float], bool]) -> Trial:
    def judge(episodes: Sequence[Episode]) -> tuple[str, bool]:
        value = statistics.median([episode.metrics[metric] for episode in episodes])
        return f"{value:.2f}{unit}", passes(value)

    return Trial(name, goal, judge)


def share(name: str, percent: int, counts: Callable[[dict[str, float]], bool]) -> Trial:
    def judge(episodes: Sequence[Episode]) -> tuple[str, bool]:
        count = sum(bool(counts(episode.metrics)) for episode in episodes)
        return f"{count} of {len(episodes)}", 100 * count >= percent * len(episodes)

    return Trial(name, f"at least {percent}%", judge)
