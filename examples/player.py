"""A T1 that plays football on a stock rcssservermj, with a learned policy or a hand-written one.

    python player.py --port 60000

soccer.onnx tracks the ball and the robots, decides, and keeps to the rules. The three skill files move the joints.
This program only passes values between them and the server. It needs only numpy and onnxruntime.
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
SLOTS = 11  # player numbers in a team
FIELDS = np.array([(27.5, 18, 5.5), (52.5, 34, 9.15)])  # metres to the goal lines, the side lines and the centre circle
PAUSES = "beforekickoff", "goal_left", "goal_right", "gameover"


class Graph:
    """One file, and the state that it carries from cycle to cycle."""

    def __init__(self, folder: Path, name: str) -> None:
        options, path = onnxruntime.SessionOptions(), folder / f"{name}.onnx"
        options.intra_op_num_threads = 1
        self.model = onnxruntime.InferenceSession((path if path.exists() else SKILLS / path.name).read_bytes(), options)
        self.shapes = {entry.name: entry.shape for entry in self.model.get_inputs()}
        self.outputs = [entry.name for entry in self.model.get_outputs()]
        self.start()

    def start(self) -> "Graph":
        self.state, self.done = np.zeros(self.shapes["state"]), False
        return self

    def step(self, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        """It takes those of the inputs that it has."""
        inputs["state"] = self.state
        feed = {name: np.resize(inputs[name], shape).astype(np.float32) for name, shape in self.shapes.items()}
        results = {name: rows[0] for name, rows in zip(self.outputs, self.model.run(None, feed), strict=True)}
        self.state, self.done = results["next_state"], bool(results.get("done"))
        return results


class World:
    """What the newest percept says."""

    def __init__(self, team: str) -> None:
        self.team, self.mode, self.misfits = team, "", np.zeros(len(FIELDS))

    def update(self, percept: str) -> None:
        self.sensors = np.array(" ".join(re.findall(r"\((?:q|p|rt|a|ax|vx) ([^()]+)\)", percept)).split(), float)
        w, x, y, z = self.sensors[:4] / np.linalg.norm(self.sensors[:4])
        self.place = complex(*self.sensors[4:6])
        self.facing = cmath.rect(1, np.arctan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z)))
        self.fallen = self.sensors[6] < 0.45 or 1 - 2 * (x * x + y * y) < 0.7

        self.seen = np.zeros((1 + 2 * SLOTS, 3))  # the ball, our heads by number, and theirs
        for sight in re.findall(r"\(B \(pol ([^()]+)\)", percept):
            self.seen[0] = sight.split()
        for team, number, sight in re.findall(r"\(team ([^()]+)\) ?\(id (\d+)\)\(head \(pol ([^()]+)\)", percept):
            self.seen[1 + (int(number) - 1) % SLOTS + SLOTS * (team != self.team)] = sight.split()
        # No percept names the field, but the distances of the goal posts fit only one.
        for end, distance in re.findall(r"\(g_([lr])\w+ \(pol ([^() ]+)", percept):
            self.misfits += np.abs(np.abs(self.place - FIELDS[:, 0] * (1 if end == "r" else -1)) - float(distance))
        self.field = FIELDS[self.misfits.argmin()]

        self.side = 1 if f"(tl {self.team})" in percept else -1
        self.last_mode, self.mode = self.mode, percept.partition("(pm ")[2].partition(")")[0].lower()
        self.restart = self.side * (self.mode.endswith("left") - self.mode.endswith("right"))


class Player:
    def __init__(self, folder: Path, number: int, scripted: bool) -> None:
        names = "soccer", "walk", "pass", "get_up"
        self.mind, self.walk, self.kick, self.get_up = (Graph(folder, name) for name in names)
        about = self.walk.model.get_modelmeta().custom_metadata_map
        self.joints, self.free_head = json.loads(about["joint_order"]), "free_joints" in about
        self.skill, self.number, self.scripted = self.walk, number, scripted
        self.known = np.zeros((1 + 2 * SLOTS, 6))  # x, y, their speeds, how fresh that is, and whether it lies

    def act(self, world: World) -> str:
        paused, beam = world.mode in PAUSES, ""
        if paused and world.mode != world.last_mode:  # into its own half, and outside the circle
            place = cmath.rect(world.field[2] + self.number**2 % 11, 0.45 * (self.number // 2) * (-1) ** self.number)
            beam, self.skill = f"(beam {-abs(place.real):.2f} {place.imag:.2f} 0)", self.walk.start()
        elif self.skill.done:
            self.skill = self.walk.start()
        elif world.fallen and self.skill is not self.get_up:
            self.skill = self.get_up.start()

        busy = self.skill is self.kick, self.skill is self.get_up
        restart = world.restart, world.mode.startswith("kickoff"), world.mode.startswith("goal_kick")
        wishes = (0, 0, 0, 0, 0, 0) if paused else script(world, self.known) if self.scripted else None
        orders = self.mind.step(
            sensors=world.sensors,
            seen=world.seen,
            game=np.array([*busy, world.side, *np.multiply(restart, not paused), *world.field]),
            override=np.zeros(7) if wishes is None else np.array([1, *wishes]),
        )
        self.known = orders["known"]
        if orders["kick"][0]:
            self.skill = self.kick.start()
        command = orders["kick"][1:] if self.skill is self.kick else orders["walk"]  # a pass needs only its first
        motors = self.skill.step(sensors=world.sensors, command=command, ball=world.seen[0])["motors"]
        if self.skill is self.walk and self.free_head:
            motors[:2, 0] = orders["head"]
        rows = zip(self.joints, motors.tolist(), strict=True)
        return beam + "".join(f"({joint} {angle:.3f} 0 {kp:g} {kd:g} 0)" for joint, (angle, kp, kd) in rows)


def script(world: World, known: np.ndarray) -> tuple[float, ...]:
    """The hand-written play: the forward, sideways and turning speed, whether to pass, the aim, and the length.

    Whoever is nearest walks behind the ball and shoots at the goal. The others wait between the ball and their own.
    """
    places, fresh, goal = known[:, 0] + 1j * known[:, 1], known[:, 4], world.side * world.field[0]
    ball = (places[0] + 0.5 * complex(*known[0, 2:4]) - world.place) / world.facing  # forward + i · left
    if fresh[0] < 0.5:
        return 0, 0, np.copysign(1, ball.imag) if fresh[0] > 0.25 else 1, 0, 0, 0
    mates = places[1 : 1 + SLOTS][(fresh[1 : 1 + SLOTS] > 0.2) & (known[1 : 1 + SLOTS, 5] == 0)]
    if nearer := np.count_nonzero(np.abs(mates - places[0]) < abs(world.place - places[0]) - 0.3):
        spot = places[0] + (-goal - places[0]) * min(0.3 * nearer, 0.7) + 2j * (-1) ** nearer
        return *walk_to((spot - world.place) / world.facing, ball), 0, 0, 0

    # From a narrow angle a shot would miss and give the ball away. Then it passes to a place before the goal.
    shot = goal - places[0]
    narrow = abs(shot.imag) > 1.5 + abs(shot.real)
    aim = (shot - narrow * np.copysign(5, goal)) / world.facing
    round_it = cmath.phase(aim / ball)  # the angle by which it must still circle the ball
    way = ball - 0.6 * ball / abs(ball) * cmath.rect(1 + 0.2 * min(abs(round_it), 1), np.clip(round_it, -1, 1))
    return *walk_to(way, ball), abs(cmath.phase(aim)) < 0.6, cmath.phase(aim), abs(aim) + 6 * (not narrow)


def walk_to(way: complex, watch: complex) -> tuple[float, float, float]:
    look = cmath.phase(way if abs(way) > 1.2 else watch)
    speed = cmath.rect(min(2, 2 * abs(way), 0.3 + 0.7 * abs(way)), cmath.phase(way))
    return speed.real * max(np.cos(look), 0), speed.imag, 2 * look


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
            if world.misfits.any() or cycle > 25:  # it needs to know the field before it beams
                message = player.act(world)
            else:
                message, world.mode = "(syn)", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=60000)
    parser.add_argument("--team", default="ppomux")
    parser.add_argument("--number", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=np.inf, help="of simulated time (default: until Ctrl-C)")
    parser.add_argument("--scripted", action="store_true", help="play by hand-written rules, and not by the policy")
    parser.add_argument(
        "--skills",
        type=Path,
        default=SKILLS,
        help="a folder with any of soccer.onnx, walk.onnx, pass.onnx, get_up.onnx",
    )
    args = parser.parse_args()
    if not re.fullmatch(r"[\w.-]+", args.team, re.ASCII):
        parser.error("--team takes ASCII letters, digits, and _ . -")
    if not any((args.skills / f"{name}.onnx").exists() for name in ("soccer", "walk", "pass", "get_up")):
        sys.exit(f"cannot use the skills in {args.skills}: it has none of the four files")
    try:
        player = Player(args.skills, args.number, args.scripted)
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
