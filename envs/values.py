"""Python values as plain data, for calls on the wire and for checkpoints. Nothing is pickled."""

import json
import os
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import msgspec
import numpy as np

from ppomux.envs.spaces_json import space_from_json, space_to_json
from ppomux.net.errors import PpomuxError, ProtocolError


def plain(value: Any, name: str) -> Any:
    """The value in built-in types alone: NumPy's become Python's, and paths become text. `name` is for the error."""

    def other(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        raise PpomuxError(
            f"{name} holds a {type(value).__name__}: use numbers, text, arrays, and lists or dicts of those"
        )

    return msgspec.to_builtins(value, enc_hook=other)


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
