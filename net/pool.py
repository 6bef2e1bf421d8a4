"""Keeps many request-and-reply connections alive: deadlines, redialling, and restarting the servers we own."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

from ppomux.net.address import Address, resolve
from ppomux.net.errors import ServerError
from ppomux.net.mux import Line, Mux
from ppomux.net.process import ServerProcess, tree_memory

MAX_STRIKES = 10  # faults in a row on one link before the pool gives up
FORGIVE_AFTER = 100  # good requests that clear a link's strikes
START_TIMEOUT = 600.0  # seconds for a server's first answer: twenty official ones start slowly on few cores
DIAL_TIMEOUT = 5.0
TICK = 0.05  # seconds between looks at deadlines and processes
MEMORY_TICK = 1.0
UNASKED = "sent a message that nobody asked for"

logger = logging.getLogger("ppomux")


class LinkRules(Protocol):
    """What a pool needs to know of the protocol that its links speak."""

    max_frame: int
    greeting_delay: float  # seconds to hold the greeting back from a server that we did not start
    stop_grace: float  # seconds that a server gets to close its simulators

    def greeting(self, env: int) -> bytes:
        """The first message on a link's connection."""

    def takes_trunks(self, answer: bytes | None) -> bool:
        """Whether links may share a connection: to the server that gave this answer, or to one that we start."""

    def hint(self, reason: str) -> str:
        """What to add to the reason why a server that we did not start was no use."""


class Happened(Enum):
    JOINED = auto()  # a new connection answered the greeting
    REPLIED = auto()  # a request is complete; the payloads are the answers to its messages
    FAULT = auto()  # the link is down and will rejoin by itself; the payload says why


@dataclass(slots=True, eq=False)
class Link:
    """One client's way to its server, through any number of connections."""

    index: int
    server: ServerProcess | Address
    connection: Line | None = None
    joined: bool = False
    awaited: int = 0  # answers still due
    answers: list[bytes] = field(default_factory=list)
    deadline: float = math.inf
    wake_at: float = math.inf  # when to dial or, once connected, to greet
    greeted_at: float = 0.0
    strikes: int = 0
    streak: int = 0

    def __str__(self) -> str:
        address = self.server if isinstance(self.server, Address) else self.server.address
        return f"env {self.index} at {address}"


class Pool:
    """One link per entry of `servers`, each a process to run or the address of one that runs already.

    Every message has exactly one answer. A fault raises `ServerError` while the links first join, and when it keeps
    recurring; otherwise it is reported and mended.
    """

    def __init__(
        self,
        servers: Sequence[ServerProcess | Address],
        rules: LinkRules,
        timeout: float,
        memory_limit: int | None = None,
    ) -> None:
        numeric = {server: resolve(server) for server in servers if isinstance(server, Address)}
        self.links = [Link(i, numeric[s] if isinstance(s, Address) else s) for i, s in enumerate(servers)]
        self.processes = list(dict.fromkeys(server for server in servers if isinstance(server, ServerProcess)))
        self.waited = 0.0  # seconds spent blocked in `poll`
        self.on_tick: Callable[[], None] | None = None
        self._rules, self._timeout, self._memory_limit = rules, timeout, memory_limit
        self._mux = Mux(rules.max_frame)
        self._trunked: set[ServerProcess | Address] = set(self.processes if rules.takes_trunks(None) else ())
        self._events: list[tuple[Happened, int, list[bytes]]] = []
        self._starting = True
        self._slowest_join = self._patient_until = 0.0
        self._next_tick = self._next_memory_tick = 0.0

    def start(self) -> Iterator[tuple[int, bytes]]:
        """Start the servers, join every link, and yield each one's index and answer to the greeting.

        An answer is yielded as it arrives: if it is a refusal, the hang-up that follows would otherwise hide it.
        """
        for process in self.processes:
            process.start()
        held: dict[ServerProcess | Address, list[Link]] = {}  # until an address's first link has learned what it takes
        for link in self.links:
            if link.server in held:
                held[link.server].append(link)
                continue
            self._dial(link)
            if isinstance(link.server, Address):
                held[link.server] = []
        while not all(link.joined for link in self.links):
            try:
                events = self.poll(TICK)
            except ServerError:
                yield from ((index, answer) for _, index, (answer,) in self._events)
                raise
            for _, index, (answer,) in events:
                yield index, answer
                server = self.links[index].server
                if server in held and self._rules.takes_trunks(answer):
                    self._trunked.add(server)
                for link in held.pop(server, ()):
                    self._dial(link)
        if self._rules.greeting_delay and not self.processes:
            self.poll(TICK)  # a server that runs in real time gives itself away by going on
        self._starting = False

    def request(self, index: int, *messages: bytes, patience: float = 1.0) -> None:
        """Send messages on a joined link. Each answer may take `patience` times the pool's timeout."""
        link = self.links[index]
        if link.connection:
            link.awaited, link.answers = len(messages), []
            link.deadline = time.monotonic() + patience * self._timeout
            self._mux.send(link.connection, *messages)

    def flush(self) -> None:
        """Send the requests so far now, rather than at the next `poll`."""
        self._mux.flush()

    def poll(self, timeout: float) -> list[tuple[Happened, int, list[bytes]]]:
        """Wait up to `timeout` seconds, and never longer than a tick, for something to happen."""
        self._mux.flush()
        began = time.monotonic()
        traffic = self._mux.poll(0 if self._events else min(timeout, TICK))
        now = time.monotonic()
        self.waited += now - began
        for connection, payloads in traffic:
            link = connection.owner
            if link.connection is not connection:
                continue  # its server was restarted earlier in this batch
            if isinstance(payloads, str):
                self.fail(link.index, payloads)
            elif payloads:
                self._answered(link, payloads, now)
            else:
                self._connected(link, now)
        # Deadlines are judged only after reading, so a pause in this process is never blamed on a server.
        if now >= self._next_tick:
            self._next_tick = now + TICK
            self._tick(began)
        events, self._events = self._events, []
        return events

    def fail(self, index: int, reason: str, *, restart: bool = False) -> None:
        """Give up a link's connection. Its server is restarted if asked, if it has died, or if no one shares it."""
        link = self.links[index]
        if link.connection is None:
            return  # it is down already
        server, victims = link.server, [link]
        if isinstance(server, ServerProcess):
            sharers = [other for other in self.links if other.server is server]
            ended = server.exit_reason()
            reason = ended or reason
            restart = restart or bool(ended) or len(sharers) == 1
            victims = sharers if restart else victims
        if self._starting:
            raise ServerError(self._start_failure(link, reason))
        if restart:  # a silent server takes its whole trunk along
            self._mux.sever(link.connection, reason)
        for victim in victims:
            self._cut(victim, reason)
        if link.strikes >= MAX_STRIKES:
            raise ServerError(f"{link} failed {link.strikes} times in a row, last: {reason}{_log_of(server)}")
        if restart and isinstance(server, ServerProcess):
            server.start()

    def forgive(self, index: int) -> None:
        """The link has done useful work, so its earlier faults do not count as recurring."""
        self.links[index].strikes = 0

    def close(self) -> None:
        self._mux.close()
        for process in self.processes:
            process.ask_to_stop()
        deadline = time.monotonic() + self._rules.stop_grace
        for process in self.processes:
            if not process.stop(max(0.0, deadline - time.monotonic())):
                logger.warning("killed a server that had not closed after %g s", self._rules.stop_grace)

    def _start_failure(self, link: Link, reason: str) -> str:
        if isinstance(link.server, ServerProcess):
            return f"the server of {link} did not start: {reason}{_log_of(link.server)}"
        if link.connection and link.connection.dialling:
            return f"cannot reach {link.server}: {reason}"
        return f"{link.server} did not accept env {link.index}: {reason}{self._rules.hint(reason)}"

    def _dial(self, link: Link) -> None:
        if isinstance(link.server, ServerProcess) and not self._starting and link.server.exit_reason():
            link.server.start()  # its connections closed a moment before it could be seen to have died
        dial = self._mux.dial_channel if link.server in self._trunked else self._mux.dial
        link.connection = dial(link.server if isinstance(link.server, Address) else link.server.address)
        link.connection.owner = link
        link.wake_at, link.deadline = math.inf, time.monotonic() + DIAL_TIMEOUT

    def _connected(self, link: Link, now: float) -> None:
        if isinstance(link.server, Address) and link.server not in self._trunked and self._rules.greeting_delay:
            link.wake_at, link.deadline = now + self._rules.greeting_delay * (1 + link.strikes), math.inf
        else:
            self._greet(link, now)

    def _greet(self, link: Link, now: float) -> None:
        self.request(link.index, self._rules.greeting(link.index))
        link.greeted_at, link.wake_at = now, math.inf
        if not self._starting:
            link.deadline += 3 * self._slowest_join
        elif isinstance(link.server, ServerProcess):
            link.deadline += START_TIMEOUT

    def _answered(self, link: Link, payloads: list[bytes], now: float) -> None:
        link.awaited -= len(payloads)
        link.answers += payloads
        if link.awaited < 0:
            self.fail(link.index, UNASKED)
        elif link.awaited > 0:
            link.deadline = max(link.deadline, now + self._timeout)
        elif link.joined:
            link.deadline = math.inf
            link.streak += 1
            if link.streak == FORGIVE_AFTER:
                link.strikes = 0
            self._events.append((Happened.REPLIED, link.index, link.answers))
        else:
            link.joined, link.deadline = True, math.inf
            if self._starting:
                self._slowest_join = max(self._slowest_join, now - link.greeted_at)
                self._patient_until = now + self._timeout  # a server may be making its many envs one by one
            self._events.append((Happened.JOINED, link.index, link.answers))

    def _cut(self, link: Link, reason: str) -> None:
        if link.connection is None:
            return
        self._mux.drop(link.connection)
        link.connection, link.joined, link.awaited, link.streak, link.deadline = None, False, 0, 0, math.inf
        longest_wait = 30.0 if isinstance(link.server, Address) else 1.0  # a network may need time to heal
        link.wake_at = time.monotonic() + min(longest_wait, 0.2 * (2**link.strikes - 1))
        link.strikes += 1
        self._events.append((Happened.FAULT, link.index, [f"{link}: {reason}".encode()]))

    def _tick(self, now: float) -> None:
        """`now` is a time before the last read: what was due by then and has not come is late."""
        trouble = {process: reason for process in self.processes if (reason := process.exit_reason())}
        if self._memory_limit and now >= self._next_memory_tick:
            self._next_memory_tick = now + MEMORY_TICK
            leaking = [process for process in self.processes if tree_memory(process.pid) > self._memory_limit]
            trouble |= dict.fromkeys(leaking, "passed the server memory limit")
        for link in self.links:
            if link.connection and link.server in trouble:
                self.fail(link.index, trouble.pop(link.server), restart=True)
            elif now > link.deadline and not (self._starting and now < self._patient_until):
                self.fail(link.index, "no answer in time", restart=True)
            elif now >= link.wake_at:
                if link.connection:
                    self._greet(link, now)
                else:
                    self._dial(link)
        if self.on_tick:
            self.on_tick()


def _log_of(server: ServerProcess | Address) -> str:
    lines = server.last_lines() if isinstance(server, ServerProcess) else ""
    return f"\nThe server's last log lines:\n{lines}" if lines else ""
