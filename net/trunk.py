"""Many channels on one connection, so that a batch of envs costs one system call and not one each. No I/O.

A connection becomes a trunk when its first frame is `HELLO`. Every later frame begins with a channel's number.
"""

import itertools
from typing import Any

from ppomux.net.errors import ProtocolError

HELLO = b"Hppomux\2\0"
TAG = 4  # bytes of a channel's number
_CONTROL = bytes(TAG)  # channel 0 opens and closes the others
_OPEN, _CLOSE = _CONTROL + b"+", _CONTROL + b"-"


class Channel:
    """To its user it is a connection like any other."""

    __slots__ = ("closed", "owner", "tag", "trunk")

    def __init__(self, trunk: "Trunk", tag: bytes) -> None:
        self.trunk, self.tag = trunk, tag
        self.closed = False
        self.owner: Any = None

    @property
    def dialling(self) -> bool:
        return self.trunk.connection.dialling


class Trunk:
    """One end of a trunk. Only the end that dialled opens channels."""

    def __init__(self, connection: Any, *, dialled: bool) -> None:
        self.connection, self.dialled = connection, dialled
        self.channels: dict[bytes, Channel] = {}
        self.outbox = [HELLO] if dialled else []  # payloads that the next flush writes
        self.largest = 0  # payload so far
        self._numbers = itertools.count(1)

    def open(self) -> Channel:
        tag = next(self._numbers).to_bytes(TAG, "big")
        self.outbox.append(_OPEN + tag)
        channel = self.channels[tag] = Channel(self, tag)
        return channel

    def put(self, channel: Channel, payloads: tuple[bytes, ...]) -> None:
        for payload in payloads:
            self.outbox.append(channel.tag + payload)
            if len(payload) > self.largest:
                self.largest = len(payload)

    def close(self, channel: Channel) -> None:
        channel.closed = True
        del self.channels[channel.tag]
        self.outbox.append(_CLOSE + channel.tag)

    def sort(self, payloads: list[bytes], room: int) -> dict[Channel, list[bytes]]:
        """The payloads by channel. Those that the peer has closed come back `closed`. It may open `room` more."""
        arrived: dict[Channel, list[bytes]] = {}
        for payload in payloads:
            tag = payload[:TAG]
            if channel := self.channels.get(tag):
                arrived.setdefault(channel, []).append(payload[TAG:])
            elif tag == _CONTROL:
                verb, tag = payload[: len(_OPEN)], payload[len(_OPEN) :]
                if verb == _CLOSE:
                    if channel := self.channels.pop(tag, None):
                        channel.closed, room = True, room + 1
                        arrived.setdefault(channel, [])
                elif verb != _OPEN or self.dialled or len(tag) != TAG or tag == _CONTROL or tag in self.channels:
                    raise ProtocolError(f"sent a bad frame on a trunk: {payload[:20]!r}")
                elif room > 0:
                    self.channels[tag], room = Channel(self, tag), room - 1
                else:
                    self.outbox.append(_CLOSE + tag)
            # Any other frame was on its way when this end closed its channel.
        return arrived
