"""The binary messages between a trainer and a Gymnasium env's server. No I/O."""

import json
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from ppomux.envs import seats
from ppomux.envs.batches import assemble, first_value, leaf_names, leaves, one_line, split
from ppomux.net.errors import PpomuxError, ProtocolError

SINGLE, SEATED = 1, 2  # the protocol's versions: a connection is one env, or has seats
MAX_FRAME = 1 << 26  # 64 MiB

# A message begins with a mark that says what it is.
HELLO, PICTURE, CALL = b"H", b"P", b"C"  # requests, and their answers
RESET, STEP, OUTCOME = b"R", b"S", b"O"  # two more requests, and the answer to both
PROGRESS = b"G"  # goes before a reset or a step, with the share of training that is done
# These answers end a run, so their marks are too long for garbage to hit by chance.
EXCEPTION, REFUSAL = b"Exception:", b"Refused:"

MAGIC = HELLO + b"ppomux"
GREETINGS = {version: MAGIC + struct.pack("<H", version) for version in (SINGLE, SEATED)}
RESET_HEAD = struct.Struct("<c?Q")  # whether there is a seed, and the seed
STEP_HEAD = struct.Struct("<cH")  # how often to repeat the action
OUTCOME_HEAD = struct.Struct("<c??d")  # terminated, truncated, reward
PROGRESS_HEAD = struct.Struct("<cd")
PICTURE_HEAD = struct.Struct("<cHH")  # height, width
QUESTION_HEAD = struct.Struct("<cI")  # the seat that a picture or a call is asked of

_DOUBLE = np.dtype("<f8")
_TEXT = ord("s")
_DTYPES = {ord(code): np.dtype("<" + code) for code in "?bBhHiIqQefd"}
_CODES = {(dtype.kind, dtype.itemsize): code for code, dtype in _DTYPES.items()}


def read_greeting(message: bytes, versions: Sequence[int] = (SINGLE, SEATED)) -> tuple[int, dict[str, Any]]:
    """A hello in either direction: its version, and the JSON that may follow."""
    end = len(GREETINGS[SINGLE])
    if not message.startswith(MAGIC) or len(message) < end:
        raise ProtocolError(f"does not speak the ppomux protocol: it sent {message[:60]!r}")
    if (version := int.from_bytes(message[len(MAGIC) : end], "little")) not in versions:
        raise ProtocolError(f"speaks protocol version {version}, not {' or '.join(map(str, versions))}")
    return version, parse_json(message[end:] or b"{}")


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
        self._floats = [n for n, (dtype, _) in enumerate(self._parts) if dtype.kind == "f"]
        self._box = self._parts[0] if isinstance(space, gym.spaces.Box) else None

    def pack(self, value: Any) -> bytes:
        if type(value) is np.ndarray and (value.dtype, value.shape) == self._box:  # a server's hot path
            return value.tobytes()
        parts = self._split(value, PpomuxError)
        return b"".join([self._cast(n, part, (), PpomuxError).tobytes() for n, part in enumerate(parts)])

    def pack_batch(self, batch: Any, count: int, error: type[Exception]) -> np.ndarray:
        """A row of bytes for each value. It may be a view of the batch."""
        parts = [self._cast(n, part, (count,), error) for n, part in enumerate(self._split(batch, error))]
        rows = [np.ascontiguousarray(part).reshape(count, -1).view(np.uint8) for part in parts]
        return rows[0] if len(rows) == 1 else np.concatenate(rows, axis=1)

    def _split(self, value: Any, error: type[Exception]) -> list[Any]:
        try:
            return split(self.space, value)
        except (IndexError, KeyError, TypeError, ValueError):
            raise error(f"{value!r:.80} lacks the parts of the space {one_line(self.space)}") from None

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

    def blank(self, count: int) -> np.ndarray:
        """Rows of one legal value: a box's nearest to zero, and the first option of every choice."""
        records = np.zeros(count, self._record)
        for field, leaf in zip(self._fields, self._leaves, strict=True):
            box = leaf if isinstance(leaf, gym.spaces.Box) else None
            records[field] = getattr(leaf, "start", 0) if box is None else np.clip(0, box.low, box.high)
        return records.view(np.uint8).reshape(count, self.size)

    def rows(self, message: bytes, at: int, count: int) -> np.ndarray:
        """The values that begin at some place in a message, as rows of bytes."""
        if len(message) < at + count * self.size:
            raise ProtocolError(f"sent a message that is too short for its {self._names[0]}: {message[:60]!r}")
        return np.ndarray((count, self.size), np.uint8, message, at)

    def unpack(self, rows: np.ndarray) -> Any:
        """A batch of values, in new arrays."""
        return assemble(self.space, [self._leaf(rows, n).copy() for n in range(len(self._parts))])

    def _leaf(self, rows: np.ndarray, leaf: int) -> np.ndarray:
        if len(self._parts) == 1:
            return rows.view(self._parts[0][0]).reshape(len(rows), *self._parts[0][1])
        return rows.view(self._record)[self._fields[leaf]][:, 0]

    def not_finite(self, rows: np.ndarray) -> dict[int, str]:
        """The rows that hold NaN or infinity, each with words for that."""
        found: dict[int, str] = {}
        for leaf in self._floats:
            values = self._leaf(rows, leaf)
            if np.count_nonzero(finite := np.isfinite(values)) < values.size:
                wrong = np.flatnonzero(~finite.reshape(len(rows), -1).all(1)).tolist()
                found |= {row: self._objection(leaf, values[row, ...]) for row in wrong}
        return found

    def _objection(self, leaf: int, array: np.ndarray) -> str:
        box: Any = self._leaves[leaf]
        # An infinity at the open end of a range is a reading, such as "nothing in sight", and would only come again.
        reading = np.isinf(array) & ((array == box.low) | (array == box.high)) & (box.low != -box.high)
        if reading.any():
            advice = "a network cannot take that, so give the largest value that it can otherwise have"
            raise PpomuxError(f"{first_value(self._names[leaf], array, reading)}: {advice}")
        return f"sent NaN or infinity: {first_value(self._names[leaf], array, ~np.isfinite(array))}"


class Outcomes(NamedTuple):
    """What came of a step or a reset, with a row for each of some seats."""

    rewards: np.ndarray
    observations: np.ndarray  # rows of bytes
    terminated: np.ndarray
    truncated: np.ndarray
    info: dict[str, Any]  # a column for each key

    def only(self, rows: seats.Rows) -> "Outcomes":
        info = {key: column if isinstance(column, str) else column[rows] for key, column in self.info.items()}
        return Outcomes(self.rewards[rows], self.observations[rows], self.terminated[rows], self.truncated[rows], info)

    def pack(self) -> list[bytes]:
        return [np.asarray(self.rewards, _DOUBLE).tobytes(), *(a.tobytes() for a in self[1:4]), pack_info(self.info)]


def read_outcomes(message: bytes, size: int, layout: Layout) -> tuple[seats.Rows, Outcomes]:
    """An answer on a connection of `size` seats. Text in its info holds for all its rows."""
    where, count, at = seats.read_head(message, size)
    observations = layout.rows(message, at + 8 * count, count)
    end = at + 10 * count + observations.size
    info = {key: np.full(count, v, object) if isinstance(v, str) else v for key, v in unpack_info(message, end).items()}
    if any(column.shape[:1] != (count,) for column in info.values()):
        raise ProtocolError("sent an info that does not have a row for each seat")
    rewards, endings = (
        np.ndarray(count, _DOUBLE, message, at),
        np.ndarray(2 * count, np.uint8, message, end - 2 * count),
    )
    return where, Outcomes(rewards, observations, endings[:count], endings[count:], info)


def read_outcome(message: bytes, layout: Layout) -> Outcomes:
    """An answer on a connection that is one env."""
    observations = layout.rows(message, OUTCOME_HEAD.size, 1)
    terminated, truncated, reward = (np.array([value]) for value in OUTCOME_HEAD.unpack_from(message)[1:])
    info = unpack_info(message, OUTCOME_HEAD.size + layout.size)
    info = {key: np.array([value], object if isinstance(value, str) else None) for key, value in info.items()}
    return Outcomes(reward, observations, terminated, truncated, info)


def as_numbers(value: Any) -> np.ndarray | None:
    """The value as an array that can travel, if it is one of numbers."""
    try:
        array = np.asarray(value) if isinstance(value, int | float | np.generic | np.ndarray | list | tuple) else None
    except ValueError:  # ragged
        return None
    return array if array is not None and (array.dtype.kind, array.dtype.itemsize) in _CODES else None


def pack_info(info: dict[str, Any]) -> bytes:
    """Pack the entries that are numbers, arrays of numbers or text. Others stay behind."""
    data = []
    for key, value in info.items():
        if len(name := str(key).encode()) > 255:
            continue
        if isinstance(value, str):
            text = value.encode(errors="replace")
            data += [bytes([len(name)]), name, struct.pack("<BBI", _TEXT, 1, len(text)), text]
        elif (array := as_numbers(value)) is not None:
            code = _CODES[array.dtype.kind, array.dtype.itemsize]
            shape = struct.pack(f"<BB{array.ndim}I", code, array.ndim, *array.shape)
            data += [bytes([len(name)]), name, shape, array.astype(_DTYPES[code], copy=False).tobytes()]
    return b"".join(data)


def unpack_info(data: bytes, at: int = 0) -> dict[str, Any]:
    """The entries from some place in a message to its end, as text and arrays."""
    info: dict[str, Any] = {}
    try:
        while at != len(data):
            end = at + 1 + data[at]
            name, code, ndim = data[at + 1 : end].decode(), data[end], data[end + 1]
            shape = struct.unpack_from(f"<{ndim}I", data, end + 2)
            at = end + 2 + 4 * ndim
            array = np.frombuffer(data, np.uint8 if code == _TEXT else _DTYPES[code], math.prod(shape), at)
            info[name] = array.tobytes().decode() if code == _TEXT else array.reshape(shape)
            at += array.nbytes
    except (LookupError, OverflowError, ValueError, struct.error):
        raise ProtocolError("sent a malformed info, or a message that is too short") from None
    return info
