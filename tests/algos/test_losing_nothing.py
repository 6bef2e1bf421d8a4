"""No command destroys or loses what it was not asked to."""

import errno
import json
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import ppomux as package
from ppomux.algos.support import checkpoint, evaluation, folder
from ppomux.algos.support.run import Run
from ppomux.algos.support.stopping import Stop
from tests.algos.test_runs import after_step
from tests.helpers import COUNTER, PRETRAINED, ROOT

TOY = {"env_id": COUNTER, "num_envs": 1, "num_steps": 32, "hidden": 8, "eval_interval": 0, "total_timesteps": 32}
WALK = PRETRAINED / "t1_walk.pt"


def test_a_run_follows_its_folder_when_that_is_moved(monkeypatch):
    def move(run):
        Path("run").rename("old")
        Path("run").mkdir()
        Path("run/last.pt").write_text("another run's")

    after_step(monkeypatch, 32, move)
    result = package.train(**TOY | {"total_timesteps": 96}, checkpoint_interval=32, run_dir="run")
    assert result.folder.name == "old" and package.load("old").step == 96
    assert [path.read_text() for path in Path("run").iterdir()] == ["another run's"]


def test_a_run_that_never_began_removes_only_its_own_files(monkeypatch):
    def interrupted(*_):
        Path("run/notes.txt").touch()
        raise Stop("test")

    monkeypatch.setattr(Run, "begin", interrupted)
    with pytest.raises(KeyboardInterrupt):
        package.train(**TOY, run_dir="run")
    assert os.listdir("run") == ["notes.txt"]


def test_the_folder_of_a_run_that_was_killed_before_its_first_checkpoint_starts_again(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Run, "begin", lambda *_: [shutil.copytree("run", name) for name in "ab"] and 1 / 0)
        with pytest.raises(ZeroDivisionError):
            package.train(**TOY, run_dir="run")
    assert (
        package.train(**TOY, run_dir="a").step == 32
        and package.train(algorithm="ppo_continuous", resume="b").step == 32
    )


def test_a_wrong_init_from_is_refused_before_a_search(monkeypatch, refusal):
    monkeypatch.setattr(evaluation, "search", None)
    assert "but T1GetUp-v0 has" in refusal(f"train --env-id T1GetUp-v0 --init-from {WALK} --num-envs 1")


def test_checkpoints_are_pruned_by_their_step():
    package.train(**TOY | {"total_timesteps": 96}, checkpoint_interval=32, keep_checkpoints=3, run_dir="run")
    for age, path in enumerate(sorted(Path("run/checkpoints").iterdir())):  # as a copy may leave them
        os.utime(path, (1e9 - age, 1e9 - age))
    package.train(resume="run", total_timesteps=128)
    assert [checkpoint.load(path)["step"] for path in sorted(Path("run/checkpoints").iterdir())] == [64, 96, 128]


def test_evaluations_that_a_spreadsheet_has_saved_again_are_kept():
    shutil.copytree(ROOT / "tests/fixtures/format-2/continuous", "run")
    theirs = Path("run/evaluations.csv").read_text().replace(",", ";").replace(".", ",").encode("utf-16")
    Path("run/evaluations.csv").write_bytes(theirs)
    package.train(resume="run", total_timesteps=96)
    assert Path("run/evaluations-1.csv").read_bytes() == theirs
    assert Path("run/evaluations.csv").read_text().splitlines()[1].startswith("96,")


def test_an_output_never_replaces_a_file_of_another_kind(refusal):
    shutil.copytree(ROOT / "tests/fixtures/format-2/continuous", "run")
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    Path("link.npz").symlink_to("run/last.pt")
    for command in ("eval run --csv run/best.pt", "eval run --csv run/evaluations.csv", "export run --out link.npz"):
        assert "would be lost" in refusal(command)
    assert before == {path: path.read_bytes() for path in Path("run").iterdir()}


def test_an_output_is_written_through_a_link_or_a_pipe_and_keeps_its_mode(ppomux):
    Path("private.npz").touch(0o600)
    Path("link.npz").symlink_to("private.npz")
    os.mkfifo("pipe.npz")
    ppomux(f"export {WALK} --out link.npz")
    assert Path("link.npz").is_symlink() and stat.S_IMODE(Path("private.npz").stat().st_mode) == 0o600
    with ThreadPoolExecutor() as threads:
        piped = threads.submit(Path("pipe.npz").read_bytes)
        ppomux(f"export {WALK} --out pipe.npz")
    assert Path("pipe.npz").is_fifo() and len(piped.result()) == Path("private.npz").stat().st_size > 1000


def test_eval_prints_its_result_even_where_it_cannot_write(ppomux, monkeypatch, caplog):
    def read_only(descriptor):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(folder.os, "fsync", read_only)
    assert json.loads(ppomux(f"eval --env-id {COUNTER} --policy zero --episodes 1 --json"))["mean_return"] == 3
    assert "Read-only" in caplog.text and "--csv" in caplog.text


def test_the_callers_generators_are_left_as_they_were():
    torch.manual_seed(5)
    np.random.seed(5)
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    package.load(package.train(**TOY).folder)
    assert torch.equal(before[0], torch.get_rng_state()) and (before[1] == np.random.get_state()[1]).all()


def test_two_runs_in_one_process_are_refused(monkeypatch):
    def second(run):
        with ThreadPoolExecutor() as threads, pytest.raises(package.PpomuxError, match="give each a process"):
            threads.submit(package.train, **TOY).result()
        Path("refused").touch()

    after_step(monkeypatch, 32, second)
    assert package.train(**TOY).step == 32 and Path("refused").exists()
