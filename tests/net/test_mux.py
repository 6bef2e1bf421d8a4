import os

import pytest

from ppomux.net import mux as mux_module
from ppomux.net.address import LOOPBACK, Address, listen
from ppomux.net.mux import Mux
from tests.helpers import Client, free_port


@pytest.fixture
def loop():
    """A Mux, and the address that it listens on."""
    with listen(Address(LOOPBACK, 0)) as listener:
        mux = Mux(1 << 25, listener)
        yield mux, Address(*listener.getsockname())
        mux.close()


def next_event(mux):
    while not (events := mux.poll(1)):
        pass
    return events[0]


def test_a_frame_larger_than_the_socket_buffers_arrives_whole(loop):
    mux, address = loop
    connection, payload = mux.dial(address), os.urandom(20 << 20)
    assert next_event(mux) == (connection, [])
    mux.send(connection, payload)
    assert connection.unsent
    assert next_event(mux)[1] == [payload]


def test_a_refused_dial_is_reported(loop):
    mux, _ = loop
    connection = mux.dial(Address(LOOPBACK, free_port()))
    assert next_event(mux) == (connection, "connection refused")


def test_a_peer_that_never_reads_is_dropped(loop):
    mux, address = loop
    client = Client(address)
    client.sock.sendall(b"\0\0\0\1x")
    connection, _ = next_event(mux)
    for _ in range(100):
        mux.send(connection, bytes(1 << 20))
    assert next_event(mux) == (connection, "stopped reading")
    client.close()


def test_connections_beyond_the_limit_are_closed(loop, monkeypatch):
    mux, address = loop
    monkeypatch.setattr(mux_module, "MAX_CONNECTIONS", 2)
    clients = [Client(address) for _ in range(3)]
    clients[1].sock.sendall(b"\0\0\0\1x")
    assert next_event(mux)[1] == [b"x"]
    assert clients[2].read() == b""
    for client in clients:
        client.close()
