"""Train on a game that others wrote, and let judges play the last weights. It needs pygame-ce, mpe2 and slimevb.

    python -m benchmarks.games tictactoe 101 102 103

The numbers are seeds. Each run has one core, and its folder is runs/games/GAME-SEED.
"""

import sys
import time
from typing import NamedTuple

from benchmarks.reference import ppomux


class Game(NamedTuple):
    env_id: str
    flags: str
    judges: str
    episodes: int = 1000  # against each judge


SLIME = "--self-play --no-agent-ids --hidden 64 64 --ent-coef 0.01 --final-ent-scale 0.2 --num-minibatches 8"
GAMES = {
    "tictactoe": Game(
        "pettingzoo:classic/tictactoe-v3",
        "--self-play --total-timesteps 5e5 --num-envs 128 --num-steps 16 --hidden 128 128 --gamma 1 --gae-lambda 0.8"
        " --ent-coef 0.15",
        "random benchmarks.judges:perfect",
    ),
    "connect_four": Game(
        "pettingzoo:classic/connect_four-v3",
        "--self-play --total-timesteps 3.6e6 --num-envs 512 --num-steps 8 --hidden 256 128 --gamma 1 --gae-lambda 0.5"
        " --ent-coef 0.25 --final-ent-scale 0.3 --num-minibatches 8 --update-epochs 3",
        "random benchmarks.judges:wins_or_blocks",
    ),
    "spread": Game(
        "mpe2:mpe/simple_spread-v4",
        "--total-timesteps 8.5e6 --num-envs 240 --num-steps 26 --hidden 128 128 --gamma 0.87 --gae-lambda 0.5"
        " --ent-coef 0.01 --final-ent-scale 0 --num-minibatches 8 --update-epochs 6",
        "",
    ),
    "slime": Game(
        "benchmarks.slime:Slime-v0",
        f"{SLIME} --total-timesteps 3e6 --num-envs 128 --num-steps 64",
        "benchmarks.slime:BuiltIn",
        100,
    ),
    "slime_classic": Game(
        "benchmarks.slime:SlimeClassic-v0",
        f"{SLIME} --total-timesteps 4e7 --num-envs 256 --num-steps 128 --update-epochs 3",
        "benchmarks.slime:BuiltIn",
        200,
    ),
}
EVERY_RUN = "--optimizer soap --learning-rate 2e-3 --cpus 1 --eval-interval 1e9 --no-animate"

if __name__ == "__main__":
    name, *seeds = sys.argv[1:] or [""]
    if name not in GAMES or not seeds:
        sys.exit(f"{__doc__}\nThe games are {', '.join(GAMES)}.")
    game = GAMES[name]
    for seed in seeds:
        folder, began = f"runs/games/{name}-{seed}", time.monotonic()
        flags = f"--env-id {game.env_id} --seed {seed} --run-dir {folder} {game.flags} {EVERY_RUN}"
        ppomux("train-hybrid", *flags.split())
        print(f"Trained in {(time.monotonic() - began) / 60:.1f} minutes.", flush=True)
        judges = ["--opponent", *game.judges.split()] if game.judges else []
        ppomux("eval", f"{folder}/last.pt", "--episodes", str(game.episodes), "--num-envs", "40", *judges)
