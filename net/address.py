"""TCP addresses: reading them from a command line, and listening on one."""

import os
import re
import socket
from typing import NamedTuple

from ppomux.net.errors import PpomuxError

LOOPBACK = "127.0.0.1"
_ENTRY = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,9})(?:-([0-9]{1,9}))?")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_addresses(text: str) -> list[Address]:
    """Expand a list such as `host:3100-3119,host2:3100`."""
    addresses = []
    for entry in text.strip(", ").split(","):
        match = _ENTRY.fullmatch(entry.strip())
        if not match:
            raise PpomuxError(f"bad address {entry.strip()!r}: expected HOST:PORT or HOST:FIRST-LAST")
        first, last = int(match[3]), int(match[4] or match[3])
        if not 1 <= first <= last <= 65535:
            raise PpomuxError(f"bad address {entry.strip()!r}: ports run upwards, from 1 to 65535")
        addresses += [Address(match[1] or match[2], port) for port in range(first, last + 1)]
    return addresses


def resolve(address: Address) -> Address:
    """Replace the host's name with its number, so that no later dial waits for DNS. IPv4 goes first."""
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        raise PpomuxError(f"unknown host {address.host!r}: {error}") from None
    best = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return Address(str(best[4][0]), address.port)


def family(address: Address) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address.host else socket.AF_INET


def listen(address: Address) -> socket.socket:
    """Open a listening socket. Port 0 takes a free one."""
    if not 0 <= address.port <= 65535:
        raise PpomuxError(f"bad port {address.port}: ports run from 1 to 65535")
    address = resolve(address._replace(host=address.host.strip().removeprefix("[").removesuffix("]")))
    try:
        return socket.create_server(address, family=family(address), backlog=socket.SOMAXCONN)
    except OSError as error:
        raise PpomuxError(f"cannot listen on {address}: {os.strerror(error.errno or 0)}") from None
