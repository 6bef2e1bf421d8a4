"""The binary messages between a trainer and a Gymnasium env's server. No I/O."""

import json
import math
import struct
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from ppomux.envs.batches import assemble, first_value, leaf_names, leaves, split
from ppomux.net.errors import PpomuxError, ProtocolError

VERSION = 1
MAX_FRAME = 1 << 26  # 64 MiB

# A message begins with a mark that says what it is.
HELLO, PICTURE, CALL = b"H", b"P", b"C"  # requests, and their answers
RESET, STEP, OUTCOME = b"R", b"S", b"O"  # two more requests, and the answer to both
PROGRESS = b"G"  # goes before a reset or a step, with the share of training that is done
# These answers end a run, so their marks are too long for garbage to hit by chance.
EXCEPTION, REFUSAL = b"Exception:", b"Refused:"

MAGIC = HELLO + b"ppomux"
GREETING = MAGIC + struct.pack("<H", VERSION)
RESET_HEAD = struct.Struct("<c?Q")  # whether there is a seed, and the seed
STEP_HEAD = struct.Struct("<cH")  # how often to repeat the action
OUTCOME_HEAD = struct.Struct("<c??d")  # terminated, truncated, reward
PROGRESS_HEAD = struct.Struct("<cd")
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

    def __init__(self, space: gym.Space, name: str) -> None:
        self.space, self._leaves, self._names = space, leaves(space), leaf_names(space, name)
        self._parts = [(np.dtype(leaf.dtype).newbyteorder("<"), leaf.shape or ()) for leaf in self._leaves]
        self._record = np.dtype([(f"f{n}", dtype, shape) for n, (dtype, shape) in enumerate(self._parts)])
        self._fields = self._record.names or ()
        self.size = self._record.itemsize
        if not 0 < self.size < MAX_FRAME:
            raise PpomuxError(f"the env's {name} takes {self.size:,} bytes, and the limit is {MAX_FRAME >> 20} MiB")
        offsets = np.cumsum([0, *(dtype.itemsize * math.prod(shape) for dtype, shape in self._parts)]).tolist()
        self._floats = [(n, math.prod(s), offsets[n]) for n, (d, s) in enumerate(self._parts) if d.kind == "f"]

    def pack(self, value: Any) -> bytes:
        try:
            parts = split(self.space, value)
        except (IndexError, KeyError, TypeError, ValueError):
            raise PpomuxError(f"the env gave {value!r:.80}, which lacks the parts of its space") from None
        return b"".join([self._cast(n, part, (), PpomuxError).tobytes() for n, part in enumerate(parts)])

    def pack_batch(self, batch: Any, count: int) -> list[bytes]:
        records = np.empty(count, self._record)
        for n, (field, part) in enumerate(zip(self._fields, split(self.space, batch), strict=True)):
            records[field] = self._cast(n, part, (count,), ValueError)
        data = records.tobytes()
        return [data[start : start + self.size] for start in range(0, len(data), self.size)]

    def _cast(self, leaf: int, value: Any, batch: tuple[int, ...], error: type[Exception]) -> np.ndarray:
        """The value in its leaf's dtype. Floats may round, but a whole-number type must hold it exactly."""
        (dtype, shape), name, array = self._parts[leaf], self._names[leaf], np.asarray(value)
        if array.shape != batch + shape:
            raise error(f"{name} has shape {array.shape}, but its space asks for {batch + shape}")
        if array.dtype == dtype:
            return array
        if array.dtype.kind not in "biuf":
            raise error(f"{name} is {value!r:.60}, but its space asks for numbers")
        with np.errstate(invalid="ignore", over="ignore"):
            cast = array.astype(dtype)
        if dtype.kind != "f" and (changed := cast != array).any():
            raise error(f"{first_value(name, array, changed)}, which its space's dtype {dtype.name} cannot hold")
        return cast

    def check(self, data: bytes) -> None:
        if len(data) != self.size:
            raise ProtocolError(f"sent {len(data)} bytes for a value that takes {self.size}")
        for leaf, count, offset in self._floats:
            array = np.frombuffer(data, self._parts[leaf][0], count, offset)
            if np.count_nonzero(np.isfinite(array)) < count:
                self._reject(leaf, array.reshape(self._parts[leaf][1]))

    def _reject(self, leaf: int, array: np.ndarray) -> None:
        box: Any = self._leaves[leaf]
        # An infinity at the open end of a range is a reading, such as "nothing in sight", and would only come again.
        reading = np.isinf(array) & ((array == box.low) | (array == box.high)) & (box.low != -box.high)
        if reading.any():
            advice = "a network cannot take that, so give the largest value that it can otherwise have"
            raise PpomuxError(f"{first_value(self._names[leaf], array, reading)}: {advice}")
        raise ProtocolError(f"sent NaN or infinity: {first_value(self._names[leaf], array, ~np.isfinite(array))}")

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
