"""Messages on a byte stream: a 4-byte big-endian length, then the payload. No I/O."""

from ppomux.net.errors import ProtocolError

HEADER = 4


def frame(payload: bytes) -> bytes:
    return len(payload).to_bytes(HEADER, "big") + payload


class Deframer:
    """Cuts a stream into payloads, however its bytes arrive. It keeps at most one unfinished frame."""

    __slots__ = ("_buffer", "max_frame")

    def __init__(self, max_frame: int) -> None:
        self.max_frame = max_frame
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """Return the payloads that `data` completes."""
        buffer = self._buffer
        if not buffer and len(data) - HEADER == int.from_bytes(data[:HEADER], "big") <= self.max_frame:
            return [data[HEADER:]]  # the usual read: exactly one frame
        buffer += data
        payloads = []
        start = 0
        while len(buffer) - start >= HEADER:
            size = int.from_bytes(buffer[start : start + HEADER], "big")
            if size > self.max_frame:
                raise ProtocolError(f"sent a frame of {size} bytes (the limit is {self.max_frame})")
            end = start + HEADER + size
            if end > len(buffer):
                break
            payloads.append(bytes(buffer[start + HEADER : end]))
            start = end
        del buffer[:start]
        return payloads
