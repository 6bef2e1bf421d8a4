"""Side channels: messages beside the steps, for the engine, parameters, statistics and a game's own ends. No I/O."""

import struct
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from ppomux.envs.registry import import_users_module
from ppomux.net.errors import PpomuxError

_HEAD = struct.Struct("<16si")
_RESOLUTION, _TIME_SCALE, _TARGET_FRAME_RATE, _CAPTURE_FRAME_RATE = 0, 2, 3, 4
_SUMMARIES = {1: "last", 2: "sum"}  # by Unity's StatAggregationMethod; the others are means


class SideChannel:
    """Subclass it, with the `channel_id` of your game's side channel. Each game process gets one instance."""

    channel_id: ClassVar[str]

    def __init__(self) -> None:
        self.outbox: list[bytes] = []
        self.stats: defaultdict[str, list[float]] = defaultdict(list)

    def receive(self, payload: bytes) -> None:
        """Take a message from the game."""

    def send(self, payload: bytes) -> None:
        """Send a message with the next actions."""
        self.outbox.append(bytes(payload))

    def record(self, name: str, value: float, summary: str = "mean") -> None:
        """Log a number as stats/NAME: the "mean", "sum" or "last" of those of one rollout."""
        self.stats[f"stat_{summary}_{name}"].append(float(value))


class Engine(SideChannel):
    channel_id = "e951342c-4f7e-11ea-b238-784f4387d1f7"

    def __init__(self, time_scale: float) -> None:
        super().__init__()
        self.send(struct.pack("<if", _TIME_SCALE, time_scale))
        if time_scale != 1:  # nobody is watching: a small window, and frames of 1/60 s that come as fast as they can
            self.send(struct.pack("<iii", _RESOLUTION, 84, 84))
            self.send(struct.pack("<ii", _TARGET_FRAME_RATE, -1))
            self.send(struct.pack("<ii", _CAPTURE_FRAME_RATE, 60))


class Parameters(SideChannel):
    channel_id = "534c891e-810f-11ea-a9d0-822485860400"

    def __init__(self, values: Mapping[str, float]) -> None:
        super().__init__()
        for name, value in values.items():
            self.send(struct.pack(f"<i{len(name)}sif", len(name), name.encode("ascii"), 0, value))


class Statistics(SideChannel):
    channel_id = "a1d8f7b7-cec8-50f9-b78b-d3e165a78520"

    def receive(self, payload: bytes) -> None:
        _, name, value, method = struct.unpack(f"<i{len(payload) - 12}sfi", payload)
        self.record(name.decode(errors="replace"), value, _SUMMARIES.get(method, "mean"))


def load(name: str) -> SideChannel:
    """From module:Class. A checkpoint names its side channels, so nothing but a `SideChannel` may be called."""
    module, _, attribute = name.partition(":")
    try:
        found = getattr(import_users_module(module), attribute)
    except (AttributeError, ModuleNotFoundError, ValueError) as error:
        raise PpomuxError(f"unknown side channel {name}, which should be module:Class: {error}") from None
    if not (isinstance(found, type) and issubclass(found, SideChannel)):
        raise PpomuxError(f"the side channel {name} is not a subclass of ppomux.SideChannel")
    return found()


def pack(channel_id: str, payload: bytes) -> bytes:
    return _HEAD.pack(uuid.UUID(channel_id).bytes_le, len(payload)) + payload


def unpack(data: bytes) -> Iterator[tuple[str, bytes]]:
    at = 0
    while at < len(data):
        channel_id, size = _HEAD.unpack_from(data, at)
        at += _HEAD.size + max(size, 0)
        yield str(uuid.UUID(bytes_le=channel_id)), data[at - size : at]


class SideChannels:
    def __init__(self, channels: Sequence[SideChannel]) -> None:
        try:
            self._channels = {str(uuid.UUID(str(channel.channel_id))): channel for channel in channels}
        except (AttributeError, ValueError):
            raise PpomuxError("a side channel needs a channel_id, which is a UUID") from None

    def outgoing(self) -> bytes:
        data = b"".join(pack(key, payload) for key, channel in self._channels.items() for payload in channel.outbox)
        for channel in self._channels.values():
            channel.outbox.clear()
        return data

    def deliver(self, data: bytes) -> None:
        for key, payload in unpack(data):
            if key in self._channels:
                self._channels[key].receive(payload)

    def take_stats(self) -> dict[str, list[float]]:
        stats = {name: values for channel in self._channels.values() for name, values in channel.stats.items()}
        for channel in self._channels.values():
            channel.stats.clear()
        return stats
