"""Messages on a byte stream: a 4-byte big-endian length, then the payload. No I/O."""

import struct

from ppomux.net.errors import ProtocolError

_SIZE = struct.Struct(">I")
HEADER = _SIZE.size


def frame(payload: bytes) -> bytes:
    return _SIZE.pack(len(payload)) + payload


class Deframer:
    """Cuts a stream into payloads, however its bytes arrive. It keeps at most one unfinished frame."""

    __slots__ = ("_buffer", "max_frame")

    def __init__(self, max_frame: int) -> None:
        self.max_frame = max_frame
        self._buffer = bytearray()

    def feed(self, data: bytes | memoryview) -> list[bytes]:
        """Return the payloads that `data` completes."""
        buffer = self._buffer
        if not buffer and len(data) - HEADER == int.from_bytes(data[:HEADER], "big") <= self.max_frame:
            return [bytes(data[HEADER:])]  # the usual read: exactly one frame
        buffer += data
        payloads = []
        start, available = 0, len(buffer)
        while available - start >= HEADER:
            (size,) = _SIZE.unpack_from(buffer, start)
            if size > self.max_frame:
                raise ProtocolError(f"sent a frame of {size} bytes (the limit is {self.max_frame})")
            end = start + HEADER + size
            if end > available:
                break
            payloads.append(bytes(buffer[start + HEADER : end]))
            start = end
        del buffer[:start]
        return payloads
