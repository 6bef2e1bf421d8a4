"""Python values as plain data, for the wire and for checkpoints. Nothing is pickled."""

import dataclasses
import enum
import json
import os
from collections.abc import Mapping
from typing import Any, cast

import gymnasium as gym
import numpy as np

from ppomux.envs.spaces_json import space_from_json, space_to_json
from ppomux.net.errors import PpomuxError, ProtocolError


def plain(value: Any, name: str) -> Any:
    """The value in built-in types alone: NumPy's become Python's, and paths become text. `name` is for the error."""
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist(), name)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, enum.Enum):
        return plain(value.value, name)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return plain(dataclasses.asdict(value), name)
    if isinstance(value, Mapping):
        return {plain(key, name): plain(item, f"{name}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [plain(item, name) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if value is None:
        return None
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return cast(Any, kind)(value)
    raise PpomuxError(f"{name} holds a {type(value).__name__}: use numbers, text, arrays, and lists or dicts of those")


def encode(value: Any, name: str) -> bytes:
    """As JSON that also keeps tuples, arrays, spaces and the types of keys."""

    def tagged(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {"array": [value.ravel().tolist(), value.dtype.name, value.shape]}
        if isinstance(value, gym.Space):
            return {"space": space_to_json(value)}
        if isinstance(value, Mapping):
            return {"dict": [[tagged(key), tagged(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            items = list(map(tagged, value))
            return items if isinstance(value, list) else {"tuple": items}
        return plain(value, name)

    return json.dumps(tagged(value)).encode()


def decode(data: bytes | str) -> Any:
    def untagged(value: Any) -> Any:
        match value:
            case {"array": [items, dtype, shape]} if np.dtype(dtype).kind in "biuf":
                return np.array(items, dtype).reshape(shape)
            case {"space": space}:
                return space_from_json(space)
            case {"dict": pairs}:
                return {untagged(key): untagged(item) for key, item in pairs}
            case {"tuple": items}:
                return tuple(map(untagged, items))
        return list(map(untagged, value)) if isinstance(value, list) else value

    try:
        return untagged(json.loads(data))
    except (ArithmeticError, RecursionError, TypeError, ValueError):
        raise ProtocolError(f"sent {data[:60]!r} where a value belongs") from None
