"""The binary messages between a trainer and a Gymnasium env's server. No I/O."""

import json
import math
import struct
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from ppomux.envs.batches import assemble, leaves, split
from ppomux.net.errors import ProtocolError

VERSION = 1
MAX_FRAME = 1 << 26  # 64 MiB

# A message begins with a mark that says what it is.
HELLO, RESET, STEP, PICTURE = b"H", b"R", b"S", b"P"  # requests; the first and the last are also answers
OUTCOME = b"O"
# These answers end a run, so their marks are too long for garbage to hit by chance.
EXCEPTION, REFUSAL = b"Exception:", b"Refused:"

MAGIC = HELLO + b"ppomux"
GREETING = MAGIC + struct.pack("<H", VERSION)
RESET_HEAD = struct.Struct("<c?Q")  # whether there is a seed, and the seed
STEP_HEAD = struct.Struct("<cH")  # how often to repeat the action
OUTCOME_HEAD = struct.Struct("<c??d")  # terminated, truncated, reward
PICTURE_HEAD = struct.Struct("<cHH")  # height, width

_DOUBLE = struct.Struct("<d")
_TEXT = ord("s")
_DTYPES = {ord(code): np.dtype("<" + code) for code in "?bBhHiIqQefd"}
_CODES = {(dtype.kind, dtype.itemsize): code for code, dtype in _DTYPES.items()}


def check_greeting(message: bytes) -> bytes:
    """Check a hello in either direction, and return what follows its version."""
    if not message.startswith(MAGIC) or len(message) < len(GREETING):
        raise ProtocolError(f"does not speak the ppomux protocol: it sent {message[:60]!r}")
    if (version := int.from_bytes(message[len(MAGIC) : len(GREETING)], "little")) != VERSION:
        raise ProtocolError(f"speaks protocol version {version}, not {VERSION}")
    return message[len(GREETING) :]


def parse_json(text: bytes) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except (ValueError, RecursionError):
        pass
    raise ProtocolError(f"sent {text[:60]!r} where a JSON object belongs")


class Layout:
    """How a space's values lie on the wire: its leaves one after another, in C order, little-endian, unpadded."""

    def __init__(self, space: gym.Space) -> None:
        self.space = space
        self._parts = [(np.dtype(leaf.dtype).newbyteorder("<"), leaf.shape or ()) for leaf in leaves(space)]
        self._record = np.dtype([(f"f{n}", dtype, shape) for n, (dtype, shape) in enumerate(self._parts)])
        self._fields = self._record.names or ()
        self.size = self._record.itemsize
        if not 0 < self.size < MAX_FRAME:
            raise ProtocolError(f"has a space whose values take {self.size} bytes (the limit is {MAX_FRAME})")
        offsets = np.cumsum([0, *(dtype.itemsize * math.prod(shape) for dtype, shape in self._parts)]).tolist()
        self._floats = [
            (d, math.prod(s), at) for (d, s), at in zip(self._parts, offsets, strict=False) if d.kind == "f"
        ]

    def pack(self, value: Any) -> bytes:
        data = b""
        for (dtype, shape), part in zip(self._parts, split(self.space, value), strict=True):
            array = np.asarray(part, dtype)
            if array.shape != shape:
                raise ValueError(f"a value of shape {array.shape} does not fit its space, which has shape {shape}")
            data += array.tobytes()
        return data

    def pack_batch(self, batch: Any, count: int) -> list[bytes]:
        records = np.empty(count, self._record)
        for field, (_, shape), part in zip(self._fields, self._parts, split(self.space, batch), strict=True):
            if np.shape(part) != (count, *shape):
                raise ValueError(f"expected actions of shape {(count, *shape)}, got {np.shape(part)}")
            records[field] = part
        data = records.tobytes()
        return [data[start : start + self.size] for start in range(0, len(data), self.size)]

    def check(self, data: bytes) -> None:
        if len(data) != self.size:
            raise ProtocolError(f"sent {len(data)} bytes for a value that takes {self.size}")
        for dtype, count, offset in self._floats:
            if np.count_nonzero(np.isfinite(np.frombuffer(data, dtype, count, offset))) < count:
                raise ProtocolError("sent NaN or infinity")

    def unpack(self, data: bytes) -> Any:
        self.check(data)
        if isinstance(self.space, gym.spaces.Box):  # the usual case, and a server's hot path
            return np.ndarray(self.space.shape, self._parts[0][0], data).copy()
        records = np.frombuffer(data, self._record)
        return assemble(self.space, [records[field].copy()[0] for field in self._fields])

    def unpack_batch(self, values: Sequence[bytes]) -> Any:
        """Unpack values that have passed `check`."""
        records = np.frombuffer(b"".join(values), self._record)
        return assemble(self.space, [records[field].copy() for field in self._fields])


def pack_info(info: dict[str, Any]) -> bytes:
    """Pack the entries that are numbers, arrays of numbers or text. Others stay behind."""
    data = b""
    for key, value in info.items():
        name = str(key).encode()
        if len(name) > 255:
            continue
        head = bytes([len(name)]) + name
        if isinstance(value, float):
            data += head + b"d\0" + _DOUBLE.pack(value)
        elif isinstance(value, str):
            text = value.encode(errors="replace")
            data += head + struct.pack("<BBI", _TEXT, 1, len(text)) + text
        elif isinstance(value, int | np.generic | np.ndarray | list | tuple):
            try:
                array = np.asarray(value)
            except ValueError:  # ragged
                continue
            if code := _CODES.get((array.dtype.kind, array.dtype.itemsize)):
                shape = struct.pack(f"<BB{array.ndim}I", code, array.ndim, *array.shape)
                data += head + shape + array.astype(_DTYPES[code], copy=False).tobytes()
    return data


def unpack_info(data: bytes) -> dict[str, Any]:
    info: dict[str, Any] = {}
    at = 0
    try:
        while at < len(data):
            end = at + 1 + data[at]
            name, code, ndim = data[at + 1 : end].decode(), data[end], data[end + 1]
            at = end + 2
            if code == ord("d") and not ndim:
                (info[name],) = _DOUBLE.unpack_from(data, at)
                at += _DOUBLE.size
                continue
            shape = struct.unpack_from(f"<{ndim}I", data, at)
            dtype = np.dtype(np.uint8) if code == _TEXT else _DTYPES[code]
            array = np.frombuffer(data, dtype, math.prod(shape), at + 4 * ndim).reshape(shape)
            info[name] = array.tobytes().decode() if code == _TEXT else array[()]
            at += 4 * ndim + array.nbytes
    except (LookupError, OverflowError, ValueError, struct.error):
        raise ProtocolError("sent a malformed info") from None
    return info
