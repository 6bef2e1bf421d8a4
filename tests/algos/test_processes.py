"""Signals, limits and faults, against a real trainer process."""

import os
import signal
import sys
import time
import types
from pathlib import Path

import psutil
import pytest
import torch

from ppomux.algos.support import checkpoint, hardware
from ppomux.algos.support.curves import read_curves
from tests.algos.test_runs import after_step
from tests.helpers import (
    COUNTER,
    ENVIRONMENT,
    PPOMUX,
    ROOT,
    SMALL,
    alive,
    running,
    servers_of,
    time_out,
    train,
    wait_for,
)

SCRIPT = [sys.executable, ROOT / "algos/ppo_continuous.py"]
RUN, LAST = Path("run"), Path("run/last.pt")


def trainer(flags):
    return running([*SCRIPT, *f"--env-id T1Stand-v0 {SMALL} --run-dir run {flags}".split()])


def logged_step(folder=RUN):
    return points[-1].step if (points := read_curves(folder).get("charts/SPS")) else 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_exits_even_while_a_server_is_frozen(number):
    with trainer("--step-timeout 500") as process:
        wait_for(logged_step)
        children = psutil.Process(process.pid).children(recursive=True)
        servers_of(process.pid)[0].suspend()
        process.send_signal(number)
        output, _ = process.communicate()
    assert process.returncode == 0 and f"Stopped by {number.name}" in output and "Traceback" not in output
    assert checkpoint.load(LAST)["step"] == logged_step() and not any(map(alive, children))


def test_sigusr1_saves_and_after_sigkill_nothing_is_left_and_the_run_resumes(refusal):
    with trainer("--cpus 1") as process:
        wait_for(logged_step)
        process.send_signal(signal.SIGUSR1)
        saved = wait_for(lambda: checkpoint.load(LAST)["step"])
        wait_for(lambda: logged_step() > saved)
        assert "in use" in refusal("train --resume run")
        children = psutil.Process(process.pid).children(recursive=True)
        assert len({tuple(p.cpu_affinity()) for p in (psutil.Process(process.pid), *children)}) == 1
        assert len(children[0].cpu_affinity()) == 1
        servers_of(process.pid)[0].suspend()
        process.kill()
        wait_for(lambda: not any(map(alive, children)))
    saved = checkpoint.load(LAST)["step"]
    train(f"--resume run --total-timesteps {saved + 32}")
    assert [point.step for point in read_curves(RUN)["charts/SPS"]] == list(range(32, saved + 33, 32))


def test_an_exception_in_the_trainer_leaves_no_server(monkeypatch):
    servers = []
    monkeypatch.setattr(
        "ppomux.algos.ppo_continuous.update", lambda *_: servers.extend(servers_of(os.getpid())) or 1 / 0
    )
    with pytest.raises(ZeroDivisionError):
        train(f"--env-id T1Stand-v0 {SMALL}")
    assert servers and not any(map(alive, servers))


def test_a_run_outlives_a_killed_and_a_frozen_server(monkeypatch):
    def sabotage(run):
        for pid, number in zip(run.envs.server_pids, (signal.SIGKILL, signal.SIGSTOP), strict=False):
            os.kill(pid, number)
        time_out(run.envs, [1])

    after_step(monkeypatch, 48, sabotage)
    train(f"--env-id T1Stand-v0 {SMALL} --num-envs 3 --envs-per-server 1 --total-timesteps 192 --run-dir run")
    assert logged_step() == 192 and read_curves(RUN)["faults/total"][-1].value == 2


def test_a_second_signal_ends_a_run_whose_teacher_hangs():
    flags = f"imitate {__name__}:hanging --env-id {COUNTER} --num-envs 1 --eval-interval 0 --run-dir run"
    with running([*PPOMUX, *flags.split()]) as process:
        wait_for(Path("hanging").exists)
        process.send_signal(signal.SIGTERM)
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate()
    assert process.returncode == 0 and "Saved run/last.pt" in output, output


def hanging(obs):
    if len(obs) > 50:  # in training, and not when it is tried
        Path("hanging").touch()
        time.sleep(1e6)
    return obs[:, :1]


def test_updates_take_only_the_cores_that_are_idle(monkeypatch):
    monkeypatch.setattr(hardware, "usable_cores", lambda: 8)
    threads, counts = hardware.UpdateThreads(torch.nn.Linear(1000, 1000), None), []
    for busy in (0, 5, 8, 8):
        monkeypatch.setattr(hardware, "time", types.SimpleNamespace(monotonic=iter([0, 1]).__next__))
        monkeypatch.setattr(hardware, "_seconds_of_others", iter([0, busy]).__next__)
        with threads:
            counts.append(torch.get_num_threads())
    assert counts == [1, 8, 3, 1]


def test_the_memory_limit_saves_and_stops():
    flags = f"--env-id {COUNTER} --num-envs 1 --env-kwargs trouble=leak at=100 length=100 --memory-limit 900M"
    with trainer(flags) as process:
        output, _ = process.communicate()
    assert process.returncode == 1 and "near its --memory-limit of 900" in output
    assert checkpoint.load(LAST)["step"] == logged_step() > 0


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_two_runs_at_once_and_then_another():
    flags = f"--env-id T1Stand-v0 {SMALL} --cpus 1".split()
    with running([*SCRIPT, *flags]) as first, running([*SCRIPT, *flags]) as second:
        wait_for(lambda: sum(logged_step(folder) > 0 for folder in Path().glob("runs/*")) == 2)
        cores = [psutil.Process(process.pid).cpu_affinity() for process in (first, second)]
        for process in (first, second):
            process.terminate()
            assert process.wait() == 0
    train(" ".join([*flags, "--total-timesteps", "32"]))
    assert cores[0] != cores[1] and len(list(Path().glob("runs/*/last.pt"))) == 3


def test_a_closed_pipe_ends_neither_the_run_nor_in_a_failure():
    environment = {name: value for name, value in ENVIRONMENT.items() if name != "PYTHONUNBUFFERED"}
    with running(
        [*SCRIPT, *f"--env-id {COUNTER} {SMALL} --total-timesteps 64 --run-dir run".split()], env=environment
    ) as process:
        process.stdout.close()
        assert process.wait() == 0 and checkpoint.load(LAST)["step"] == 64


def test_ctrl_c_while_the_command_imports_torch_leaves_no_traceback():
    with running([*PPOMUX, "train"], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        wait_for(lambda: any("libtorch" in part.path for part in psutil.Process(process.pid).memory_maps()))
        process.send_signal(signal.SIGINT)
        assert process.communicate()[0] == "" and process.returncode in (130, -signal.SIGINT)
