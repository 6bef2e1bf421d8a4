"""Hand-written players for PettingZoo's games, to judge trained ones by."""

import functools
import itertools
import random
from collections.abc import Mapping

import numpy as np

Board = Mapping[str, np.ndarray]  # its "observation" has one plane for the player's own pieces, and one for the other's
_LINES = [sum(1 << (first + n * step) for n in range(3)) for first, step in [(0, 4), (2, 2)]]
_LINES += [0b111 << 3 * n for n in range(3)] + [0b1001001 << n for n in range(3)]
_rng = random.Random(0)


@functools.cache
def _worth(mine: int, theirs: int) -> int:
    """1, 0 or −1 for the player who is to move, if both play perfectly. A bit stands for a square."""
    if any(theirs & line == line for line in _LINES):
        return -1
    return max((-_worth(theirs, mine | 1 << n) for n in range(9) if not (mine | theirs) >> n & 1), default=0)


def perfect(board: Board) -> int:
    """Tic-tac-toe: any one of the best moves."""
    mine, theirs = ((1 << np.arange(9)) @ board["observation"].reshape(9, 2)).tolist()
    worths = {move: -_worth(theirs, mine | 1 << move) for move in np.flatnonzero(board["action_mask"]).tolist()}
    return _rng.choice([move for move, worth in worths.items() if worth == max(worths.values())])


def wins_or_blocks(board: Board) -> int:
    """Connect Four: it wins if it can, else stops the other's win, and else plays at random."""
    planes, moves = board["observation"], np.flatnonzero(board["action_mask"]).tolist()
    for player in (0, 1):
        pieces = {(row, column) for row, column in np.argwhere(planes[..., player]).tolist()}
        if fours := [move for move in moves if _makes_four(pieces, 5 - int(planes[:, move].sum()), move)]:
            return _rng.choice(fours)
    return _rng.choice(moves)


def _makes_four(pieces: set[tuple[int, int]], row: int, column: int) -> bool:
    return any(
        all(n == 0 or (row + n * down, column + n * right) in pieces for n in range(first, first + 4))
        for (down, right), first in itertools.product([(0, 1), (1, 0), (1, 1), (1, -1)], range(-3, 1))
    )
