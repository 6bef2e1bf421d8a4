"""Runs the plain layers of an .npz export."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "identity": lambda x: x,
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
}


def act(arrays: Mapping[str, Any], obs: np.ndarray) -> np.ndarray:
    x = np.clip((obs - arrays["obs_mean"]) / arrays["obs_std"], -arrays["obs_clip"], arrays["obs_clip"])
    for number, activation in enumerate(arrays["activations"]):
        x = ACTIVATIONS[activation](x @ arrays[f"weight_{number}"].T + arrays[f"bias_{number}"])
    return np.clip(x, arrays["action_low"], arrays["action_high"])
