"""Gymnasium spaces as JSON, for the wire and for checkpoints."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from ppomux.envs.batches import leaves
from ppomux.net.errors import ProtocolError

MAX_VALUES = 1 << 26  # in one array; more would not fit a frame


def space_to_json(space: gym.Space) -> dict[str, Any]:
    if isinstance(space, Dict):
        return {"type": "Dict", "spaces": {key: space_to_json(space[key]) for key in sorted(space.spaces)}}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "spaces": [space_to_json(part) for part in space.spaces]}
    (leaf,) = leaves(space)
    dtype = np.dtype(leaf.dtype).name
    if isinstance(leaf, Box):
        bounds = {"low": _bound(leaf.low), "high": _bound(leaf.high)}
        return {"type": "Box", "dtype": dtype, "shape": [int(size) for size in leaf.shape], **bounds}
    if isinstance(leaf, Discrete):
        return {"type": "Discrete", "dtype": dtype, "n": int(leaf.n), "start": int(leaf.start)}
    if isinstance(leaf, MultiDiscrete):
        return {"type": "MultiDiscrete", "dtype": dtype, "nvec": leaf.nvec.tolist(), "start": leaf.start.tolist()}
    return {"type": "MultiBinary", "shape": [int(size) for size in leaf.shape]}


def space_from_json(spec: Any) -> gym.Space:
    try:
        return _build(spec)
    except (ArithmeticError, AssertionError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as e:
        raise ProtocolError(f"announced a space that cannot be used ({type(e).__name__}: {e})") from None


def _build(spec: Any) -> gym.Space:
    kind = spec["type"]
    if kind == "Dict":
        return Dict({key: _build(part) for key, part in spec["spaces"].items()})
    if kind == "Tuple":
        return Tuple([_build(part) for part in spec["spaces"]])
    dtype = np.dtype(spec.get("dtype", "int64"))
    shape = tuple(map(int, spec.get("shape", ())))
    if dtype.kind not in "biuf" or math.prod(shape) > MAX_VALUES:
        raise ValueError(f"dtype {dtype} with shape {shape}")
    if kind == "Box":
        low, high = (np.broadcast_to(np.array(spec[key], dtype), math.prod(shape)) for key in ("low", "high"))
        return Box(low.reshape(shape), high.reshape(shape), shape, dtype.type)
    if kind == "Discrete":
        return Discrete(spec["n"], start=spec.get("start", 0), dtype=dtype.type)
    if kind == "MultiDiscrete":
        return MultiDiscrete(spec["nvec"], start=spec.get("start"), dtype=dtype.type)
    if kind == "MultiBinary":
        return MultiBinary(shape[0] if len(shape) == 1 else shape)
    raise ValueError(f"unsupported space {kind}")


def _bound(values: np.ndarray) -> Any:
    """A flat list, or one value if all are equal. JSON has no infinity, so that is a string."""
    flat = values.ravel()
    uniform = flat.size > 0 and bool((flat == flat[0]).all())
    listed = [value if math.isfinite(value) else str(value) for value in flat[: 1 if uniform else None].tolist()]
    return listed[0] if uniform else listed
