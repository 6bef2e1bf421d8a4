"""What happened in training episodes, in the env's own raw rewards."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ppomux.algos.support import ranks
from ppomux.algos.support.log import warn_once
from ppomux.algos.support.spaces import checked

# Info keys that may come with any step, and how a rollout's values are summed up.
_STATS: dict[str, Callable] = {"stat_mean_": np.mean, "stat_sum_": np.sum, "stat_last_": lambda values: values[-1]}


def episode_metrics(info: dict[str, Any], row: int) -> dict[str, float]:
    """The figures that an env gives with an episode's last step: `metric_NAME`, and Gymnasium's `is_success`."""
    if "is_success" in info and not _numbers(info["is_success"]):
        warn_once('info["is_success"] is not a number or a truth value, so successes are not counted')
    return {
        "success" if key == "is_success" else key.removeprefix("metric_"): float(values[row])
        for key, values in info.items()
        if (key.startswith("metric_") or key == "is_success") and _numbers(values) and info[f"_{key}"][row]
    }


def _summary(tag: str, values: list[float]) -> tuple[str, float]:
    for prefix, summarize in _STATS.items():
        if tag.startswith(prefix):
            return f"stats/{tag.removeprefix(prefix)}", float(summarize(values))
    return tag, float(np.mean(values))


@functools.lru_cache  # an env gives the same few sets of keys at every step
def _logged(keys: tuple[str, ...]) -> list[list[tuple[str, str]]]:
    """The keys of the reward terms, and those of the statistics, each with the key of its mask."""
    return [[(key, f"_{key}") for key in keys if key.startswith(start)] for start in ("reward_", tuple(_STATS))]


def _numbers(values: np.ndarray) -> bool:
    return values.ndim == 1 and values.dtype.kind in "biuf"


class Episodes:
    def __init__(self, num_envs: int, objectives: Sequence[str] = ()) -> None:
        self.recent: deque[tuple[float, float]] = deque(maxlen=100)  # return and length, over all ranks
        self._objectives = objectives
        self._returns, self._lengths = np.zeros(num_envs), np.zeros(num_envs, np.int64)
        self._finished: defaultdict[str, list[float]] = defaultdict(list)  # by tag
        self._terms: defaultdict[str, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)  # with their masks
        self._transitions, self._earned = 0, 0.0  # since the last summary

    def record(self, ids: np.ndarray, rewards: np.ndarray, valid: np.ndarray, ended: np.ndarray, info: dict) -> None:
        """Take in a batch of steps. An episode that a fault cut short is forgotten."""
        checked(rewards, "reward")
        self._returns[ids] += rewards
        self._lengths[ids] += valid
        self._transitions += int(np.count_nonzero(valid))
        self._earned += float(rewards.sum())
        terms, stats = _logged(tuple(info))
        for key, mask in terms:
            if _numbers(column := info[key]):
                self._terms[key].append((column, info[mask]))
        for key, mask in stats:
            for values in info[key][info[mask]]:
                self._finished[key] += np.ravel(values).tolist()
        for row in ended.nonzero()[0].tolist():
            env = ids[row]
            if valid[row]:
                self._finish(float(self._returns[env]), int(self._lengths[env]), info, row)
            self._returns[env] = self._lengths[env] = 0

    def summarize(self) -> dict[str, float]:
        """TensorBoard's scalars for all that every rank has recorded since the last call."""
        finished: defaultdict[str, list[float]] = defaultdict(list)
        everyone = ranks.gather((self._finished | self._term_means(), self._transitions, self._earned))
        transitions, earned = sum(count for _, count, _ in everyone), sum(total for *_, total in everyone)
        for their_finished, *_ in everyone:
            for tag, values in their_finished.items():
                finished[tag] += values
        self._finished, self._terms, self._transitions, self._earned = defaultdict(list), defaultdict(list), 0, 0.0
        returns = finished["charts/episodic_return"]
        self.recent.extend(zip(returns, finished["charts/episodic_length"], strict=True))
        scalars = dict(_summary(tag, values) for tag, values in finished.items() if values)
        if transitions:
            scalars["charts/reward_per_step"] = earned / transitions
        if self.recent:
            scalars["charts/return_last_100"], scalars["charts/length_last_100"] = self.recent_means()
            spread = np.percentile([total for total, _ in self.recent], [10, 90])
            scalars["charts/return_10th_percentile"], scalars["charts/return_90th_percentile"] = spread
        return scalars | {"charts/episodes": len(returns), "charts/transitions": transitions}

    def recent_means(self) -> list[float]:
        return np.mean(self.recent, axis=0).tolist()

    def _finish(self, total: float, length: int, info: dict[str, Any], row: int) -> None:
        metrics = episode_metrics(info, row)
        scalars = {"charts/episodic_return": total, "charts/episodic_length": length}
        scalars |= {f"metrics/{name}": value for name, value in metrics.items()}
        if self._objectives and "objective" in info:
            name = self._objectives[int(info["objective"][row])]
            scalars[f"objectives/{name}/episodic_return"] = total
            if "success" in metrics:
                scalars[f"objectives/{name}/win_rate"] = metrics["success"]
        for tag, value in scalars.items():
            self._finished[tag].append(value)

    def _term_means(self) -> dict[str, list[float]]:
        """The mean of each reward term, `reward_NAME` in the infos, per step."""
        means = {}
        for key, batches in self._terms.items():
            values, present = map(np.concatenate, zip(*batches, strict=True))
            means[f"rewards/{key.removeprefix('reward_')}"] = [float(values[present].mean())]
        return means
