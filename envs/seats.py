"""The start of every message that has a row for each of some seats of a connection. No I/O.

It is a mark of one byte, three bytes of padding, the number of rows as a u32, and then each row's seat as an i64, in
rising order. The seats are left out if they are all of the connection's. Numbers are little-endian.
"""

import struct
from collections.abc import Sequence

import numpy as np

from ppomux.net.errors import ProtocolError
from ppomux.net.pool import Link

MAX_SEATS = 4096  # simulators in one server
MAX_NATIVE_SEATS = 1 << 20  # envs in one native vector env
HOLD = 0.003  # seconds for which a server may hold results back, to send more of them in one message
Rows = slice | np.ndarray  # an index into arrays. Where it can be a slice, that is several times faster
ALL = slice(None)
_HEAD = struct.Struct("<c3xI")
_SEAT = np.dtype("<i8")


def head(mark: bytes, seats: Sequence[int] | np.ndarray, size: int) -> bytes:
    """For some of a connection's `size` seats."""
    return _HEAD.pack(mark, len(seats)) + (b"" if len(seats) == size else np.asarray(seats, _SEAT).tobytes())


def read_head(message: bytes, size: int) -> tuple[Rows, int, int]:
    """The seats, their number, and where the rest of the message begins."""
    if len(message) >= _HEAD.size:
        count = _HEAD.unpack_from(message)[1]
        if count == size:
            return ALL, count, _HEAD.size
        if count < size and len(message) >= (end := _HEAD.size + count * _SEAT.itemsize):
            seats = np.frombuffer(message, _SEAT, count, _HEAD.size)
            if not count or (0 <= seats[0] <= seats[-1] < size and not np.count_nonzero(seats[1:] <= seats[:-1])):
                return seats, count, end
    raise ProtocolError(f"sent a message that is not for its {size} seats: {message[:60]!r}")


def listed(seats: Rows, size: int) -> Sequence[int]:
    return range(size)[seats] if isinstance(seats, slice) else seats.tolist()


def head_for(mark: bytes, link: Link, envs: np.ndarray) -> bytes:
    """For some of a link's envs."""
    size = len(link.envs)
    return head(mark, envs if len(envs) == size else (envs - link.envs.start) // link.envs.step, size)


def envs_at(link: Link, seats: Rows = ALL) -> Rows:
    envs = link.envs
    return slice(envs.start, envs.stop, envs.step) if isinstance(seats, slice) else envs.start + envs.step * seats
