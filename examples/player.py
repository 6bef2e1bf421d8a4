"""A T1 that plays on a stock rcssservermj: it finds the ball, walks behind it, shoots at the goal, and gets up.

    python player.py --port 60000

It shows how the three skill files join, and is no team strategy. It needs only numpy and onnxruntime.
Places are complex numbers, x + iy.
"""

import argparse
import cmath
import json
import re
import socket
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime

SKILLS = Path(__file__).resolve().parent.parent / "runs" / "pretrained" / "skills"
CYCLE = 0.02  # seconds
GOAL_LINE, HALF_GOAL = 27.5, 1.83  # metres
KICK_RANGE, KICK_ERROR = 22.0, 0.06  # metres, and radians that a shot may be off


class Skill:
    """One file, and the state that it carries from cycle to cycle."""

    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.model = onnxruntime.InferenceSession(path.read_bytes(), options)
        self.joints = json.loads(self.model.get_modelmeta().custom_metadata_map["joint_order"])
        self.start()

    def start(self) -> "Skill":
        self.state, self.done = np.zeros(self.model.get_inputs()[2].shape, np.float32), False
        return self

    def step(self, sensors: np.ndarray, command: tuple[float, float, float]) -> str:
        inputs = {"sensors": np.array([sensors], "f4"), "command": np.array([command], "f4"), "state": self.state}
        (motors,), self.state, (self.done,) = self.model.run(None, inputs)
        rows = zip(self.joints, motors.tolist(), strict=True)
        return "".join(f"({joint} {angle:.3f} 0 {kp:g} {kd:g} 0)" for joint, (angle, kp, kd) in rows)


def rotation(axis: int, degrees: float) -> np.ndarray:
    """About y (1) or z (2)."""
    c, s = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.array([[c, 0, s], [0, 1, 0], [-s, 0, c]] if axis == 1 else [[c, -s, 0], [s, c, 0], [0, 0, 1]])


class World:
    """What the player knows."""

    def __init__(self, team: str) -> None:
        self.team = team
        self.ball, self.ball_speed, self.unseen = 0j, 0.0, np.inf  # and seconds since it was last seen
        self.ball_side = 1.0  # 1 if that was on the left, and −1 on the right

    def update(self, percept: str) -> None:
        self.sensors = np.array(" ".join(re.findall(r"\((?:q|p|rt|a|ax|vx) ([^()]+)\)", percept)).split(), float)
        w, x, y, z = self.sensors[:4] / np.linalg.norm(self.sensors[:4])
        cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
        torso = np.eye(3) + 2 * w * cross + 2 * cross @ cross
        self.place, self.facing = complex(*self.sensors[4:6]), cmath.rect(1, np.arctan2(torso[1, 0], torso[0, 0]))
        self.fallen = self.sensors[6] < 0.45 or torso[2, 2] < 0.7
        self.goal = GOAL_LINE if f"(tl {self.team})" in percept else -GOAL_LINE
        self.playing = "(pm BeforeKickOff)" not in percept and "(pm GameOver)" not in percept
        self.unseen += CYCLE
        if sight := re.search(r"\(B \(pol ([^()]+)\)", percept):
            distance, azimuth, elevation = map(float, sight[1].split())
            ray = rotation(2, azimuth) @ rotation(1, -elevation) @ (distance + 0.005, 0, 0)
            head = rotation(2, self.sensors[13]) @ rotation(1, self.sensors[15])
            ball = self.place + complex(*(torso @ (head @ np.add(ray, (0.05, 0, 0.12)) + (0.0625, 0, 0.305)))[:2])
            self.ball_speed += 0.3 * (abs(ball - self.ball) / self.unseen - self.ball_speed)
            self.ball, self.unseen, self.ball_side = ball, 0.0, np.copysign(1, azimuth)

    def from_me(self, place: complex) -> complex:
        """Forward + i · left."""
        return (place - self.place) / self.facing


class Player:
    def __init__(self, folder: Path) -> None:
        self.walk, self.kick, self.get_up = (Skill(folder / f"{name}.onnx") for name in ("walk", "kick", "get_up"))
        self.skill = self.walk

    def act(self, world: World) -> str:
        if self.skill.done:
            self.skill = self.walk.start()
        if world.fallen and self.skill is not self.get_up:
            self.skill = self.get_up.start()
        command, shoot = plan(world)
        if shoot and self.skill is self.walk:
            self.skill = self.kick.start()
        return self.skill.step(world.sensors, command)  # a kick needs only its first command, and a get-up none


def plan(world: World) -> tuple[tuple[float, float, float], bool]:
    """A command for the walk, or else one for the kick."""
    ball = world.from_me(world.ball)
    if not world.playing:
        return (0, 0, 0), False
    if world.unseen > 1:
        return (0, 0, world.ball_side), False

    # A shot that may pass the posts gives the ball away. Then it dribbles towards a better place.
    shot = world.goal - world.ball
    worth_it = abs(shot) > KICK_RANGE or HALF_GOAL * abs(shot.real) / abs(shot) ** 2 > KICK_ERROR
    aim = (shot if worth_it else shot - np.copysign(4, world.goal)) / world.facing
    lined_up = 0.47 < ball.real < 0.63 and abs(ball.imag) < 0.17 and abs(cmath.phase(aim)) < 0.28
    if worth_it and lined_up and world.unseen < 0.1 and world.ball_speed < 0.25:
        return (ball.real, ball.imag, cmath.phase(aim)), True

    round_it = cmath.phase(aim / ball)  # the angle by which it must still circle the ball
    gap = 0.55 if worth_it or abs(round_it) > 0.4 else -0.8
    way = ball - gap * ball / abs(ball) * cmath.rect(1 + 0.2 * min(abs(round_it), 1), np.clip(round_it, -1, 1))
    look = cmath.phase(way if abs(way) > 1.2 else ball)
    speed = min(1.8, 2 * abs(way), 0.3 + 0.7 * abs(way)) * way / abs(way)
    return (speed.real * max(np.cos(look), 0), speed.imag, 2 * look), False


def play(player: Player, args: argparse.Namespace) -> None:
    with socket.create_connection((args.host, args.port), timeout=30) as server, server.makefile("rb") as incoming:
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        time.sleep(1)  # a server that has only just started dies if a robot joins before its first physics step
        world, message, cycle = World(args.team), f"(init T1 {args.team} {args.number})", 0
        while (cycle := cycle + 1) * CYCLE <= args.seconds:
            server.sendall(len(message).to_bytes(4, "big") + message.encode())
            size = int.from_bytes(incoming.read(4), "big")
            if not size or len(percept := incoming.read(size)) < size:
                raise ConnectionError("the server hung up (is this team's player number taken?)")
            world.update(percept.decode())
            beam = f"(beam {-2 - 2 * args.number} {args.number % 3 - 1} 0)" if cycle == 1 else ""
            message = beam + player.act(world)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=60000)
    parser.add_argument("--team", default="ppomux")
    parser.add_argument("--number", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=np.inf, help="of simulated time (default: until Ctrl-C)")
    parser.add_argument("--skills", type=Path, default=SKILLS, help="the folder of walk.onnx, kick.onnx, get_up.onnx")
    args = parser.parse_args()
    if not re.fullmatch(r"[\w.-]+", args.team, re.ASCII):
        parser.error("--team takes ASCII letters, digits, and _ . -")
    try:
        player = Player(args.skills)
    except Exception as error:  # onnxruntime's errors share no narrower base
        sys.exit(f"cannot use the skills in {args.skills}: {error}")
    try:
        play(player, args)
    except (OSError, OverflowError) as error:
        sys.exit(f"{args.host}:{args.port}: {error}")
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
