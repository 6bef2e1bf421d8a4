"""Which agent each env drives, and when the game may go on. No I/O.

A game waits for every agent that wants a decision, and agents start and end episodes when they please. So an env is
a seat: an agent that starts an episode takes the one that has been free the longest, and leaves it at the end.

With opponents, the seats have two sides. Whenever both teams start episodes together, they change sides.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Seat:
    side: int
    # The reports not yet passed on. An episode's first comes with the number of its game, and the others with 0.
    news: deque[tuple[Any, int]] = field(default_factory=deque)
    deciding: bool = False  # its agent wants an action now
    action: Any = None
    asking: bool = False  # its env awaits news


class Seats:
    def __init__(self, count: int, sides: int = 1) -> None:
        self.all = [Seat(n * sides // count) for n in range(count)]
        self._sides, self._games, self._changes = sides, 0, 0
        self._teams: dict[str, int] = {}
        self._free = deque(self.all)
        self._taken: dict[int, Seat] = {}  # by agent
        self._playing: set[int] = set()  # the agents that are within an episode, with a seat or without
        self._abandoned = False

    def take_in(self, teams: Mapping[str, Sequence[Any]]) -> None:
        """One exchange's reports, by team. An agent may end an episode and start the next in the same."""
        reports = [(self._teams.setdefault(name, len(self._teams)), r) for name in teams for r in teams[name]]
        game = self._games + 1
        going_on = self._playing - {report.id for _, report in reports if report.done}
        self._changes += len({team for team, r in reports if not r.done and r.id not in going_on}) > 1
        for team, report in sorted(reports, key=lambda pair: not pair[1].done):
            first = not report.done and report.id not in self._playing
            if first and self._free:
                self._games, side = game, (team + self._changes) % self._sides
                self._taken[report.id] = next((seat for seat in self._free if seat.side == side), self._free[0])
                self._free.remove(self._taken[report.id])
            (self._playing.discard if report.done else self._playing.add)(report.id)
            if seat := self._taken.get(report.id):
                seat.news.append((report, game * first))
                seat.deciding, seat.action = not report.done, None
                if report.done:
                    self._free.append(self._taken.pop(report.id))

    def reset(self, seat: Seat) -> None:
        """The env wants an episode's start. No agent can be reset alone, so one that is under way loses its seat."""
        seat.news, seat.asking = deque(item for item in seat.news if item[1]), True
        if not seat.news:
            self._abandoned |= self._vacate(seat)

    def blocked(self) -> bool:
        return any(seat.deciding and seat.action is None for seat in self._taken.values())

    def restart_if_deserted(self) -> bool:
        """Whether to reset the whole scene, since the envs have left all their agents."""
        if deserted := self._abandoned and not self._taken:
            self._playing.clear()
        self._abandoned &= not deserted
        return deserted

    def pop_action(self, agent: int) -> Any:
        """The action for an agent that wants one, or None if it has no seat."""
        if not (seat := self._taken.get(agent)):
            return None
        action, seat.action, seat.deciding = seat.action, None, False
        return action

    def _vacate(self, seat: Seat) -> bool:
        agents = [agent for agent, its_seat in self._taken.items() if its_seat is seat]
        for agent in agents:
            self._free.append(self._taken.pop(agent))
        seat.deciding, seat.action = False, None
        return bool(agents)
