"""A table whose seats are the agents of one game."""

import math
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from ppomux.envs import seats
from ppomux.envs.batches import take
from ppomux.envs.driver import Start
from ppomux.envs.lineup import GAME, Lineup, outcome
from ppomux.envs.remote.table import Answer, Outcome, Table
from ppomux.envs.unity.behavior import Behavior, idle_action
from ppomux.envs.unity.game import Game
from ppomux.envs.unity.seats import Seat, Seats
from ppomux.envs.unity.settings import ENV_ID, Settings
from ppomux.net.errors import PpomuxError

SEARCH_STEPS = 500  # exchanges in which the wanted behaviour must appear
SURVEY_STEPS = 30  # exchanges in which the behaviour's agents are counted


class Bridge(Table):
    def __init__(self, game: Game, settings: Settings, size: int, seed: int, *, survey: bool, opposed: bool) -> None:
        """With `survey`, it plays a few steps to learn about the game. If `opposed`, half the seats are opponents'."""
        self._game, self._settings, self._seats, self._opposed = game, settings, Seats(size, 1 + opposed), opposed
        self._reports = game.start(seed)  # of the last exchange, by behaviour
        behavior = self._behavior = self._find_behavior()
        super().__init__(size, behavior.observation_space, behavior.action_space)
        self.hello |= {
            "env_id": ENV_ID,
            "objectives": behavior.objectives,
            "render_fps": 50,  # no agent decides more often, at Unity's usual time step
            "coupled": True,
            "same_step": True,
            "unity": {"sensors": behavior.sensors} | (self._look_around() if survey else {}),
        }
        if opposed:
            self.hello["lineup"] = msgspec.to_builtins(Lineup(size, size // 2, sides=2))
        game.patience = math.inf  # from now on the trainer notices a frozen game, and ends this whole process
        self._seats.take_in(self._teams())

    def reset(self, those: Sequence[int], starts: Sequence[Start], answer: Answer) -> None:
        for seat in those:
            self._seats.reset(self._seats.all[seat])
        self._go_on(answer)

    def step(self, where: seats.Rows, actions: np.ndarray, restart: np.ndarray, answer: Answer) -> None:
        batch = self.actions.unpack(actions)
        for row, number in enumerate(seats.listed(where, self.size)):
            seat = self._seats.all[number]
            if restart[row]:
                self._seats.reset(seat)
            else:
                seat.action, seat.asking = self._behavior.action(take(batch, row)), True
        self._go_on(answer)

    def picture(self, seat: int) -> bytes:
        raise PpomuxError("a Unity game draws only in its own window: use ppomux play without --video")

    def close(self) -> None:
        self._game.close()

    def _go_on(self, answer: Answer) -> None:
        """Play until the game needs an action that it has not been given, or no seat is left asking."""
        while True:
            for number, seat in enumerate(self._seats.all):
                if seat.asking and seat.news:
                    answer.add(number, self._outcome(seat))
            if self._seats.blocked() or not any(seat.asking for seat in self._seats.all):
                return
            answer.keep_up()
            self._advance()
            self._seats.take_in(self._teams())

    def _outcome(self, seat: Seat) -> Outcome:
        (report, first), seat.asking = seat.news.popleft(), False
        step = self._behavior.step(report)
        info = step.info | ({} if first else self._game.channels.take_stats())
        if self._opposed and first:
            info[GAME] = first
        elif self._opposed and report.done:  # as in ML-Agents, the sign of the last reward tells who has won
            info |= outcome(step.reward, 0.0)
        return (
            self.observations.pack(step.observation),
            0 if first else step.reward,
            step.terminated,
            step.truncated,
            info,
        )

    def _advance(self) -> None:
        actions: dict[str, list] = {name: [] for name in self._reports}
        for name, reports in self._reports.items():
            for report in (report for report in reports if not report.done):
                actions[name].append(
                    self._seats.pop_action(report.id) or idle_action(self._game.behaviors[name], report)
                )
        self._reports = self._game.exchange(None if self._seats.restart_if_deserted() else actions)

    def _teams(self) -> dict[str, Any]:
        """The wanted behaviour's reports, by team. Its name alone stands for all its teams."""
        wanted = self._settings.behavior
        return {name: reports for name, reports in self._reports.items() if wanted in (name, _stem(name))}

    def _ours(self) -> list[Any]:
        return [report for reports in self._teams().values() for report in reports]

    def _find_behavior(self) -> Behavior:
        game, wanted = self._game, self._settings.behavior
        for _ in range(SEARCH_STEPS):
            known = sorted(set(map(_stem, game.behaviors)))
            if wanted is None and len(known) > 1:
                raise PpomuxError(
                    f"the game has the behaviours {', '.join(known)}: choose with --env-kwargs behavior=NAME"
                )
            self._settings.behavior = wanted or next(iter(known), None)
            if self._ours():
                break
            self._advance()
        else:
            raise PpomuxError(f"no agent of the game has the behaviour {wanted}: it has {', '.join(known) or 'none'}")
        name = next(iter(self._teams()))
        return Behavior(game.behaviors[name], self._reports[name][0])

    def _look_around(self) -> dict[str, Any]:
        """Count the agents, and find the cameras that show nothing, as they do without graphics."""
        playing: set[int] = set()
        most, blind = 1, self._behavior.blank_cameras(self._ours()[0])
        for _ in range(SURVEY_STEPS):
            playing -= {report.id for report in self._ours() if report.done}
            playing |= {report.id for report in self._ours() if not report.done}
            most = max(most, len(playing))
            for report in self._ours():
                blind &= self._behavior.blank_cameras(report)
            self._advance()
        names = self._game.behaviors
        teams = sum(self._settings.behavior in (name, _stem(name)) for name in names)
        return {"agents": most, "teams": teams, "behaviors": sorted(set(map(_stem, names))), "blind": bool(blind)}


def _stem(name: str) -> str:
    return name.partition("?")[0]
