"""examples/player.py on a stock rcssservermj: shots at an empty goal from random places, and a two-a-side half."""

import cmath
import contextlib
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

sys.path.append(str(ROOT := Path(__file__).resolve().parent.parent))  # benchmarks/ is not installed

from ppomux.commands import video
from ppomux.envs.graphics import choose_graphics
from ppomux.envs.robocup.codec import parse_percept
from ppomux.net.address import LOOPBACK, Address, listen
from ppomux.net.framing import frame

GOAL_LINE, SIDE_LINE = 27.5, 18.0
TRIAL_SECONDS, HALF_SECONDS = 60, 300


@dataclass
class Options:
    part: Literal["goals", "half"] = "goals"
    trials: int = 20
    """the player takes the left and the right side in turn"""
    real_time: bool = False
    """for the goals; the half always is"""
    seed: int = 0
    jobs: int = 2
    gif: Path | None = None
    """draw the quickest goal"""


class Player:
    """The example, as a process. Its connection passes through here, which is how the game is watched."""

    def __init__(self, exits: contextlib.ExitStack, port: int, team: str, number: int, seconds: float = 1e9) -> None:
        self.percepts: list[bytes] = []
        with listen(Address(LOOPBACK, 0)) as listener:
            flags = f"--port {listener.getsockname()[1]} --team {team} --number {number} --seconds {seconds}"
            self.process = exits.enter_context(started([ROOT / "examples" / "player.py", *flags.split()]))
            listener.settimeout(60)
            ends = listener.accept()[0], socket.create_connection((LOOPBACK, port))
        for source, sink, kept in ((*ends, []), (*ends[::-1], self.percepts)):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_relay, args=(source, sink, kept), daemon=True).start()
        wait(lambda: len(self.percepts) > 3)

    def reads(self, name: str) -> str:
        """A value of the game's state."""
        found = re.search(rf"\({name} ([^()]+)\)", self.percepts[-1].decode())
        assert found
        return found[1]


def _relay(source: socket.socket, sink: socket.socket, kept: list[bytes]) -> None:
    with contextlib.suppress(OSError), sink, source.makefile("rb") as file:
        while head := file.read(4):
            kept.append(file.read(int.from_bytes(head, "big")))
            sink.sendall(head + kept[-1])
        sink.shutdown(socket.SHUT_RDWR)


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


def start_server(exits: contextlib.ExitStack, real_time: bool) -> tuple[subprocess.Popen, int, int]:
    """The process, and its ports for agents and monitors."""
    with listen(Address(LOOPBACK, 0)) as one, listen(Address(LOOPBACK, 0)) as other:
        ports = one.getsockname()[1], other.getsockname()[1]
    flags = (
        f"--host {LOOPBACK} --aport {ports[0]} --mport {ports[1]} --no-render --{'' if real_time else 'no-'}realtime"
    )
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


def place(rng: np.random.Generator, goal: float) -> complex:
    """On the field, 8 to 20 m from the middle of the goal, in any direction."""
    while True:
        spot = goal - np.sign(goal) * cmath.rect(rng.uniform(8, 20), rng.uniform(-np.pi / 2, np.pi / 2))
        if abs(spot.real) < GOAL_LINE - 0.5 and abs(spot.imag) < SIDE_LINE - 0.5:
            return spot


def shoot(number: int, options: Options) -> tuple[float | None, list[bytes]]:
    """One trial: the seconds until the goal, if there was one, and the percepts."""
    rng, side = np.random.default_rng([options.seed, number]), ("Left", "Right")[number % 2]
    robot, ball = (place(rng, GOAL_LINE if side == "Left" else -GOAL_LINE) for _ in range(2))
    with contextlib.ExitStack() as exits:
        _, port, monitor = start_server(exits, options.real_time)
        if side == "Right":  # the first team to join gets the left
            Player(exits, port, "others", 1, seconds=0.2).process.wait()
        player = Player(exits, port, "ppomux", 1)
        commands = [
            "(dropBall)",
            f"(ball (pos {ball.real} {ball.imag} 0.11)(vel 0 0 0))",
            f"(agent (unum 1)(team {side})(move {robot.real} {robot.imag} 0.6735 {rng.uniform(-180, 180)}))",
        ]
        order(monitor, commands, lambda: player.reads("pm") == "PlayOn")
        first, score = len(player.percepts), "s" + side[0].lower()
        wait(lambda: player.reads(score) != "0" or float(player.reads("t")) > TRIAL_SECONDS, 600)
        seconds = float(player.reads("t")) if player.reads(score) != "0" else None
        outcome = "no goal" if seconds is None else f"a goal after {seconds:.0f} s"
        print(f"  {side}, robot at {robot:.1f}, ball at {ball:.1f}: {outcome}", file=sys.stderr)
        return seconds, player.percepts[first:]


def goals(options: Options) -> None:
    if options.gif:
        video.prepare(options.gif)
    with ThreadPoolExecutor(options.jobs) as pool:
        trials = list(pool.map(lambda number: shoot(number, options), range(options.trials)))
    scored = [(seconds, percepts) for seconds, percepts in trials if seconds is not None and seconds <= TRIAL_SECONDS]
    times = [seconds for seconds, _ in scored] or [np.nan]
    print(f"{len(scored)} of {len(trials)} scored, in a median of {np.median(times):.0f} s, at most {max(times):.0f} s")
    if options.gif and scored:
        os.environ.update(choose_graphics())
        from benchmarks.replay import draw

        draw(min(scored, key=lambda goal: goal[0])[1], GOAL_LINE, options.gif)


def half() -> None:
    with contextlib.ExitStack() as exits:
        server, port, monitor = start_server(exits, real_time=True)
        players = [Player(exits, port, team, number) for team in ("blue", "red") for number in (1, 2)]
        time.sleep(2)
        order(monitor, ["(kickOff Left)"], lambda: players[0].reads("pm") != "BeforeKickOff")
        began, processes = time.monotonic(), [server, *(player.process for player in players)]

        def crashed() -> int:
            return sum(process.poll() is not None for process in processes)

        wait(lambda: crashed() or float(players[0].reads("t")) >= HALF_SECONDS - 0.1, 3 * HALF_SECONDS)
        print(f"{players[0].reads('t')} s of play in {time.monotonic() - began:.0f} s, with {crashed()} crashes.")
        print(f"The score is {players[0].reads('sl')}:{players[0].reads('sr')}.")
    for number, player in enumerate(players):
        down = "".join("x" if parse_percept(percept)[6] < 0.45 else " " for percept in player.percepts).split()
        longest = 0.02 * max(map(len, down), default=0)
        print(f"Player {number + 1} was down {len(down)} times, for at most {longest:.1f} s.")


if __name__ == "__main__":
    chosen = tyro.cli(Options, description=__doc__)
    goals(chosen) if chosen.part == "goals" else half()
