"""`ppomux.train`: the training commands as a function."""

import os
import signal
from typing import Any

from ppomux.algos.support import agent, checkpoint, ranks, settings
from ppomux.algos.support.run import Result
from ppomux.algos.support.stopping import Stop

__all__ = ["Result", "train"]


def train(*, algorithm: str | os.PathLike | None = None, **flags: Any) -> Result:
    """Train as `ppomux train` does with the same flags: with the env's tuned defaults, and after the same checks.

    `algorithm` is a stock one's name, such as "ppo_hybrid", or a file. By default it is that of the run in `resume`
    or `init_from`, or else "ppo_continuous". A signal saves the run and then takes its course, so Ctrl-C ends a sweep.
    """
    ranks.join()
    if algorithm is None and (saved := checkpoint.to_start_from(flags.get("resume"), flags.get("init_from"))):
        name = saved["algorithm"] if flags.get("resume") else agent.owner(saved["algorithm"])
        module = agent.algorithm_of(saved | {"algorithm": name}, None)
    else:
        module = agent.load_algorithm(algorithm or "ppo_continuous")
    try:
        result = module.main(settings.resolve(module.Args, flags))
    except Stop as stop:  # before there was anything to save
        raise KeyboardInterrupt(str(stop)) from None
    if result and result.signal:
        signal.raise_signal(result.signal)
    return result
