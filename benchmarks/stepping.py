"""Steps per second of `step` alone, with no network, side by side with Gymnasium's own vector envs."""

import contextlib
import statistics
import time
from collections.abc import Callable, Mapping

import gymnasium as gym

import ppomux

TURN = 0.3  # seconds. Short turns give all contenders the same share of a machine whose speed drifts
Maker = Callable[[], gym.vector.VectorEnv]
TABLES: dict[str, dict[str, Maker]] = {
    "64 Pendulums": {
        "`SyncVectorEnv`": lambda: gym.make_vec("Pendulum-v1", 64, "sync"),
        "`AsyncVectorEnv`": lambda: gym.make_vec("Pendulum-v1", 64, "async"),
        "ppomux": lambda: ppomux.make("Pendulum-v1", 64),
    },
    "4,096 native CartPoles": {
        "in this process": lambda: gym.make_vec("CartPole-v1", 4096, "vector_entry_point"),
        "ppomux": lambda: ppomux.make("CartPole-v1", 4096, server="native"),
        "ppomux, one server": lambda: ppomux.make("CartPole-v1", 4096, server="native", envs_per_server=4096),
    },
}


def compare(title: str, makers: Mapping[str, Maker], turns: int) -> None:
    """Print a table whose ratios are to the first contender."""
    rates: dict[str, list[float]] = {name: [] for name in makers}
    with contextlib.ExitStack() as exits:
        contenders = {name: exits.enter_context(contextlib.closing(make())) for name, make in makers.items()}
        space = next(iter(contenders.values())).action_space
        actions = [space.sample() for _ in range(50)]
        for envs in contenders.values():
            envs.reset(seed=0)
        for _ in range(turns):
            for name, envs in contenders.items():
                began, steps = time.monotonic(), 0
                while (seconds := time.monotonic() - began) < TURN:
                    envs.step(actions[steps % len(actions)])
                    steps += 1
                rates[name].append(steps * envs.num_envs / seconds)
    print(f"\n| {title} | Steps/s | Ratio |\n|---|---|---|")
    for name, theirs in rates.items():
        ratio = statistics.median(ours / first for ours, first in zip(theirs, next(iter(rates.values())), strict=True))
        print(f"| {name} | {statistics.median(theirs):,.0f} | {ratio:.2f}× |", flush=True)
