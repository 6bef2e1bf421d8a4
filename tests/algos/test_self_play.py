"""Training against opponents, and all that follows such a run."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import ppomux as library
from ppomux.algos import ppo_hybrid, ppo_recurrent
from ppomux.algos.support import checkpoint, evaluation
from ppomux.algos.support.curves import read_curves
from ppomux.algos.support.folder import RunFolder
from ppomux.algos.support.options import RunArgs
from ppomux.envs.trials import Episode
from tests.helpers import SMALL, docs_code, train

GUESS = "--env-id tests.games:tests/guess-v0"
QUICK = "--num-envs 16 --num-steps 16 --update-epochs 4 --hidden 8 --learning-rate 1e-2 --no-animate"


def match(ppomux, line):
    return json.loads(ppomux(f"eval {line} --json"))["opponents"]


def test_self_play_learns_both_sides_and_its_pool_resumes(ppomux, refusal):
    flags = "--self-play --pool-size 3 --snapshot-interval 512 --eval-episodes 20 --eval-interval 2048"
    train(f"{GUESS} {QUICK} {flags} --total-timesteps 4096 --run-dir run --eval-opponent tests.games:no_guess")
    policy = library.load("run")
    left, right = (policy(np.zeros(1), {"agent": agent})[0] for agent in ("left", "right"))
    assert left > 0.25 and right < -0.25
    with pytest.raises(library.PpomuxError, match="which of left, right"):
        policy(np.zeros(1))
    curves, saved = read_curves(Path("run")), checkpoint.load(Path("run/last.pt"))
    assert curves["eval/1_tests.games:no_guess/win_rate"][-1].value == 1 == saved["best_return"]
    assert curves["self_play/rating"][-1].value > 1050 and not any(tag.startswith("opponents/") for tag in curves)
    assert max(point.value for point in curves["charts/transitions"]) <= 16 * 12  # none is an opponent's
    assert saved["description"]["wiring"]["critic_inputs"] == 3

    Path("crash").touch()
    train("--resume run --total-timesteps 4352 --eval-interval 0")
    before, after = saved["league"], checkpoint.load(Path("run/last.pt"))["league"]
    assert len(before["pool"]) == 3 and before["pool"][-1]["step"] == 4096
    for old, new in zip(before["pool"], after["pool"], strict=True):
        torch.testing.assert_close(old, new, rtol=0, atol=0)
    assert abs(after["rating"] - before["rating"]) < 100 and read_curves(Path("run"))["faults/total"][-1].value

    ppomux("export run --out guess.onnx")
    perfect, onnx, counting = match(ppomux, "run --opponent tests.games:perfect_guess guess.onnx tests.games:Counting")
    assert (perfect["losses"], counting["wins"]) == (100, 100) and onnx["score"] == 0.5
    assert onnx["independent_games"] <= 2 and onnx["score_ci95"][1] > 0.9
    assert match(ppomux, "guess.onnx --opponent tests.games:no_guess --episodes 4")[0]["wins"] == 4
    ppomux("play run --video game.gif --seconds 0.7")
    assert Image.open("game.gif").n_frames == 7
    assert "tests.games:wild_guess failed" in refusal("eval run --opponent tests.games:wild_guess")


def test_a_recurrent_learner_meets_opponents_with_memories_of_their_own(monkeypatch):
    """A state that is not blank at a game's start has come from another game, or from another agent."""
    blanks = []
    forward = ppo_recurrent.Agent.forward

    def watched(self, obs, action_mask, state, noisy=False):
        if noisy:
            blanks.extend(zip(obs[:, 9:27].sum(1).tolist(), (state == 0).all(1).tolist(), strict=True))
        return forward(self, obs, action_mask, state, noisy)

    monkeypatch.setattr(ppo_recurrent.Agent, "forward", watched)
    game = "--env-id pettingzoo:classic/tictactoe-v3 --self-play --opponent random --snapshot-interval 64"
    train(f"{game} {SMALL} --num-envs 8 --total-timesteps 640 --run-dir run", ppo_recurrent)
    assert len(blanks) > 200 and all(blank == (pieces < 2) for pieces, blank in blanks[8:])
    assert "opponents/1_random/win_rate" in read_curves(Path("run"))


def test_the_docs_game_trains_and_its_player_can_be_asked(ppomux):
    Path("nim.py").write_text(docs_code("games.md", "class Nim") + docs_code("games.md", "def greedy"))
    train(
        f"--env-id nim:Nim --self-play {QUICK} --total-timesteps 8192 --eval-interval 0 --run-dir runs/nim", ppo_hybrid
    )
    assert match(ppomux, "runs/nim --opponent nim:greedy")[0]["score"] > 0.7
    exec(docs_code("games.md", "ppomux.load"), names := {})
    assert names["action"] == 1


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"train {GUESS}", "left (left); right (right)"),
        (f"train {GUESS} --self-play --agents left", "cannot have --agents"),
        (f"train {GUESS} --opponent nobody", "there is no nobody"),
        (f"train {GUESS} --eval-opponent random", "--self-play or --opponent"),
        (f"train {GUESS} --wrappers TimeLimit", "--wrappers is for Gymnasium envs"),
        ("train --env-id T1Walk-v0 --self-play", "T1Walk-v0 is not one"),
        ("train --env-id Pendulum-v1 --opponent random", "Pendulum-v1 is not one"),
        ("train --env-id pettingzoo:classic/tictactoe_v3", "did you mean classic/tictactoe-v3"),
    ],
)
def test_refusals(refusal, line, words):
    assert words in refusal(line)


def test_the_rating_chooses_the_best_only_where_the_fixed_opponents_cannot():
    best = evaluation.Best(RunFolder(RunArgs(run_dir="run")), {})
    sure, lucky, poor = [1.0] * 49 + [0.0], [1.0] * 50, [1.0, 0.0] * 25
    offers = [(sure, 1100), (lucky, 1050), (sure, 1200), (poor, 1300)]
    assert [best.challenge(step, *offer) for step, offer in enumerate(offers)] == [True, False, True, False]


def test_the_interval_is_wilsons():
    from scipy.stats import binomtest

    for wins in (0, 7, 20):
        games = [Episode(0, 0, 1, {"win": n < wins, "draw": 0, "loss": n >= wins}, n) for n in range(20)]
        expected = binomtest(wins, 20).proportion_ci(method="wilson")
        assert evaluation.tally(games, 2)["score_ci95"] == pytest.approx(list(expected), abs=1e-4)
