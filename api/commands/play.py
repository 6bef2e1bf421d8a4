"""`ppomux play`"""

import itertools
import logging
import math
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

from ppomux.algos.support.evaluation import play, team_size
from ppomux.algos.support.flags import FilePath, Finite, Positive
from ppomux.algos.support.log import number
from ppomux.commands import video
from ppomux.commands.player import Player, PlayerOptions
from ppomux.envs import PpomuxError, SocketVectorEnv
from ppomux.envs.opposed import Opponent, Opposed

VIDEO_SECONDS = 10.0


@dataclass
class Options(PlayerOptions):
    """Watch a policy in real time: a robot in the official server's viewer, any other env in its own window."""

    # --- playing
    speed: Positive = 1.0
    """2 is twice as fast as real time"""
    seconds: Positive | None = None
    """simulated time to play (if None: until Ctrl-C, or 10 for a video)"""
    command: tuple[Finite, Finite, Finite] | None = None
    """for a walk: a fixed forward, sideways and turning speed (if None: random ones)"""
    video: FilePath | None = None
    """record into this .mp4 or .gif instead, which needs no display"""


def main(options: Options) -> None:
    player = Player(options)
    if options.command and not (player.task and player.task.takes_command):
        raise PpomuxError(
            f"--command is for tasks that follow one, such as T1Walk-v0, and {player.recipe.env_id} does not"
        )

    if options.video:
        video.prepare(options.video)
        with player.make_envs(1, server="fast", render_mode="rgb_array") as envs:
            steps = _steps(envs, player, options, options.seconds or VIDEO_SECONDS)
            video.record(options.video, envs, steps, options.speed)
        print(f"Wrote {options.video}")
        return

    has_display = sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if not has_display and not options.connect:
        raise PpomuxError("there is no display to open a window on: record with --video walk.mp4 instead")
    logging.getLogger("ppomux").disabled = True  # closing the window is no fault to report
    with player.make_envs(1, server="official" if player.task else "fast", render_mode="human") as envs:
        due = time.monotonic()
        for _ in _steps(envs, player, options, options.seconds):
            if envs.faults:
                print("The simulator has closed.")
                break
            due = max(due + 1 / (envs.metadata["render_fps"] * options.speed), time.monotonic() - 0.1)
            time.sleep(max(0.0, due - time.monotonic()))


def _steps(envs: SocketVectorEnv, player: Player, options: Options, seconds: float | None) -> Iterator[None]:
    """Play episode after episode, pausing after every step."""
    policy = player.policy(envs)
    if isinstance(envs, Opposed):
        itself = player.self_play and "opponent" not in options.named
        envs.choose = itertools.cycle(
            [Opponent("", {0: player.policy(envs)})] if itself else player.opponents(envs)
        ).__next__

    def forever() -> Iterator[None]:
        for seed in itertools.count(options.seed):
            plans = [[{"command": options.command} if options.command else None]]
            for finished in play(
                envs, policy, plans * (1 if team_size(envs) else envs.num_envs), [seed] * envs.num_envs
            ):
                for episode in finished:
                    print(f"return {number(episode.total)}, length {episode.length}", flush=True)
                yield

    return itertools.islice(forever(), None if seconds is None else math.ceil(seconds * envs.metadata["render_fps"]))
