"""The select loop: one thread reads and writes frames on any number of non-blocking sockets."""

import contextlib
import errno
import os
import resource
import selectors
import socket
from typing import Any

from ppomux.net.address import Address, family
from ppomux.net.errors import PpomuxError, ProtocolError
from ppomux.net.framing import Deframer, frame
from ppomux.net.trunk import HELLO, TAG, Channel, Trunk

MAX_CONNECTIONS = 4096  # the most that one listener keeps open; further ones are closed at once
MAX_UNSENT = 1 << 20  # bytes that may already be waiting for a peer when more are sent to it
_READ_SIZE = 1 << 16
_READ, _WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE


class Connection:
    """One framed stream. `owner` is for the caller's own state."""

    __slots__ = ("closed", "deframer", "dialling", "fresh", "owner", "sock", "trunk", "unsent")

    def __init__(self, sock: socket.socket, max_frame: int) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock = sock
        self.deframer = Deframer(max_frame)
        self.unsent = bytearray()
        self.dialling = False
        self.closed = False
        self.owner: Any = None
        self.fresh = False  # it was accepted, and has not sent a frame yet
        self.trunk: Trunk | None = None


Line = Connection | Channel
# What happened on a line: the payloads that arrived (none when a dial completes), or why it was lost.
Event = tuple[Line, list[bytes] | str]


class Mux:
    """Owns sockets and never blocks on any single one. A line that fails is closed and reported once."""

    def __init__(self, max_frame: int, listener: socket.socket | None = None) -> None:
        _raise_descriptor_limit()
        self._max_frame = max_frame
        # epoll or kqueue where they exist: select.select itself stops at descriptor 1023.
        self._selector = selectors.DefaultSelector()
        self._events: list[Event] = []
        self._trunks: dict[Trunk, Address | None] = {}  # and where we dialled each
        self._listener = listener
        if listener:
            listener.setblocking(False)
            self._selector.register(listener, _READ)

    def dial(self, address: Address) -> Connection:
        """Start connecting to a numeric address. `poll` reports the outcome."""
        try:
            connection = Connection(socket.socket(family(address)), self._max_frame)
        except OSError as error:
            raise PpomuxError(f"cannot open another connection: {error.strerror} (see ulimit -n)") from None
        connection.dialling = True
        self._selector.register(connection.sock, _WRITE, connection)
        code = connection.sock.connect_ex(address)
        if code not in (0, errno.EINPROGRESS):
            self._lose(connection, os.strerror(code).lower())
        return connection

    def dial_channel(self, address: Address) -> Channel:
        """Like `dial`, for a server that takes trunks: all channels to one address share a connection."""
        trunk = next((trunk for trunk, dialled in self._trunks.items() if dialled == address), None)
        if trunk is None:
            connection = self.dial(address)
            trunk = connection.trunk = Trunk(connection, dialled=True)
            if connection.closed:  # at once, and so before it had a channel to report that on
                channel = trunk.open()
                channel.closed, self._events[-1] = True, (channel, self._events[-1][1])
                return channel
            connection.deframer.max_frame += TAG
            self._trunks[trunk] = address
        channel = trunk.open()
        if not channel.dialling:
            self._events.append((channel, []))
        return channel

    def send(self, line: Line, *payloads: bytes) -> None:
        """Write what the socket takes now; `poll` writes the rest. A channel's payloads wait for `flush`."""
        if line.closed:
            return
        if isinstance(line, Channel):
            line.trunk.put(line, payloads)
        else:
            self._send(line, frame(payloads[0]) if len(payloads) == 1 else b"".join(map(frame, payloads)), MAX_UNSENT)

    def flush(self) -> None:
        """Write all that the channels have sent, in one piece per trunk. `poll` does this too."""
        for trunk in [trunk for trunk in self._trunks if trunk.outbox and not trunk.connection.dialling]:
            data, trunk.outbox = b"".join(map(frame, trunk.outbox)), []
            self._send(trunk.connection, data, MAX_UNSENT + len(trunk.channels) * trunk.largest)

    def poll(self, timeout: float | None) -> list[Event]:
        """Wait up to `timeout` seconds for traffic, and return all that happened."""
        self.flush()
        for key, ready in self._selector.select(0 if self._events else timeout):
            connection = key.data
            if connection is None:
                self._accept()
            elif connection.dialling:
                self._finish_dial(connection)
            else:
                if ready & _READ:
                    self._read(connection)
                if ready & _WRITE and not connection.closed:
                    self._drain(connection)
        events, self._events = self._events, []
        return events

    def drop(self, line: Line) -> None:
        """Close a line without reporting it."""
        if line.closed:
            return
        if isinstance(line, Channel):
            line.trunk.close(line)
            if line.trunk.dialled and not line.trunk.channels:
                self.drop(line.trunk.connection)
            return
        line.closed = True
        self._selector.unregister(line.sock)
        line.sock.close()
        if line.trunk:
            del self._trunks[line.trunk]
            for channel in line.trunk.channels.values():
                channel.closed = True

    def sever(self, line: Line, reason: str) -> None:
        """Give up the connection under a line. Every line on it is reported lost."""
        if not line.closed:
            self._lose(line.trunk.connection if isinstance(line, Channel) else line, reason)

    def close(self) -> None:
        for key in list((self._selector.get_map() or {}).values()):
            if key.data:
                self.drop(key.data)
        self._selector.close()

    def _accept(self) -> None:
        assert self._listener
        with contextlib.suppress(OSError):  # the backlog is empty, or that client has already left
            while True:
                sock, _ = self._listener.accept()
                if self._room() <= 0:
                    sock.close()
                else:
                    connection = Connection(sock, self._max_frame)
                    connection.fresh = True
                    self._selector.register(sock, _READ, connection)

    def _room(self) -> int:
        """How many more lines there may be. The listener is none, and a trunk counts as its channels, or as one."""
        channels = sum(max(0, len(trunk.channels) - 1) for trunk in self._trunks)
        return MAX_CONNECTIONS + 1 - len(self._selector.get_map()) - channels

    def _finish_dial(self, connection: Connection) -> None:
        if code := connection.sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self._lose(connection, os.strerror(code).lower())
        else:
            connection.dialling = False
            self._selector.modify(connection.sock, _READ, connection)
            self._events += [(line, []) for line in _lines(connection)]

    def _read(self, connection: Connection) -> None:
        try:
            data = connection.sock.recv(_READ_SIZE)
            if not data:
                self._lose(connection, "closed the connection")
            elif payloads := connection.deframer.feed(data):
                self._deliver(connection, payloads)
        except BlockingIOError:
            pass
        except OSError as error:
            self._lose(connection, str(error.strerror).lower())
        except ProtocolError as error:
            self._lose(connection, str(error))

    def _deliver(self, connection: Connection, payloads: list[bytes]) -> None:
        if connection.fresh and payloads[0] == HELLO:
            connection.trunk, payloads = Trunk(connection, dialled=False), payloads[1:]
            connection.deframer.max_frame += TAG
            self._trunks[connection.trunk] = None
        connection.fresh = False
        if (trunk := connection.trunk) is None:
            self._events.append((connection, payloads))
            return
        for channel, arrived in trunk.sort(payloads, self._room() + (not trunk.channels)).items():
            if arrived:
                self._events.append((channel, arrived))
            if channel.closed:
                self._events.append((channel, "closed the connection"))

    def _send(self, connection: Connection, data: bytes, limit: int) -> None:
        if len(connection.unsent) > limit:
            self._lose(connection, "stopped reading")
        elif connection.unsent:
            connection.unsent += data
        elif (sent := self._write(connection, data)) < len(data) and not connection.closed:
            connection.unsent += data[sent:]
            self._selector.modify(connection.sock, _READ | _WRITE, connection)

    def _write(self, connection: Connection, data: bytes | bytearray) -> int:
        try:
            return connection.sock.send(data)
        except BlockingIOError:
            pass
        except OSError as error:
            self._lose(connection, str(error.strerror).lower())
        return 0

    def _drain(self, connection: Connection) -> None:
        del connection.unsent[: self._write(connection, connection.unsent)]
        if not connection.unsent and not connection.closed:
            self._selector.modify(connection.sock, _READ, connection)

    def _lose(self, connection: Connection, reason: str) -> None:
        self.drop(connection)
        self._events += [(line, reason) for line in _lines(connection)]


def _lines(connection: Connection) -> list[Line]:
    return list(connection.trunk.channels.values()) if connection.trunk else [connection]


def _raise_descriptor_limit() -> None:
    """The usual soft limit of 1,024 open files is too low for a thousand connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * MAX_CONNECTIONS if hard == resource.RLIM_INFINITY else min(hard, 2 * MAX_CONNECTIONS)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
