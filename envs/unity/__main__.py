"""A game's server, as a vector env starts it. It takes the `Settings` as JSON, a timeout and perhaps `survey`."""

import sys
from collections.abc import Callable, Sequence

import msgspec

from ppomux.envs.remote.server import Server, Wishes
from ppomux.envs.seats import MAX_SEATS
from ppomux.envs.unity.bridge import Bridge
from ppomux.envs.unity.game import Game
from ppomux.envs.unity.settings import Settings
from ppomux.net.process import inherited_listener


def open_game(wishes: Wishes, numbers: Sequence[int], still_busy: Callable[[], None]) -> Bridge:
    settings = msgspec.json.decode(sys.argv[1], type=Settings)
    game = Game(settings, float(sys.argv[2]))
    try:
        seed, survey = wishes.seed_of(numbers[0]) or 0, "survey" in sys.argv[3:]
        return Bridge(game, settings, len(numbers), seed, survey=survey, opposed=wishes.opposed)
    except BaseException:
        game.close()
        raise


if __name__ == "__main__":
    Server(open_game, MAX_SEATS, own=True).serve(inherited_listener())
