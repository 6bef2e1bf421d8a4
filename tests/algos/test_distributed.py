import signal
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch

from ppomux.algos.support import checkpoint, ranks
from ppomux.algos.support.curves import read_curves
from tests.algos import rank_checks
from tests.helpers import COUNTER, ROOT, SMALL, alive, torchrun, train, wait_for

FLAKY = """
import os, torch
from ppomux.algos import ppo_continuous as ppo
if os.environ["RANK"] == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    next(torch.distributed.rendezvous("env://"))[0].wait(["ppomux-word-0"])  # until rank 0 has arrived
    os._exit(1)
ppo.launch(ppo.Args, ppo.main)
"""


def test_ranks_agree_with_each_other_and_with_one_process():
    with torchrun(rank_checks.__file__) as process:
        output, _ = process.communicate()
    assert process.returncode == 0, output
    first, second = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["league"]["rating"] != 1000 and len(first["league"]["pool"]) == 2
    for name, rows in rank_checks.ROWS.items():
        torch.testing.assert_close(first[name], rank_checks.one_update(rows, [0, 1], 1), rtol=1e-4, atol=1e-5)
    assert [point.step for point in read_curves(Path("continuous"))["charts/SPS"]] == [64, 128, 192, 256]
    assert len(list(Path("continuous").glob("events*[0-9]"))) == 1
    train("--resume continuous --total-timesteps 288")  # with one rank
    assert checkpoint.load(Path("continuous/last.pt"))["step"] == 288


def test_a_killed_rank_takes_the_job_down_and_a_restart_resumes_it():
    flags = f"--env-id T1Stand-v0 {SMALL} --total-timesteps 1280 --checkpoint-interval 64".split()
    with torchrun("--max-restarts", 1, ROOT / "algos/ppo_continuous.py", *flags) as process:
        wait_for(lambda: len(list(Path().glob("runs/*/checkpoints/*.pt"))) > 1)
        agent = psutil.Process(process.pid)
        everyone = agent.children(recursive=True)
        agent.children()[-1].kill()
        wait_for(lambda: not any(map(alive, everyone)))
        output, _ = process.communicate()
    (folder,) = Path("runs").iterdir()
    assert process.returncode == 0 and "restarted this job" in output and "forcefully" not in output, output
    assert [point.step for point in read_curves(folder)["charts/SPS"]] == list(range(64, 1281, 64))
    assert len(list(folder.glob("args-from-*"))) == 2


def test_ranks_meet_although_one_died_before_it_joined(monkeypatch):
    store, paused = torch.distributed.HashStore(), threading.Semaphore(0)
    monkeypatch.setattr(ranks, "time", types.SimpleNamespace(sleep=lambda _: paused.release()))
    with ThreadPoolExecutor() as threads:
        for rank in (0, 1):  # what the first attempt has left behind, where only rank 0 got as far as this
            store.set(f"ppomux-word-{rank}", "old")
            store.set(f"ppomux-seen-{rank}", "old")
        names = []
        for _ in range(2):
            early = threads.submit(ranks._attempt, store, 0, 2)
            paused.acquire()  # rank 0 has looked, and waits
            assert not early.done()
            names.append(ranks._attempt(store, 1, 2))
            assert early.result() == names[-1]
            paused = threading.Semaphore(0)
    assert names[0] != names[1]


def test_a_job_goes_on_after_an_early_death_and_any_rank_takes_sigusr1_and_torchruns_death_saves():
    Path("flaky.py").write_text(FLAKY)
    last = Path("run/last.pt")
    with torchrun("--max-restarts", 1, "flaky.py", *f"--env-id {COUNTER} {SMALL} --run-dir run".split()) as process:
        wait_for(lambda: read_curves(last.parent).get("charts/SPS"))
        workers = psutil.Process(process.pid).children()
        next(worker for worker in workers if worker.environ()["RANK"] == "1").send_signal(signal.SIGUSR1)
        saved = wait_for(lambda: checkpoint.load(last)["step"])
        wait_for(lambda: read_curves(last.parent)["charts/SPS"][-1].step > saved)
        process.send_signal(signal.SIGUSR1)
        wait_for(lambda: not any(map(alive, workers)))
    assert checkpoint.load(last)["step"] > saved
