"""Serves one game's agents in the wire protocol, with two additions.

A request that the game cannot meet before another env has acted is answered with WAITING, and the same mark asks
again. An outcome that does not follow from its env's last action has `SPOILED` in its info.
"""

import json
import math
import os
import signal
import socket
import sys
from typing import Any

from ppomux.envs.remote import wire
from ppomux.envs.remote.server import bad_news
from ppomux.envs.spaces_json import space_to_json
from ppomux.envs.unity.behavior import Behavior, idle_action
from ppomux.envs.unity.driver import ENV_ID, SPOILED, WAITING
from ppomux.envs.unity.game import Game, GameGoneError
from ppomux.envs.unity.seats import Seat, Seats
from ppomux.envs.unity.settings import Settings
from ppomux.net.errors import PpomuxError
from ppomux.net.mux import Line, Mux

SEARCH_STEPS = 500  # exchanges in which the wanted behaviour must appear
SURVEY_STEPS = 30  # exchanges in which the behaviour's agents are counted


class Bridge:
    def __init__(self, settings: Settings, timeout: float, *, survey: bool) -> None:
        """`timeout` is for each of the game's first steps. With `survey`, it plays a few to learn about the game."""
        self._settings, self._timeout, self._survey = settings, timeout, survey
        self._game: Game | None = None
        self._seats = Seats()
        self._lines: dict[Line, Seat] = {}
        self._asking: list[Line] = []
        self._reports: dict[str, Any] = {}  # of the last exchange, by behaviour
        self._hello, self._seated = b"", False

    def serve(self, listener: socket.socket) -> None:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        self._mux = Mux(wire.MAX_FRAME, listener)
        try:
            while True:
                self._serve_once()
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if self._game:
                self._game.close()

    def _serve_once(self) -> None:
        events = self._mux.poll(0 if self._asking else 1.0)  # a SIGTERM just before the wait is seen after it
        try:
            for line, requests in events:
                for request in requests if isinstance(requests, list) else ():
                    self._take(line, request)
                if line.closed and line in self._lines:
                    self._seats.remove(self._lines.pop(line))
            self._asking = [line for line in self._asking if not line.closed]
            if self._asking:
                self._answer_or_advance()
        except Exception as error:
            if isinstance(error, GameGoneError):
                print(error, flush=True)
                os._exit(1)  # at once, or envs would join again a bridge that is on its way out
            news = bad_news(error)
            for line in {*self._asking, *(line for line, _ in events)}:
                self._mux.send(line, news)
            while True:  # until the trainer, which must have read the news, ends this process
                self._mux.poll(1.0)

    def _take(self, line: Line, request: bytes) -> None:
        if not (seat := self._lines.get(line)):
            wishes = wire.parse_json(wire.check_greeting(request))
            self._hello = self._hello or self._start(wishes["seed"] or 0)
            self._lines[line] = self._seats.add()
            self._mux.send(line, self._hello)
            return
        if request.startswith(wire.STEP):
            self._seats.act(seat, self._behavior.action(self._actions.unpack(request[wire.STEP_HEAD.size :])))
        elif request.startswith(wire.RESET):
            self._seats.reset(seat)
        self._asking.append(line)

    def _answer_or_advance(self) -> None:
        if not self._seated:  # only now, when all envs have joined
            self._seats.take_in(self._ours())
            self._seated = True
        for line in [line for line in self._asking if self._lines[line].news]:
            self._mux.send(line, self._outcome(self._lines[line]))
            self._asking.remove(line)
        if self._seats.blocked():
            for line in self._asking:
                self._mux.send(line, WAITING)
            self._asking.clear()
        self._mux.flush()
        if self._asking:
            self._advance()
            self._seats.take_in(self._ours())

    def _outcome(self, seat: Seat) -> bytes:
        assert self._game
        report, first = seat.news.popleft()
        step = self._behavior.step(report)
        info = (
            step.info | ({} if first else self._game.channels.take_stats()) | ({SPOILED: True} if seat.spoiled else {})
        )
        head = wire.OUTCOME_HEAD.pack(wire.OUTCOME, step.terminated, step.truncated, 0 if first else step.reward)
        return head + self._observations.pack(step.observation) + wire.pack_info(info)

    def _advance(self) -> None:
        assert self._game
        actions: dict[str, list] = {name: [] for name in self._reports}
        for name, reports in self._reports.items():
            for report in (report for report in reports if not report.done):
                actions[name].append(
                    self._seats.pop_action(report.id) or idle_action(self._game.behaviors[name], report)
                )
        self._reports = self._game.exchange(None if self._seats.restart_if_deserted() else actions)

    def _ours(self) -> list[Any]:
        """The wanted behaviour's reports. Its name alone stands for all its teams."""
        wanted = self._settings.behavior
        return [r for name, reports in self._reports.items() if wanted in (name, _stem(name)) for r in reports]

    def _start(self, seed: int) -> bytes:
        game = self._game = Game(self._settings, self._timeout)
        self._reports, wanted = game.start(seed), self._settings.behavior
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
        name = next(name for name in self._reports if self._settings.behavior in (name, _stem(name)))
        behavior = self._behavior = Behavior(game.behaviors[name], self._reports[name][0])
        self._observations = wire.Layout(behavior.observation_space, "observation")
        self._actions = wire.Layout(behavior.action_space, "action")
        hello = {
            "env_id": ENV_ID,
            "observation_space": space_to_json(behavior.observation_space),
            "action_space": space_to_json(behavior.action_space),
            "objectives": behavior.objectives,
            "render_fps": 50,  # no agent decides more often, at Unity's usual time step
            "unity": {"sensors": behavior.sensors} | (self._look_around() if self._survey else {}),
        }
        game.patience = math.inf  # from now on the trainer notices a frozen game, and ends this whole process
        return wire.GREETING + json.dumps(hello).encode()

    def _look_around(self) -> dict[str, Any]:
        """Count the agents, and find the cameras that show nothing, as they do without graphics."""
        assert self._game
        playing: set[int] = set()
        most, blind = 1, self._behavior.blank_cameras(self._ours()[0])
        for _ in range(SURVEY_STEPS):
            playing -= {report.id for report in self._ours() if report.done}
            playing |= {report.id for report in self._ours() if not report.done}
            most = max(most, len(playing))
            for report in self._ours():
                blind &= self._behavior.blank_cameras(report)
            self._advance()
        return {"agents": most, "behaviors": sorted(set(map(_stem, self._game.behaviors))), "blind": bool(blind)}


def _stem(name: str) -> str:
    return name.partition("?")[0]
