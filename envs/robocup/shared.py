"""Runs a `Task` whose robots share worlds. A world is one seat of its server, and its robots move and end together."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from ppomux.envs import seats
from ppomux.envs.driver import Arrival, Results, Start
from ppomux.envs.lineup import GAME, GAME_OVER, SIDE, Lineup
from ppomux.envs.robocup import binary, codec
from ppomux.envs.robocup.checks import checked
from ppomux.envs.robocup.driver import RobotDriver
from ppomux.envs.robocup.frozen import Frozen
from ppomux.envs.robocup.scene import Change
from ppomux.envs.robocup.t1 import JOINTS
from ppomux.envs.robocup.task import Task
from ppomux.net.errors import PpomuxError
from ppomux.net.pool import Link


class SharedDriver(RobotDriver):
    def __init__(self, task: Task, *args: Any, **options: Any) -> None:
        super().__init__(task, *args, **options)
        self.seats_per_server = seats.MAX_SEATS
        self._worlds, self._learners = task.worlds, task.learners
        self._frozen = {n: Frozen(robot.skill, len(task.worlds)) for n, robot in enumerate(task.robots) if robot.skill}
        task.look = self.exchange.percept  # type: ignore[method-assign]
        if self._learners > 1:
            names = [f"robot_{n}" for n in range(self._learners)]
            self.description["lineup"] = msgspec.to_builtins(Lineup(len(names), len(names), 1, names, anonymous=True))

    def greeting(self, link: Link) -> bytes:
        return binary.greeting(len(link.envs) // self._learners, self.exchange.model) if link.seated else codec.INIT

    def welcome(self, link: Link, answer: bytes) -> None:
        if not link.seated:
            raise PpomuxError("robots that share a world need a fast server, or --server official without --connect")
        super().welcome(link, answer)

    def reset_messages(self, link: Link, envs: np.ndarray, starts: Sequence[Start]) -> list[bytes]:
        """A world takes the seed and the options of its first env."""
        messages = []
        for world, (seed, given) in zip(self._whole(envs).tolist(), starts[:: self._learners], strict=True):
            robots, options = self._worlds[world], {name: v for name, v in (given or {}).items() if name != SIDE}
            changes, plans = [], []
            self._seed(robots, seed)
            for robot in robots.tolist():
                beam, start, targets = self._plan(robot, options)
                start = Change.upright(*beam) | self.exchange.checked("start_scene", start or Change())
                changes.append(self.exchange.encode_start(start, with_ball=robot == robots[0]))
                plans.append(targets)
            cycles = max(map(len, plans))
            targets = np.stack([np.pad(plan, ((0, cycles - len(plan)), (0, 0)), "edge") for plan in plans], axis=1)
            for skill in self._frozen.values():
                skill.start(world)
            gains = self._gains(np.array([world]), self.exchange.gains(robots[:1])[: binary.GAINS])
            rest = binary.reset(np.zeros(3), 0, targets, gains, b"\n".join(changes))
            messages.append(self._head(binary.RESET, link, np.array([world])) + rest)
        return messages

    def step_messages(self, link: Link, envs: np.ndarray, rows: np.ndarray, restart: np.ndarray | None) -> list[bytes]:
        if restart is not None:
            return super().step_messages(link, envs, rows, restart)
        worlds = self._whole(envs)
        robots, targets = self._worlds[worlds], [rows.reshape(len(worlds), -1, JOINTS)]
        for place, skill in self._frozen.items():
            percept = self.exchange.percept(robots[:, place])
            if (commands := self.task.command_frozen(robots[:, place], percept)) is not None:
                skill.commands[worlds] = checked(self.task, "command_frozen", commands, skill.commands[worlds].shape)
            targets.append(skill.targets(worlds, percept)[:, None])
        gains = self._gains(worlds) if self._frozen else self.exchange.gains(envs)
        changes = self.exchange.encode_changes(robots.ravel(), self._changes)
        return [self._head(binary.STEP, link, worlds) + binary.step(np.hstack(targets), gains, changes)]

    def _read(self, link: Link, answer: bytes) -> Arrival:
        first, size = link.envs.start // self._learners, len(link.envs) // self._learners
        where, _, at = seats.read_head(answer, size)
        robots = self._worlds[first : first + size][where]
        lost = self.exchange.take_rows(robots.ravel(), answer, at, robots.size).reshape(robots.shape).any(1)
        envs = robots[:, : self._learners]
        return Arrival(envs.ravel(), dict.fromkeys(envs[lost].ravel().tolist(), "the physics diverged"))

    def results(self, ids: np.ndarray, stepped: np.ndarray) -> Results:
        """Like a game's, these mark a world's start, and one row at its end: a fallen robot's, or else the first."""
        *_, terminated, truncated, info = results = super().results(ids, stepped)
        if self._learners > 1:
            last = np.zeros(len(ids), bool)
            rows = np.arange(0, len(ids), self._learners) + terminated.reshape(-1, self._learners).argmax(1)
            last[rows] = (terminated | truncated)[rows]
            info |= {GAME: np.ones(len(ids), int), f"_{GAME}": ~stepped}
            info |= {GAME_OVER: np.zeros(len(ids), int), f"_{GAME_OVER}": last}
        return results

    def _whole(self, envs: np.ndarray) -> np.ndarray:
        """The worlds of these envs."""
        worlds = envs[:: self._learners] // self._learners
        if not np.array_equal(self._worlds[worlds, : self._learners].ravel(), envs):
            raise PpomuxError(f"every {self._learners} envs of this task share a world: step and reset them together")
        return worlds

    def _head(self, mark: bytes, link: Link, worlds: np.ndarray) -> bytes:
        return seats.head(mark, worlds - link.envs.start // self._learners, len(link.envs) // self._learners)

    def _gains(self, worlds: np.ndarray, for_the_frozen: bytes = b"") -> bytes:
        """A set for each robot of these worlds. During a reset, the frozen ones take the task's."""
        theirs = b"".join(for_the_frozen or binary.shared_gains(skill.kp, skill.kd) for skill in self._frozen.values())
        own = self.exchange.gains(self._worlds[worlds, : self._learners].ravel())
        size = self._learners * binary.GAINS
        own *= len(worlds) * size // len(own)
        return b"".join(own[n * size : (n + 1) * size] + theirs for n in range(len(worlds)))
