"""Walk a T1 on a stock rcssservermj with an exported T1Walk-v0 policy. Copy it into your agent.

    rcssservermj &
    python match_agent.py --policy t1_walk.onnx --port 60000 --command 0.8 0 0

It needs only numpy and onnxruntime. `Walker` is the part to keep: give it each percept, and send what it returns.
"""

import argparse
import json
import re
import socket
import sys
import time
from typing import BinaryIO

import numpy as np
import onnxruntime

LEGS = slice(11, 23)
JUMP = 0.15  # metres in one cycle, which no robot walks
EASING = 16  # cycles from straight joints into the nominal pose, and to settle there


class Senses:
    """The robot's own sensors in one percept, in metres and radians."""

    def __init__(self, percept: str) -> None:
        def numbers(pattern: str) -> np.ndarray:
            return np.array(" ".join(re.findall(pattern + r" ([^()]+)\)", percept)).split(), float)

        quaternion = numbers(r"torso_quat\) \(q")
        w, x, y, z = quaternion / np.linalg.norm(quaternion)
        self.gravity = np.array([2 * (w * y - x * z), -2 * (y * z + w * x), 2 * (x * x + y * y) - 1])
        self.heading = np.arctan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z))
        self.position = numbers(r"torso_pos\) \(p")
        self.gyro = np.radians(numbers(r"torso_gyro\) \(rt"))
        self.angles, self.speeds = np.radians(numbers(r"\(ax")), np.radians(numbers(r"\(vx"))


class Walker:
    """Turns percepts and a wanted speed into motor commands. Every constant comes from the policy's file."""

    def __init__(self, path: str) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.policy = onnxruntime.InferenceSession(path, options)
        self.meta = {key: json.loads(text) for key, text in self.policy.get_modelmeta().custom_metadata_map.items()}
        if "gait" not in self.meta:
            raise ValueError("it is not a walk policy from `ppomux export`")
        self.gait = {key: np.array(value) for key, value in self.meta["gait"].items()}
        self.nominal = np.array(self.meta["nominal_pose"])
        self.restart()

    def restart(self) -> None:
        """Call this whenever the robot takes up walking from the nominal pose, as after a kick or getting up."""
        self.clock = self.easing = 0
        self.last: Senses | None = None
        self.command, self.mean_velocity, self.action = np.zeros(3), np.zeros(3), np.zeros(12)

    def step(self, now: Senses, wanted: np.ndarray) -> str:
        gait, cycle, last = self.gait, self.meta["cycle_seconds"], self.last or now
        if (
            np.linalg.norm(now.position - last.position) > JUMP
        ):  # a beam or the referee has left it with straight joints
            self.restart()
            self.easing = EASING
        if self.easing:
            self.easing -= 1
            return self.motors(min((EASING - self.easing) / 10, 1) * self.nominal)

        dx, dy, dz = (now.position - last.position) / cycle
        cos, sin = np.cos(now.heading), np.sin(now.heading)
        velocity = np.array([cos * dx + sin * dy, cos * dy - sin * dx, dz])
        turning = ((now.heading - last.heading + np.pi) % (2 * np.pi) - np.pi) / cycle
        self.mean_velocity += gait["smoothing"] * (np.append(velocity[:2], turning) - self.mean_velocity)
        if self.last:
            wanted = np.clip(wanted, gait["command_low"], gait["command_high"])
            self.command += np.clip(wanted - self.command, -gait["command_ramp"], gait["command_ramp"])

        # The policy always steps with its left leg. While the right one swings, it sees and acts in a mirror.
        steps, tick = divmod(self.clock, gait["step_cycles"])
        phase = (tick + 0.5) * np.pi / gait["step_cycles"]

        def mirror(values: np.ndarray, kind: str) -> np.ndarray:
            return values[gait[f"{kind}_mirror_order"]] * gait[f"{kind}_mirror_signs"] if steps % 2 else values

        torso = [now.gravity, now.gyro, velocity, self.mean_velocity, self.command]
        legs = [now.angles[LEGS], now.speeds[LEGS], self.action]
        obs = mirror(np.hstack([*torso, np.sin(phase), np.cos(phase), now.position[2], *legs]), "observation")
        action = self.policy.run(None, {"obs": obs[None].astype(np.float32)})[0][0]
        stride = np.sin(phase) * gait["lift"] + np.cos(phase) * (obs[12:15] @ gait["stride"])  # 12:15 is the command
        targets = self.nominal.copy()
        targets[LEGS] += mirror(self.meta["action_scale"] * action + stride, "action")
        self.action, self.last, self.clock = mirror(action, "action"), now, self.clock + 1
        return self.motors(targets)

    def motors(self, targets: np.ndarray) -> str:
        rows = zip(self.meta["joint_order"], np.degrees(targets), self.meta["kp"], self.meta["kd"], strict=True)
        return "".join(f"({name} {angle:.3f} 0 {kp} {kd} 0)" for name, angle, kp, kd in rows)


def exchange(server: socket.socket, incoming: BinaryIO, message: str) -> Senses:
    """Send one message and read the next percept. Each is preceded by its length."""
    server.sendall(len(message).to_bytes(4, "big") + message.encode())
    size = int.from_bytes(incoming.read(4), "big")
    if not size or len(percept := incoming.read(size)) < size:
        raise ConnectionError("the server hung up (is this team's player number taken?)")
    return Senses(percept.decode())


def walk(walker: Walker, args: argparse.Namespace) -> None:
    with socket.create_connection((args.host, args.port), timeout=30) as server, server.makefile("rb") as incoming:
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        time.sleep(1)  # a server that has only just started dies if a robot joins before its first physics step
        exchange(server, incoming, f"(init T1 {args.team} {args.number})")
        for cycle in range(1, EASING + 1):  # beam, ease into the nominal pose, and settle
            beam = "(beam {} {} {})".format(*args.beam) if cycle == 1 else ""
            start = senses = exchange(server, incoming, beam + walker.motors(min(cycle / 10, 1) * walker.nominal))
        cycle = 0
        while (cycle := cycle + 1) * walker.meta["cycle_seconds"] <= args.seconds:
            senses = exchange(server, incoming, walker.step(senses, np.array(args.command)))
            if senses.position[2] < 0.4:
                sys.exit("the robot fell")
    print(f"walked {np.linalg.norm((senses.position - start.position)[:2]):.2f} m in {args.seconds:g} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--policy", required=True, help="an .onnx file from `ppomux export`")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=60000)
    parser.add_argument("--team", default="ppomux")
    parser.add_argument("--number", type=int, default=1)
    parser.add_argument("--beam", type=float, nargs=3, default=(-10, 3, 0), metavar=("X", "Y", "DEGREES"))
    parser.add_argument("--command", type=float, nargs=3, default=(0.5, 0, 0), metavar=("VX", "VY", "TURN"))
    parser.add_argument("--seconds", type=float, default=float("inf"), help="default: until Ctrl-C")
    args = parser.parse_args()
    try:
        walker = Walker(args.policy)
    except Exception as error:  # onnxruntime's errors share no narrower base
        sys.exit(f"cannot use {args.policy}: {error}")
    try:
        walk(walker, args)
    except (OSError, OverflowError) as error:
        sys.exit(f"{args.host}:{args.port}: {error}")
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
