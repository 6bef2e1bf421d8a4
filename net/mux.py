"""The select loop: one thread reads and writes frames on any number of non-blocking sockets."""

import contextlib
import errno
import os
import resource
import selectors
import socket
import time
from typing import Any

from ppomux.net.address import Address, family
from ppomux.net.errors import PpomuxError, ProtocolError
from ppomux.net.framing import Deframer, frame

MAX_CONNECTIONS = 4096  # the most that one listener keeps open; further ones are closed at once
MAX_UNSENT = 1 << 20  # bytes that may already be waiting for a peer when more are sent to it
BRISK = 0.0015  # seconds between requests, up to which a server stays awake
_READ, _WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE


class Connection:
    """One framed stream. `owner` is for the caller's own state."""

    __slots__ = ("backlog", "closed", "deframer", "dialling", "owner", "sock", "unsent")

    def __init__(self, sock: socket.socket, max_frame: int) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock = sock
        self.deframer = Deframer(max_frame)
        self.unsent = bytearray()
        self.backlog: float = MAX_UNSENT  # its owner may allow more, where many messages are due at once
        self.dialling = False
        self.closed = False
        self.owner: Any = None


# What happened on a connection: the payloads that arrived (none when a dial completes), or why it was lost.
Event = tuple[Connection, list[bytes] | str]


class Mux:
    """Owns sockets and never blocks on any single one. A connection that fails is closed and reported once."""

    def __init__(self, max_frame: int, listener: socket.socket | None = None) -> None:
        _raise_descriptor_limit()
        self._max_frame = max_frame
        # epoll or kqueue where they exist: select.select itself stops at descriptor 1023.
        self._selector = selectors.DefaultSelector()
        self._events: list[Event] = []
        self._inbox = memoryview(bytearray(1 << 20))
        self._listener, self._brisk = listener, False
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

    def send(self, connection: Connection, *payloads: bytes) -> None:
        """Write what the socket takes now, in one system call. `poll` writes the rest."""
        if connection.closed:
            return
        data = frame(payloads[0]) if len(payloads) == 1 else b"".join(map(frame, payloads))
        if len(connection.unsent) > connection.backlog:
            self._lose(connection, "stopped reading")
        elif connection.unsent:
            connection.unsent += data
        elif (sent := self._write(connection, data)) < len(data) and not connection.closed:
            connection.unsent += data[sent:]
            self._selector.modify(connection.sock, _READ | _WRITE, connection)

    def poll(self, timeout: float | None) -> list[Event]:
        """Wait up to `timeout` seconds for traffic, and return all that happened."""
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

    def next_requests(self) -> list[Event]:
        """A server's `poll`. While requests follow each other closely, it stays awake between them.

        A core that has gone to sleep takes longer to wake than a cheap env takes to step. Any other process that wants
        the core gets it. The wait ends after a second, as a signal that comes just before it is only seen after it.
        """
        began = time.monotonic()
        while not (events := self.poll(0 if self._brisk else 1.0)) and self._brisk:
            os.sched_yield()
            self._brisk = time.monotonic() < began + BRISK
        self._brisk = bool(events) and time.monotonic() < began + BRISK
        return events

    def drop(self, connection: Connection) -> None:
        """Close a connection without reporting it."""
        if not connection.closed:
            connection.closed = True
            self._selector.unregister(connection.sock)
            connection.sock.close()

    def connections(self) -> list[Connection]:
        return [key.data for key in (self._selector.get_map() or {}).values() if key.data]

    def close(self) -> None:
        for connection in self.connections():
            self.drop(connection)
        self._selector.close()

    def _accept(self) -> None:
        assert self._listener
        with contextlib.suppress(OSError):  # the backlog is empty, or that client has already left
            while True:
                sock, _ = self._listener.accept()
                if len(self._selector.get_map()) > MAX_CONNECTIONS:  # the listener is among them
                    sock.close()
                else:
                    self._selector.register(sock, _READ, Connection(sock, self._max_frame))

    def _finish_dial(self, connection: Connection) -> None:
        if code := connection.sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self._lose(connection, os.strerror(code).lower())
        else:
            connection.dialling = False
            self._selector.modify(connection.sock, _READ, connection)
            self._events.append((connection, []))

    def _read(self, connection: Connection) -> None:
        try:
            if not (size := connection.sock.recv_into(self._inbox)):
                self._lose(connection, "closed the connection")
            elif payloads := connection.deframer.feed(self._inbox[:size]):
                self._events.append((connection, payloads))
        except BlockingIOError:
            pass
        except OSError as error:
            self._lose(connection, str(error.strerror).lower())
        except ProtocolError as error:
            self._lose(connection, str(error))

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
        self._events.append((connection, reason))


def _raise_descriptor_limit() -> None:
    """The usual soft limit of 1,024 open files is too low for a thousand connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * MAX_CONNECTIONS if hard == resource.RLIM_INFINITY else min(hard, 2 * MAX_CONNECTIONS)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
