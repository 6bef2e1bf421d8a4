"""`ppomux sweep` and `ppomux compare`."""

import json
import runpy
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from PIL import Image

from ppomux.algos.ppo_continuous import Args
from ppomux.algos.support import checkpoint
from ppomux.algos.support.board import Board
from ppomux.algos.support.launch import parse
from ppomux.commands import sweep
from ppomux.commands.compare import Estimate
from tests.helpers import COUNTER, PPOMUX, ROOT, SMALL, running, train, wait_for


def test_a_sweep_survives_a_failure_and_a_stop_and_then_does_only_what_is_left(ppomux, capsys):
    line = f"sweep --env-id {COUNTER} {SMALL} --total-timesteps 64 --seeds 5 --jobs 2 --vary env-kwargs pay=2"
    line += ' gate=open {"trouble":"raise","at":1} --step-timeout 500'
    with running([*PPOMUX, *line.split()]) as process:
        assert "the toy's own bug" in next(line for line in process.stdout if line.startswith("Failed"))
        wait_for(lambda: any("Saved" in log.read_text() for log in Path("runs/sweep").glob("*pay*.log")))
        process.send_signal(signal.SIGTERM)
        assert "Stopped" in process.stdout.read() and process.wait() == 130
    (done,) = Path("runs/sweep").glob("*pay*__5")
    stamp = (done / "last.pt").stat().st_mtime_ns
    Path("open").touch()
    with pytest.raises(SystemExit, match="1 of 3 runs failed"):
        ppomux(line)
    output = capsys.readouterr().out
    assert "1 of 3 runs are done already" in output and "gate='open'" in output and "pay=2" in output
    assert (done / "last.pt").stat().st_mtime_ns == stamp
    (failed,) = Path("runs/sweep").glob("*raise*.log")
    assert "Starting from" in failed.read_text()  # it was resumed
    assert "the toy's own bug" in output


def planned(line):
    _, varied, common = sweep._sort_flags(line.split("|"))
    return sweep.plan(sweep.Options(seeds=(1, 2)), varied, common)


def test_a_plan_is_the_product_and_a_folder_stands_for_its_flags():
    jobs = planned("--vary|hidden|8 8|4|--vary|norm_obs|true|False|--vary|ent-coef|-1e-3|--init-log-std|-2")
    runs = [parse(Args, job.words) for job in jobs]
    expected = [(seed, hidden, on) for seed in (1, 2) for hidden in ((8, 8), (4,)) for on in (True, False)]
    assert [(args.seed, args.hidden, args.norm_obs) for args in runs] == expected
    assert {(args.ent_coef, args.init_log_std) for args in runs} == {(-1e-3, -2)}
    jobs[0].folder.mkdir(parents=True)
    same = "--hidden|8|8|--ent-coef=-0.001|--init-log-std|-2"
    assert planned(f"{same}|--threads|1")[0].folder == jobs[0].folder != planned(f"{same}|--gamma|0.5")[0].folder


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--vary gamma 0.9 2", "--gamma must be from 0 to 1"),
        ("--vary gama 0.9", "did you mean gamma"),
        ("--vary gamma", "and then its values"),
        ("--gamma 0.5 --vary gamma 0.9", "both given and varied"),
        ("--seed 3", "it takes --seeds"),
        ("--vary gamma" + " 1" * 60 + " --vary gae-lambda" + " 1" * 60, "10,000 runs"),
    ],
)
def test_a_bad_sweep_starts_nothing(flags, cause, refusal):
    assert cause in refusal(f"sweep {flags}") and not Path("runs").exists()


@pytest.fixture
def make_run():
    """Copies of one real run, with other flags and with curves that end at a chosen score."""
    train(f"--env-id {COUNTER} {SMALL} --total-timesteps 32 --run-dir model")
    saved = checkpoint.load(Path("model/last.pt"))

    def make(score, **flags):
        (folder := Path("all", str(len(list(Path().glob("all/*")))))).mkdir(parents=True)
        shutil.copy("model/args.json", folder)
        contents = {name: value for name, value in saved.items() if name != "path"} | {"args": saved["args"] | flags}
        (folder / "last.pt").write_bytes(checkpoint.serialize(contents))
        with Board(folder, 0, Args()) as board:
            for step, value in ((16, 10), (32, score)):
                board.add(step, {"charts/return_last_100": value})

    return make


def test_groups_get_welchs_verdict(make_run, ppomux, caplog):
    scores = {0.9: [50, 52, 54, 51], 0.8: [49, 53, 45], 0.7: [30, 33, 29], 0.6: [11]}
    for gamma, theirs in scores.items():
        for seed, score in enumerate(theirs):
            make_run(score, gamma=gamma, seed=seed, exp_name=f"${seed}")
    make_run(0, gamma=0.9, seed=9, total_timesteps=64)
    rows = json.loads(ppomux("compare all all/0 --json"))["envs"]["Counter-v0"]
    assert [(row["flags"]["gamma"], row["verdict"], row["worst_seed"]) for row in rows] == [
        (0.9, "best", 0),
        (0.8, "cannot be told apart", 2),
        (0.7, "worse", 2),
        (0.6, "too few seeds", 0),
    ]
    low, high = scipy.stats.ttest_1samp(scores[0.9], 0).confidence_interval()
    assert rows[0]["ci95"] == pytest.approx((high - low) / 2) and "has not finished" in caplog.text
    gap = Estimate.total([(1, Estimate.of(scores[0.9])), (-1, Estimate.of(scores[0.8]))])
    welch = scipy.stats.ttest_ind(scores[0.9], scores[0.8], equal_var=False).confidence_interval()
    assert (gap.mean - gap.margin(), gap.mean + gap.margin()) == pytest.approx(welch)
    output = ppomux("compare all --lowest --out curves.png")
    assert "gamma=0.6" in output.splitlines()[2] and np.std(Image.open("curves.png")) > 5


def test_across_envs_each_counts_alike_whatever_its_units(make_run, ppomux, refusal):
    for env, unit, steps in (("A-v0", 1, 16), ("B-v0", 1000, 32)):
        for gamma, gain in ((0.9, 8), (0.8, 4)):
            for seed in range(3):
                make_run(10 + unit * (gain + (seed - 1) / 4), env_id=env, gamma=gamma, seed=seed, total_timesteps=steps)
    rows = json.loads(ppomux("compare all --json"))["across_envs"]
    assert [(row["settings"], row["mean"], row["verdict"]) for row in rows] == [
        ("gamma=0.9", pytest.approx(1), "best"),
        ("gamma=0.8", pytest.approx(0.5), "worse"),
    ]
    assert "0.75 ±" in ppomux("compare all --reference A-v0=26")
    assert "names C-v0" in refusal("compare all --reference C-v0=1") and "neither" in refusal("compare nowhere")


def test_the_tuning_example_runs_and_goes_on(monkeypatch, capsys):
    flags = f"--env-id {COUNTER} --total-timesteps 1 --trials 1 --seeds 1"
    monkeypatch.setattr(sys, "argv", ["tune.py", *flags.split()])
    studies = [runpy.run_path(str(ROOT / "examples/tune.py"))["study"] for _ in range(2)]
    assert len(studies[1].trials) == 2 and "Best return 3: --learning-rate" in capsys.readouterr().out
