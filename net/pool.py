"""Keeps many request-and-reply connections alive: deadlines, redialling, and restarting the servers we own."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from ppomux.net.address import Address, resolve
from ppomux.net.errors import ProtocolError, ServerError
from ppomux.net.mux import Connection, Mux
from ppomux.net.process import ServerProcess, tree_memory

MAX_STRIKES = 10  # faults in a row on one link before the pool gives up
FORGIVE_AFTER = 100  # good answers that clear a link's strikes
START_TIMEOUT = 600.0  # seconds for a server's first answer: twenty official ones start slowly on few cores
DIAL_TIMEOUT = 5.0
TICK = 0.05  # seconds between looks at deadlines and processes
MEMORY_TICK = 1.0
UNASKED = "sent a message that nobody asked for"
# On a link with seats, an answer may come in parts, and all but the last begin with this. Alone, it is a sign of life.
MORE = b"+"

logger = logging.getLogger("ppomux")


@dataclass(slots=True, eq=False)
class Link:
    """The way to one server for some of the envs, through any number of connections, one after another."""

    server: ServerProcess | Address
    envs: range
    seated: bool  # each env has a seat on it, and their values travel as arrays. Otherwise it carries one env
    connection: Connection | None = None
    joined: bool = False
    awaited: int = 0  # answers still due
    patience: float = 0.0  # seconds that the server may be silent while they are
    deadline: float = math.inf
    heard_at: float = -math.inf
    wake_at: float = math.inf  # when to dial or, once connected, to greet
    greeted_at: float = 0.0
    strikes: float = 0.0
    streak: int = 0

    def __str__(self) -> str:
        address = self.server if isinstance(self.server, Address) else self.server.address
        first, last, step = self.envs[0], self.envs[-1], self.envs.step
        who = f"env {first}" if first == last else f"envs {first} to {last}" + f" in steps of {step}" * (step > 1)
        return f"{who} at {address}"


class LinkRules(Protocol):
    """What a pool needs to know of the protocol that its links speak."""

    max_frame: int
    greeting_delay: float  # seconds to hold the greeting back from a stock server that we did not start
    stop_grace: float  # seconds that a server gets to close its simulators

    def greeting(self, link: Link) -> bytes:
        """The first message on a link's connection."""

    def offers_seats(self, answer: bytes) -> bool:
        """Whether the server that answered a lone env's greeting like this can seat many."""

    def welcome(self, link: Link, answer: bytes) -> None:
        """Take the answer to the greeting, or raise `ProtocolError`."""

    def hint(self, reason: str) -> str:
        """What to add to the reason why a server that we did not start was no use."""


class Happened(Enum):
    JOINED = auto()  # a new connection was welcomed
    ANSWERED = auto()  # the payload is an answer, or a part of one
    FAULT = auto()  # the link is down and will rejoin by itself; the payload says why


class Pool:
    """Each link's server is a process to run, or the address of one that runs already.

    A link to an address first asks for one env. If that server has seats, it takes them for all its envs. If not, it
    splits into a link per env.

    Every message has exactly one answer. A fault raises `ServerError` while the links first join, and when it keeps
    recurring; otherwise it is reported and mended.
    """

    def __init__(self, links: Sequence[Link], rules: LinkRules, timeout: float, memory_limit: int | None) -> None:
        self.links = list(links)
        for link in self.links:
            link.server = resolve(link.server) if isinstance(link.server, Address) else link.server
        self.processes = [link.server for link in links if isinstance(link.server, ServerProcess)]
        self.waited = 0.0  # seconds spent blocked in `poll`
        self.on_tick: Callable[[], None] | None = None
        self._rules, self._timeout, self._memory_limit = rules, timeout, memory_limit
        self._mux = Mux(rules.max_frame)
        self._events: list[tuple[Happened, Link, bytes]] = []
        self._starting = True
        self._slowest_join = self._next_tick = self._next_memory_tick = 0.0

    def start(self) -> None:
        """Start the servers, and join every link."""
        for process in self.processes:
            process.start()
        for link in self.links:
            self._dial(link)
        while self.busy():
            self.poll(TICK)
        if self._rules.greeting_delay and not self.processes:
            self.poll(TICK)  # a server that runs in real time gives itself away by going on
        self.links.sort(key=lambda link: link.envs[0])
        self._starting = False

    def busy(self) -> bool:
        """Whether anything is still to happen without a new request."""
        return any(link.awaited or not link.joined for link in self.links) or bool(self._events)

    def request(self, link: Link, *messages: bytes, patience: float = 1.0) -> None:
        """Send messages. Until all are answered, the server may be silent for `patience` times the pool's timeout."""
        if link.connection:
            if not link.awaited or patience * self._timeout > link.patience:
                link.patience = patience * self._timeout
                link.deadline = time.monotonic() + link.patience
            link.awaited += len(messages)
            self._mux.send(link.connection, *messages)

    def poll(self, timeout: float) -> list[tuple[Happened, Link, bytes]]:
        """Wait up to `timeout` seconds, and never longer than a tick, for something to happen."""
        began = time.monotonic()
        traffic = self._mux.poll(0 if self._events else min(timeout, TICK))
        now = time.monotonic()
        self.waited += now - began
        for connection, payloads in traffic:
            link = connection.owner
            if link.connection is not connection:
                continue  # it was given up earlier in this batch
            if isinstance(payloads, str):
                self.fail(link, payloads)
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

    def fail(self, link: Link, reason: str) -> None:
        """Give up a link's connection, and restart its server if that is ours."""
        if link.connection is None:
            return  # it is down already
        server = link.server
        reason = (isinstance(server, ServerProcess) and server.exit_reason()) or reason
        if self._starting:
            raise ServerError(self._start_failure(link, reason))
        self._mux.drop(link.connection)
        link.connection, link.joined, link.awaited, link.deadline = None, False, 0, math.inf
        longest_wait = 30.0 if isinstance(server, Address) else 1.0  # a network may need time to heal
        link.wake_at = time.monotonic() + min(longest_wait, 0.2 * (2**link.strikes - 1))
        self._events.append((Happened.FAULT, link, reason.encode()))
        self.strike(link, reason)
        if isinstance(server, ServerProcess):
            server.start()

    def strike(self, link: Link, reason: str, share: float = 1.0) -> None:
        """Count a fault that hit this share of a link's envs. Setting `strikes` to 0 forgives the earlier ones."""
        link.strikes, link.streak = link.strikes + share, 0
        if link.strikes >= MAX_STRIKES:
            raise ServerError(f"{link} failed {MAX_STRIKES} times in a row, last: {reason}{_log_of(link.server)}")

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
        return f"{link.server} did not accept env {link.envs[0]}: {reason}{self._rules.hint(reason)}"

    def _dial(self, link: Link) -> None:
        link.connection = self._mux.dial(link.server if isinstance(link.server, Address) else link.server.address)
        link.connection.owner = link
        link.connection.backlog = math.inf  # an env has one request under way, and a deadline catches a deaf server
        link.wake_at, link.deadline = math.inf, time.monotonic() + DIAL_TIMEOUT

    def _connected(self, link: Link, now: float) -> None:
        if isinstance(link.server, Address) and not link.seated and self._rules.greeting_delay:
            link.wake_at, link.deadline = now + self._rules.greeting_delay * (1 + link.strikes), math.inf
        else:
            self._greet(link, now)

    def _greet(self, link: Link, now: float) -> None:
        ours = self._starting and isinstance(link.server, ServerProcess)
        extra = START_TIMEOUT if ours else 3 * self._slowest_join
        link.greeted_at, link.wake_at = now, math.inf
        self.request(link, self._rules.greeting(link), patience=1 + extra / self._timeout)

    def _answered(self, link: Link, payloads: list[bytes], now: float) -> None:
        due = link.awaited
        link.awaited -= sum(payload[:1] != MORE for payload in payloads) if link.seated else len(payloads)
        if not due or link.awaited < 0:
            self.fail(link, UNASKED)
            return
        link.heard_at, link.deadline = now, now + link.patience if link.awaited else math.inf
        if link.joined:
            self._events += [(Happened.ANSWERED, link, payload) for payload in payloads if payload != MORE]
            link.streak += 1
            if link.streak == FORGIVE_AFTER:
                link.strikes = 0
        elif not link.awaited:
            self._join(link, payloads[-1], now)

    def _join(self, link: Link, answer: bytes, now: float) -> None:
        if self._starting and not link.seated:
            if self._rules.offers_seats(answer):
                link.seated = True
                self._greet(link, now)
                return
            others = [Link(link.server, range(env, env + 1), seated=False) for env in link.envs[1:]]
            link.envs = link.envs[:1]
            self.links += others
            for other in others:
                self._dial(other)
        try:
            self._rules.welcome(link, answer)
        except ProtocolError as error:
            if self._starting:
                raise ProtocolError(f"the server of {link} {error}") from None
            self.fail(link, str(error))
            return
        link.joined = True
        if self._starting:
            self._slowest_join = max(self._slowest_join, now - link.greeted_at)
        self._events.append((Happened.JOINED, link, b""))

    def _tick(self, now: float) -> None:
        """`now` is a time before the last read: what was due by then and has not come is late."""
        weigh = self._memory_limit and now >= self._next_memory_tick
        if weigh:
            self._next_memory_tick = now + MEMORY_TICK
        for link in self.links:
            process = link.server if isinstance(link.server, ServerProcess) and link.connection else None
            if process and (reason := process.exit_reason()):
                self.fail(link, reason)
            elif process and weigh and tree_memory(process.pid) > (self._memory_limit or 0):
                self.fail(link, "passed the server memory limit")
            elif now > link.deadline and not self._in_a_queue(link, now):
                self.fail(link, "no answer in time")
            elif now >= link.wake_at:
                if link.connection:
                    self._greet(link, now)
                else:
                    self._dial(link)
        if self.on_tick:
            self.on_tick()

    def _in_a_queue(self, link: Link, now: float) -> bool:
        """Whether its server is busy answering other links. Each of them may take its turn first."""
        others = [other for other in self.links if other.server == link.server and other is not link]
        busy = any(now < other.heard_at + link.patience for other in others)
        return busy and now < link.deadline + len(others) * link.patience


def _log_of(server: ServerProcess | Address) -> str:
    lines = server.last_lines() if isinstance(server, ServerProcess) else ""
    return f"\nThe server's last log lines:\n{lines}" if lines else ""
