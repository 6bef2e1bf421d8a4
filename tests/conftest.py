import gc
import sys

import pytest
import torch
from hypothesis import settings

from ppomux.commands import cli
from tests.helpers import served

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_collection_finish():
    """What the tests have imported lives to the end, so the garbage collector need not search it again and again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _fewer_processes(monkeypatch):
    """Starting a server is most of a small test's time. Tests that want several say so."""
    monkeypatch.setattr("ppomux.envs.vector.usable_cores", lambda: 1)


@pytest.fixture(scope="session")
def fast_server():
    with served("--env-id", "T1Stand-v0") as address:
        yield address


@pytest.fixture
def ppomux(monkeypatch, capsys):
    """Runs the command in this process and returns its output."""

    def run(line):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["ppomux", *line.split()])
        cli.main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def refusal(ppomux):
    """Runs a command that must fail with one line, and returns that line."""

    def run(line):
        with pytest.raises(SystemExit) as caught:
            ppomux(line)
        message = caught.value.code
        assert message.startswith("error: ") and "\n" not in message
        return message

    return run
