"""Who sits where in a game of several agents, and which of them learn. No I/O."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated

import msgspec

from ppomux.net.errors import PpomuxError

# Info keys of a game's rows.
AGENT = "agent"  # on every row: the agent's place in `Lineup.agents`
GAME = "game"  # on an episode's first row: how many games its world has begun
GAME_OVER = "game_over"  # on one home row at a game's end: a checksum of all that its agents saw
GAME_RETURN = "game_return"  # on that row too: the mean return of the home agents
OUTCOMES = ("win", "draw", "loss")  # and these, as metrics, if there were opponents
SIDE = "home_side"  # a reset option: the side that the home seats play. Without it, they take the sides in turn
_Count = Annotated[int, msgspec.Meta(ge=1)]


class Lineup(msgspec.Struct):
    """The seats of one world. The first are the home seats, which learn, and the rest are the opponents'."""

    seats: _Count
    home: _Count
    sides: _Count = 1  # how many sides the home seats take in turn
    agents: list[str] = []  # their names. Unity's agents have none, and their games have no common end
    kinds: list[int] = []  # where spaces differ, they are Tuples, and this says which part each seat uses
    anonymous: bool = False  # its agents are interchangeable, so a policy is not told which one it plays


def outcome(ours: float, theirs: float) -> dict[str, float]:
    """The metrics of a game that ended with these scores."""
    lead = round(ours - theirs, 6)  # equal rewards may have been summed in another order
    return {f"metric_{name}": float(so) for name, so in zip(OUTCOMES, (lead > 0, lead == 0, lead < 0), strict=True)}


def sides_of(kinds: Mapping[str, int], chosen: Sequence[str], opposed: bool) -> tuple[list[list[str]], bool]:
    """A game's sides, and whether the home seats take them in turn. If not, they always play the first.

    `kinds` has the same number for agents with the same spaces. Agents whose names differ only in a final number, as
    red_0 and red_1 do, are a group.
    """
    groups: dict[str, list[str]] = {}
    for name in kinds:
        groups.setdefault(re.sub(r"[-_ ]?\d+$", "", name) or "agent", []).append(name)
    listing = "; ".join(
        f"{group} ({', '.join(names[:4])}{', ...' * (len(names) > 4)})" for group, names in groups.items()
    )
    alike = len(set(kinds.values())) == 1

    def refuse(why: str) -> PpomuxError:
        return PpomuxError(f"{why}. The groups of agents are: {listing}")

    if chosen:
        if unknown := [word for word in chosen if word not in groups and word not in kinds]:
            raise refuse(f"--agents takes names of agents or of groups, and {unknown[0]!r} is neither")
        home = [name for name in kinds if any(name == word or name in groups.get(word, ()) for word in chosen)]
        if different := [name for name in home if kinds[name] != kinds[home[0]]]:
            raise refuse(f"{home[0]} and {different[0]} have different spaces, so --agents cannot give them one policy")
        others = [[name for name in names if name not in home] for names in groups.values()]
        if any(others) != opposed:
            raise refuse("--agents leaves none for --opponent" if opposed else "the other agents need an --opponent")
        return [home, *filter(None, others)], False
    sides = list(groups.values()) if len(groups) > 1 else [[name] for name in kinds]
    if not alike:
        raise refuse("the agents differ in their spaces: choose who learns with --agents, and give an --opponent")
    if not opposed:
        if len(groups) > 1:
            raise refuse("the agents may be on different sides: give --self-play, or choose who learns with --agents")
        return [list(kinds)], False
    if len(sides) < 2 or len({len(side) for side in sides}) > 1:
        raise refuse("to take turns, a game needs several sides of one size: choose who learns with --agents")
    return sides, True
