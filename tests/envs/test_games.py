"""PettingZoo games as vector envs: who sits where, and that every row is true."""

from collections import Counter

import numpy as np
import pytest

import ppomux
from ppomux.algos.support import evaluation
from ppomux.envs.lineup import sides_of
from ppomux.envs.opposed import Opponent
from ppomux.envs.recipe import Recipe
from tests.games import AGENT, EARNED, ECHO, ENTERED, LEGAL, NAMES, NUMBER
from tests.helpers import served


def legal(observations, info):
    assert (info["action_mask"].argmax(1) == observations[:, LEGAL]).all()
    return observations[:, LEGAL].astype(int)


def checking(observations, info):
    """As an opponent, it must be told when its agent is new, and never be asked after that agent has left."""
    assert (info["episode_start"] == (observations[:, ECHO] < 0)).all() and "critic_inputs" not in info
    return legal(observations, info)


@pytest.mark.parametrize("game", ["AtOnce", "InTurns"])
@pytest.mark.parametrize("lineup", ["all learn", "sides in turn", "spaces differ"])
def test_in_drawn_games_no_reward_is_lost_or_counted_twice(game, lineup):
    agents = {"all learn": ("red", "blue"), "sides in turn": (), "spaces differ": ("blue",)}[lineup]
    recipe = Recipe(f"tests.games:{game}", agents=agents, env_kwargs=(f"mixed={lineup == 'spaces differ'}",))
    rng, opposed = np.random.default_rng(0), lineup != "all learn"
    with recipe.make(7, opposed=opposed) as envs:
        assert envs.num_envs == 8 and envs.single_observation_space.shape == (6 + (lineup == "spaces differ"),)
        envs.choose = lambda: Opponent("checking", {0: checking})
        envs.start({env: (env, None) for env in range(8)})
        earned, actions, within = np.zeros(8), np.zeros(8, int), np.zeros(8, bool)
        rows, truths, homes, endings = {}, {}, {}, Counter()  # the first three by game

        while len(truths) < 300:
            if envs.wait(int(rng.integers(1, 9))):
                observations, rewards, terminated, truncated, info = envs.recv()
                ids, ended = info["env_id"], terminated | truncated
                assert (info["agent"] == observations[:, AGENT]).all() and not rewards[~within[ids]].any()
                assert (info["critic_inputs"] == observations[:, [NUMBER, ENTERED]]).all()
                earned[ids] += rewards
                acted = within[ids] & (observations[:, ECHO] >= 0)
                assert (observations[acted, ECHO] == actions[ids[acted]]).all()
                assert (earned[ids] == observations[:, EARNED])[within[ids]].all()
                for row, (number, agent) in enumerate(observations[:, [NUMBER, AGENT]].astype(int)):
                    rows.setdefault(number, np.zeros(4))[agent] += rewards[row]
                    homes.setdefault(number, set()).add(agent)
                    if "game_over" in info and info["_game_over"][row]:
                        assert number not in truths
                        truths[number] = info["totals"][row], info["game_return"][row]
                endings.update(terminated=terminated.sum(), truncated=truncated.sum(), idle=(ended & ~acted).sum())
                actions[ids], within[ids], earned[ids[ended]] = observations[:, LEGAL], ~ended, 0
            ids = envs.idle[rng.random(len(envs.idle)) < 0.7]  # the others hold their worlds up for a while
            envs.send(actions[ids], ids)

        settled = list(truths)[:-16]  # the last games may have rows still to come
        for number in settled:
            (totals, game_return), home = truths[number], sorted(homes[number])
            assert (rows[number][home] == totals[home]).all() and game_return == pytest.approx(totals[home].mean())
            side = range(4) if not opposed else [home[0] // 2 * 2, home[0] // 2 * 2 + 1]
            assert home == [agent for agent in side if not np.isnan(totals[agent])]
        assert min(endings["terminated"], endings["truncated"]) > 50 and (endings["idle"] or game == "AtOnce")
        assert len(set().union(*homes.values())) == (2 if lineup == "spaces differ" else 4)


def test_an_evaluation_is_of_whole_games_and_repeats_on_servers_that_run_already():
    def any_legal(observations, info):
        return observations[:, LEGAL].astype(int)

    with served("--env-id", "tests.games:InTurns") as address:
        recipe = Recipe("tests.games:InTurns", connect=f"{address},{address}")
        with recipe.make(6, opposed=True) as envs:
            games = [evaluation.against(envs, Opponent("", {0: checking}), any_legal, 20, s, None) for s in (1, 2, 1)]
            cut = evaluation.against(envs, Opponent("", {0: checking}), any_legal, 20, 1, 1)
    assert games[0] == games[2] != games[1] and len({game.game for game in games[0]}) == 20
    assert {game.metrics["win"] for game in games[0]} == {0, 1} and max(game.length for game in cut) == 1


def test_a_seat_that_leaves_in_mid_game_leaves_the_others_no_transition():
    with ppomux.make("tests.games:Guess", 2, agents=["left", "right"]) as envs:
        envs.reset(seed=0)
        envs.send(np.zeros((1, 1)), [0])
        envs.start({1: (None, None)})
        *_, truncated, info = envs.recv(2)
        assert info["env_id"].tolist() == [0] and truncated.all() and info["fault"].all()
        envs.send(np.zeros((1, 1)), [0])
        assert envs.recv(2)[4]["critic_inputs"].tolist() == [[0, 1, 2]] * 2
        assert envs.step(np.array([[0.5], [0.5]]))[1].tolist() == [1, -1]


@pytest.mark.parametrize(
    ("kinds", "chosen", "opposed", "expected"),
    [
        ({"p_1": 0, "p_2": 0}, [], False, ([["p_1", "p_2"]], False)),
        ({"p_1": 0, "p_2": 0}, [], True, ([["p_1"], ["p_2"]], True)),
        ({"p_1": 0, "p_2": 0}, ["p_2"], True, ([["p_2"], ["p_1"]], False)),
        (dict.fromkeys(NAMES, 0), [], True, ([NAMES[:2], NAMES[2:]], True)),
        (dict.fromkeys(NAMES, 0), [], False, r"different sides.*red \(red_0, red_1\); blue \(blue_0, blue_1\)"),
        (dict.fromkeys(NAMES, 0), ["red"], False, "need an --opponent"),
        (dict.fromkeys(NAMES, 0), ["red", "blue"], True, "leaves none"),
        (dict.fromkeys(NAMES, 0), ["green"], True, "'green' is neither"),
        (dict.fromkeys(NAMES[1:], 0), [], True, "sides of one size"),
        ({"a_0": 0, "a_1": 1}, [], True, "differ in their spaces"),
        ({"a_0": 0, "a_1": 1}, ["a"], False, "a_0 and a_1 have different spaces"),
    ],
)
def test_sides(kinds, chosen, opposed, expected):
    if isinstance(expected, str):
        with pytest.raises(ppomux.PpomuxError, match=expected):
            sides_of(kinds, chosen, opposed)
    else:
        assert sides_of(kinds, chosen, opposed) == expected
