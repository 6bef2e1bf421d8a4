import contextlib
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from ppomux import envs
from ppomux.envs.robocup import codec
from ppomux.envs.robocup.tasks.walk import Walk
from ppomux.net.framing import frame
from tests.helpers import Client, stock_server, wait_for


def test_fast_and_stock_server_agree_to_the_last_digit(fast_server):
    rng = np.random.default_rng(0)
    messages = codec.MotorEncoder(Walk.kp, Walk.kd)(Walk.nominal_pose + rng.normal(0, 0.15, (52, 23)))
    messages[0] = codec.beam(7, -2, 0.7) + messages[0]
    messages[20], messages[30] = b"(syn)", b"(lae1 20 30 15 2 1.5)(te1 -5 0 60 1 -2)"  # held, and partial, commands
    percepts = []
    with stock_server() as port:
        time.sleep(4)  # for its first physics step
        for address in (f"127.0.0.1:{port}", fast_server):
            with contextlib.closing(Client(address)) as client:
                client.ask(codec.INIT)
                percepts.append(np.array([codec.parse_percept(client.ask(message)) for message in messages])[1:])
    last_digit = np.where(np.arange(59) < 7, 0.001, 0.01)
    assert (np.abs(percepts[0] - percepts[1]) <= 1.001 * last_digit).all()
    assert percepts[1][0, 4:6] == pytest.approx([-7, -2], abs=0.01) and np.ptp(percepts[1][:, 13:], axis=0).min() > 1


def test_official_servers_wait_idle_through_a_pause_longer_than_their_limit():
    with envs.make("T1Stand-v0", 2, server="official", log_dir="logs", step_timeout=5) as env:
        env.reset(seed=0)
        env.send(np.zeros((2, 23)))
        time.sleep(6.5)  # the stock server drops an agent after 5 s, and our own deadline passes too
        env.recv(2)
        *_, truncated, _ = env.step(np.zeros((2, 23)))
        assert not truncated.any() and env.faults == 0
        wait_for(lambda: all(psutil.Process(pid).status() == psutil.STATUS_SLEEPING for pid in env.server_pids), 5)
    assert "joined the game" in Path("logs/server-1.log").read_text()
    assert [path.name for path in Path().iterdir()] == ["logs"]


def test_connecting_to_a_stock_server_that_has_only_just_started():
    with stock_server() as port:
        with envs.make("T1Stand-v0", 1, connect=f"127.0.0.1:{port}") as env:
            env.reset(seed=0)
            assert env.step(np.zeros((1, 23)))[1][0] > 1.9
        with pytest.raises(envs.ServerError, match="takes only one env"):
            envs.make("T1Stand-v0", 2, connect=f"127.0.0.1:{port}")


ABUSE = {
    "garbage": frame(b"\xff\xfe(("),
    "NaN": frame(b"(he1 nan 0 10 1 0)"),
    "huge gain": frame(b"(he1 0 0 1e30 1 0)"),
    "oversized frame": b"\x7f\xff\xff\xff",
    "flood without reading": frame(b"(syn)") * 20_000,
}


@pytest.mark.parametrize("kind", ABUSE)
def test_a_bad_client_affects_nobody_else(kind, fast_server):
    (message,) = codec.MotorEncoder(Walk.kp, Walk.kd)(Walk.nominal_pose[None])
    calm, bystander, abuser = clients = [Client(fast_server) for _ in range(3)]
    expected = [calm.ask(text) for text in (codec.INIT, *[message] * 9)]
    got = [bystander.ask(text) for text in (codec.INIT, *[message] * 4)]
    abuser.ask(codec.INIT)
    abuser.ask(b"(lle4 30 0 7 7 0)")  # other gains, in the model that all share
    with contextlib.suppress(ConnectionError):
        abuser.sock.sendall(ABUSE[kind])
    got += [bystander.ask(message) for _ in range(5)]
    assert got == expected
    with contextlib.suppress(ConnectionError):
        abuser.file.read()  # returns, since the server has hung up
    for client in clients:
        client.close()
