"""A failing server costs only the episodes on it."""

import itertools
import os
import re
import signal

import numpy as np
import pytest

from ppomux import envs
from ppomux.envs.remote import wire
from ppomux.envs.remote.driver import RemoteDriver
from ppomux.net import pool
from ppomux.net.address import LOOPBACK, Address, listen
from ppomux.net.framing import frame
from tests.helpers import COUNTER, alive, free_port, served, tampering_proxy, time_out, wait_for

TAMPERINGS = {
    "hang-up": lambda answer: None,
    "garbage": lambda answer: frame(b"\xff(not a percept"),
    "oversized frame": lambda answer: b"\x7f\xff\xff\xff",
    "NaN": lambda answer: frame(re.sub(rb"\(ax [^)]+", b"(ax nan", answer, count=1)),
    "two answers": lambda answer: frame(answer) * 2,
    "silence": lambda answer: b"",
}


def faulted(info):
    return info.get("fault", np.zeros(1, bool))


@pytest.mark.parametrize("kind", TAMPERINGS)
def test_a_bad_answer_cuts_one_episode(kind, fast_server, caplog):
    armed = []

    def tamper(answer):
        return TAMPERINGS[armed.pop()](answer) if armed else frame(answer)

    actions = np.zeros((2, 23))
    with (
        tampering_proxy(fast_server, tamper) as proxy,
        envs.make("T1Stand-v0", 2, connect=f"{fast_server},{proxy}", step_timeout=100) as env,
    ):
        env.reset(seed=0)
        before = env.step(actions)[0]
        armed.append(kind)
        time_out(env, [1], when=lambda: kind == "silence")
        obs, rewards, terminated, truncated, info = env.step(actions)
        assert info["fault"].tolist() == truncated.tolist() == [False, True] and not terminated.any()
        assert (obs[1] == before[1]).all() and rewards[1] == 0 and rewards[0] > 1
        assert env.step(actions)[1][1] == 0  # the reset
        assert (env.step(actions)[1] > 1).all() and env.faults == 1
    assert "env 1" in caplog.text


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_server_is_replaced_with_its_children(number):
    kwargs = {"length": 1000, "child": True}
    with envs.make(COUNTER, 4, env_kwargs=kwargs, envs_per_server=2) as env:
        children = env.reset()[1]["child"].tolist()
        old, actions = env.server_pids, np.zeros((4, 1))
        os.kill(old[0], number)
        time_out(env, [0], when=lambda: number == signal.SIGSTOP)
        assert env.step(actions)[4]["fault"].tolist() == [True, True, False, False]
        env.step(actions)
        assert env.step(actions)[0][:, 0].tolist() == [1, 1, 3, 3]
        assert env.server_pids[0] != old[0] and env.server_pids[1] == old[1]
        wait_for(lambda: [alive(pid) for pid in (old[0], *children)] == [False, False, False, True, True])


def test_the_others_keep_stepping_while_one_is_frozen(monkeypatch):
    monkeypatch.setattr(RemoteDriver, "stop_grace", 0)
    with envs.make(COUNTER, 2, env_kwargs={"length": 1000}, envs_per_server=1) as env:
        env.reset()
        os.kill(env.server_pids[0], signal.SIGSTOP)
        env.send(np.zeros((2, 1)))
        for step in range(1, 50):
            obs, *_, info = env.recv()
            assert info["env_id"].tolist() == [1] and obs[0, 0] == step
            env.send(np.zeros((1, 1)), [1])


def test_a_leaking_server_is_restarted():
    kwargs = {"length": 10**9, "trouble": "leak", "at": 2}
    with envs.make(COUNTER, env_kwargs=kwargs, server_memory_limit=250 << 20) as env:
        env.reset()
        old = env.server_pids
        wait_for(lambda: faulted(env.step(np.zeros((1, 1)))[4]).any())
        assert env.server_pids != old


def test_a_recurring_fault_ends_with_the_servers_log(monkeypatch):
    monkeypatch.setattr(pool, "MAX_STRIKES", 3)
    with envs.make(COUNTER, env_kwargs={"trouble": "crash", "at": 2}) as env:
        env.reset()
        with pytest.raises(envs.ServerError, match=r"(?s)failed 3 times in a row.*the toy's last words"):
            for _ in range(20):
                env.step(np.zeros((1, 1)))


def test_a_server_that_ignores_the_beam_is_named(fast_server, monkeypatch):
    monkeypatch.setattr(pool, "MAX_STRIKES", 1)
    stuck = tampering_proxy(fast_server, lambda answer: frame(re.sub(rb"\(p [^)]+", b"(p -3.0 21.0 0.67", answer)))
    with (
        stuck as proxy,
        envs.make("T1Stand-v0", connect=proxy) as env,
        pytest.raises(envs.ServerError, match="only before kick-off"),
    ):
        env.reset()


def test_an_exception_in_the_env_comes_with_its_traceback():
    with envs.make(COUNTER, env_kwargs={"trouble": "raise", "at": 1}) as env:
        env.reset()
        with pytest.raises(envs.SimulatorError, match=r"(?s)toys\.py.*in misbehave.*KeyError.*own bug"):
            env.step(np.zeros((1, 1)))


def test_a_refusal_is_not_hidden_by_its_hang_up_while_another_server_is_slow():
    with served("--env-id", "CartPole-v1") as refusing, listen(Address(LOOPBACK, 0)) as silent:
        addresses = f"{refusing},{LOOPBACK}:{silent.getsockname()[1]}"
        with pytest.raises(envs.PpomuxError, match="for a Gymnasium env"):
            envs.make("T1Walk-v0", 2, connect=addresses)


def test_start_up_refusals(fast_server):
    with (
        served("--env-id", "tests.toys:Sized-v0") as one,
        served("--env-id", "tests.toys:Sized-v0", "--env-kwargs", "size=2") as two,
    ):
        newer = tampering_proxy(one, lambda answer: frame(answer.replace(wire.GREETINGS[1], wire.MAGIC + b"\3\0")))
        with newer as proxy:
            for env_id, address, message in [
                ("Sized-v0", f"{one},{two}", "another action space"),
                ("Sized-v0", proxy, "protocol version 3, not 1"),
                ("Other-v0", one, "serves Sized-v0, not Other-v0"),
                ("Sized-v0", fast_server, "A RoboCup server needs a robot task"),
                ("T1Walk-v0", one, "for a Gymnasium env"),
                ("T1Walk-v0", f"127.0.0.1:{free_port()}", "cannot reach .*refused"),
                ("tests.toys:Wordy-v0", None, "unsupported space Text"),
            ]:
                with pytest.raises(envs.PpomuxError, match=message):
                    envs.make(env_id, 2, connect=address)
        with envs.make("Sized-v0", 2, connect=one) as env:  # a client needs no copy of the env's code
            env.reset()
            assert list(itertools.chain(*env.step(np.ones((2, 1)))[0])) == [1, 1, 1, 1]
