"""examples/player.py on a stock rcssservermj: shots at an empty goal, and the learned play against the scripted."""

import cmath
import collections
import contextlib
import functools
import math
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import psutil
import tyro
from scipy.ndimage import binary_closing, label
from scipy.stats import binomtest
from tabulate import tabulate

sys.path.append(str(ROOT := Path(__file__).resolve().parent.parent))  # benchmarks/ is not installed

from ppomux.commands import video
from ppomux.envs.graphics import choose_graphics
from ppomux.envs.robocup.codec import parse_percept
from ppomux.envs.robocup.noise import Noise
from ppomux.envs.robocup.t1 import CYCLE
from ppomux.net.address import LOOPBACK, Address, listen
from ppomux.net.framing import frame

FIELDS = {"fifa7vs7": (27.5, 18.0), "fifa": (52.5, 34.0)}  # metres to the goal lines, and to the side lines
TRIAL_SECONDS, HALF_SECONDS = 60, 300
SIGHTING = re.compile(rb"\(\w+ \(pol ([^()]+)\)\)")


@dataclass
class Options:
    part: Literal["goals", "match"] = "goals"
    skills: Path | None = None
    """the players' folder, for another soccer.onnx or other skills"""
    field: Literal["fifa7vs7", "fifa"] = "fifa7vs7"
    real_time: bool = False
    jobs: int = 2
    trials: int = 20
    """of the goals. The player takes the left and the right side in turn"""
    scripted: bool = False
    """let the hand-written play shoot the goals"""
    noisy: bool = True
    """add the vision noise of the server's coming version to the percepts of the goals"""
    seed: int = 0
    players: int = 1
    """a side, in the match between the learned and the scripted play"""
    minutes: float = 20
    """of the match. The teams change sides after each half"""
    gif: Path | None = None
    """draw the match's most contested goal"""

    def flags(self) -> list[str]:
        return ["--skills", str(self.skills.resolve())] if self.skills else []


class Player:
    """The example, as a process. Its connection passes through here, which is how the game is watched."""

    def __init__(
        self,
        exits: contextlib.ExitStack,
        port: int,
        team: str,
        number: int,
        flags: list[str],
        change: Callable[[bytes], bytes] = bytes,
    ) -> None:
        """It gets each percept as `change` has left it."""
        self.percepts: list[bytes] = []
        with listen(Address(LOOPBACK, 0)) as listener:
            flags = [*f"--port {listener.getsockname()[1]} --team {team} --number {number}".split(), *flags]
            self.process = exits.enter_context(started([ROOT / "examples" / "player.py", *flags]))
            listener.settimeout(60)
            ends = listener.accept()[0], socket.create_connection((LOOPBACK, port))
        commands = collections.deque[bytes](maxlen=1)
        for way in ((*ends, commands, bytes), (*ends[::-1], self.percepts, change)):
            way[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_relay, args=way, daemon=True).start()
        wait(lambda: len(self.percepts) > 3)

    def reads(self, name: str) -> str:
        return read(self.percepts[-1], name)


def read(percept: bytes, name: str) -> str:
    """A value of the game's state."""
    return percept.partition(f"({name} ".encode())[2].partition(b")")[0].decode()


def _relay(source: socket.socket, sink: socket.socket, kept: list[bytes], change: Callable[[bytes], bytes]) -> None:
    with contextlib.suppress(OSError), sink, source.makefile("rb") as file:
        while head := file.read(4):
            kept.append(file.read(int.from_bytes(head, "big")))
            sink.sendall(frame(change(kept[-1])))
        sink.shutdown(socket.SHUT_RDWR)


def blur(rng: np.random.Generator, percept: bytes) -> bytes:
    """Vision as the coming server will report it. An object that is mistaken gets the place of another in view."""
    noise, places = Noise.COMING, SIGHTING.findall(percept)

    def report(sighting: re.Match[bytes]) -> bytes:
        luck, place = rng.random(), sighting[1]
        true = np.array((places[rng.integers(len(places))] if luck < noise.mistaken else place).split(), float)
        seen = rng.normal(true, (noise.distance * true[0], *[np.degrees(noise.direction)] * 2))
        return sighting[0].replace(place, b"%.2f %.2f %.2f" % tuple(seen)) if luck < 1 - noise.missed else b""

    return SIGHTING.sub(report, percept)


@contextlib.contextmanager
def started(arguments: list, quiet: bool = False) -> Iterator[subprocess.Popen]:
    output = subprocess.DEVNULL if quiet else None
    command = [sys.executable, *map(str, arguments)]
    with (
        tempfile.TemporaryDirectory() as logs,
        subprocess.Popen(command, stdout=output, stderr=output, cwd=logs) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def wait(condition: Callable[[], object], seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            sys.exit("error: the game has stalled")
        time.sleep(0.02)


def start_server(exits: contextlib.ExitStack, options: Options) -> tuple[subprocess.Popen, int, int]:
    """The process, and its ports for agents and monitors."""
    with listen(Address(LOOPBACK, 0)) as one, listen(Address(LOOPBACK, 0)) as other:
        ports = one.getsockname()[1], other.getsockname()[1]
    flags = f"--host {LOOPBACK} --aport {ports[0]} --mport {ports[1]} --field {options.field} --no-render"
    flags += " --realtime" if options.real_time else " --no-realtime"
    server = exits.enter_context(started(["-m", "rcsssmj", *flags.split()], quiet=True))
    wait(lambda: {c.laddr.port for c in psutil.Process(server.pid).net_connections()} >= {*ports})
    return server, *ports


def order(port: int, commands: list[str], until: Callable[[], bool]) -> None:
    """Be a monitor for a moment. One that is not read freezes the server, and one that just hangs up can crash it."""
    with socket.create_connection((LOOPBACK, port), timeout=60) as monitor:
        monitor.sendall(b"".join(frame(command.encode()) for command in commands))
        while monitor.recv(1 << 20) and not until():
            pass
        monitor.shutdown(socket.SHUT_WR)
        with contextlib.suppress(ConnectionError):
            while monitor.recv(1 << 20):
                pass


def place(rng: np.random.Generator, goal: float, side_line: float) -> complex:
    """On the field, 8 to 20 m from the middle of the goal, in any direction."""
    while True:
        spot = goal - np.sign(goal) * cmath.rect(rng.uniform(8, 20), rng.uniform(-np.pi / 2, np.pi / 2))
        if abs(spot.real) < abs(goal) - 0.5 and abs(spot.imag) < side_line - 0.5:
            return spot


def shoot(number: int, options: Options) -> float | None:
    """One trial: the seconds until the goal, if there was one."""
    rng, side = np.random.default_rng([options.seed, number]), ("Left", "Right")[number % 2]
    goal_line, side_line = FIELDS[options.field]
    robot, ball = (place(rng, goal_line if side == "Left" else -goal_line, side_line) for _ in range(2))
    with contextlib.ExitStack() as exits:
        _, port, monitor = start_server(exits, options)
        if side == "Right":  # the first team to join gets the left
            Player(exits, port, "others", 1, [*options.flags(), "--seconds", "0.2"]).process.wait()
        flags = options.flags() + ["--scripted"] * options.scripted
        player = Player(exits, port, "ppomux", 1, flags, functools.partial(blur, rng) if options.noisy else bytes)
        wait(lambda: len(player.percepts) > 40)  # it has beamed
        commands = [
            "(dropBall)",
            f"(ball (pos {ball.real} {ball.imag} 0.11)(vel 0 0 0))",
            f"(agent (unum 1)(team {side})(move {robot.real} {robot.imag} 0.6735 {rng.uniform(-180, 180)}))",
        ]
        order(monitor, commands, lambda: player.reads("pm") == "PlayOn")
        score = "s" + side[0].lower()
        wait(lambda: player.reads(score) != "0" or float(player.reads("t")) > TRIAL_SECONDS, 600)
        seconds = float(player.reads("t")) if player.reads(score) != "0" else None
        outcome = "no goal" if seconds is None else f"a goal after {seconds:.0f} s"
        print(f"  {side}, robot at {robot:.1f}, ball at {ball:.1f}: {outcome}", file=sys.stderr)
        return seconds


def goals(options: Options) -> None:
    with ThreadPoolExecutor(options.jobs) as pool:
        trials = list(pool.map(lambda number: shoot(number, options), range(options.trials)))
    times = [seconds for seconds in trials if seconds is not None and seconds <= TRIAL_SECONDS]
    spread = f", in a median of {np.median(times):.0f} s, at most {max(times):.0f} s" if times else ""
    print(f"{len(times)} of {len(trials)} scored{spread}")


def half(number: int, options: Options, seconds: float) -> list[list[bytes]]:
    """The percepts of each robot from the kick-off on: first the learned team's, and then the scripted team's."""
    teams = [("learned", options.flags()), ("scripted", [*options.flags(), "--scripted"])][:: (-1) ** number]
    with contextlib.ExitStack() as exits:
        server, port, monitor = start_server(exits, options)
        players = [Player(exits, port, team, n + 1, flags) for team, flags in teams for n in range(options.players)]
        wait(lambda: len(players[-1].percepts) > 100)
        order(monitor, ["(kickOff Left)"], lambda: players[0].reads("pm") != "BeforeKickOff")
        processes = [server, *(player.process for player in players)]

        def over() -> bool:
            if any(process.poll() is not None for process in processes):
                sys.exit("error: the server or a player has ended")
            return min(float(player.reads("t")) for player in players) >= seconds - 0.1

        wait(over, 20 * seconds + 60)
    played = [[p for p in player.percepts if b"(pm BeforeKickOff)" not in p] for player in players]
    played = played[options.players :] + played[: options.players] if number % 2 else played
    return [percepts[: min(*map(len, played), round(seconds / CYCLE))] for percepts in played]


def match(options: Options) -> None:
    count = math.ceil(60 * options.minutes / HALF_SECONDS / 2) * 2
    with ThreadPoolExecutor(options.jobs) as pool:
        halves = list(pool.map(lambda n: half(n, options, 60 * options.minutes / count), range(count)))
    rows: list[list] = []
    for team, name in enumerate(("learned", "scripted")):
        robots = [percepts for robots in halves for percepts in robots[team * options.players :][: options.players]]
        scored = sum(int(read(robots[0][-1], ("sl", "sr")[(n + team) % 2])) for n, robots in enumerate(halves))
        places = [np.array([parse_percept(percept)[4:7] for percept in percepts]) for percepts in robots]
        # A robot is down from when its torso sinks until that has stayed up for half a second.
        spells = np.concatenate([np.bincount(label(binary_closing(p[:, 2] < 0.45, [1] * 25))[0])[1:] for p in places])
        beside = FIELDS[options.field][1] + 2.5  # only a penalty puts a robot there all at once
        jumps = [(np.linalg.norm(np.diff(p, axis=0), axis=1) > 0.5) & (np.abs(p[1:, 1]) > beside) for p in places]
        falls = len(spells) / options.minutes / options.players
        rows.append([name, scored, falls, CYCLE * spells.max(initial=0), sum(map(np.count_nonzero, jumps))])
    print(tabulate(rows, ["team", "goals", "falls per robot-minute", "longest down, s", "penalties"], floatfmt=".2f"))
    if total := rows[0][1] + rows[1][1]:
        low, high = binomtest(rows[0][1], total).proportion_ci()
        print(f"The learned team's share of the goals is between {low:.2f} and {high:.2f}, with 95% confidence.")
    if options.gif:
        os.environ.update(choose_graphics())
        from benchmarks.replay import draw_best_goal

        draw_best_goal(halves, options.gif)


if __name__ == "__main__":
    chosen = tyro.cli(Options, description=__doc__)
    if chosen.gif:
        video.prepare(chosen.gif)
    goals(chosen) if chosen.part == "goals" else match(chosen)
