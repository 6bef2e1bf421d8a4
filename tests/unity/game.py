"""A stand-in for a Unity build: it plays Arena-v0 with many agents over ML-Agents' gRPC protocol.

    python -m tests.unity.game --build FILE

writes an executable that runs it. test_reference.py holds it to Unity's own Python package.
"""

import argparse
import io
import os
import shlex
import signal
import struct
import sys
import time
import uuid
from pathlib import Path

import grpc
import numpy as np
from PIL import Image

from ppomux.envs.games.arena import Arena
from ppomux.envs.unity.messages import CAPABILITIES, Message

ENGINE = uuid.UUID("e951342c-4f7e-11ea-b238-784f4387d1f7")
PARAMETERS = uuid.UUID("534c891e-810f-11ea-a9d0-822485860400")
STATISTICS = uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520")
ECHO = uuid.UUID("621f0a70-4f87-11ea-a6bf-784f4387d1f7")  # the game's own: it answers each message in capitals
BRANCHES = [2, 3, 3]
ROOT = Path(__file__).resolve().parents[2]


def build(path):
    path = Path(path).absolute()
    python, root = shlex.quote(sys.executable), shlex.quote(str(ROOT))
    path.write_text(f'#!/bin/sh\nPYTHONPATH={root} exec {python} -m tests.unity.game "$@"\n')
    path.chmod(0o755)
    return path


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--build", metavar="FILE")
    add("--mlagents-port", type=int, default=5004)
    add("-nographics", action="store_true")
    add("-batchmode", action="store_true")
    add("-logFile", default="Player.log")
    add("--agents", type=int, default=16)
    add("--replicator", action="store_true", help="it has --agents in each of the areas that the trainer asks for")
    add("--local", action="store_true", help="no agent asks the trainer, as when their Behavior Type is Heuristic Only")
    add("--grid", metavar="NAME", help="a grid sensor, which needs no graphics")
    add("--empty-grid", action="store_true")
    add("--fragile-camera", action="store_true", help="without graphics it crashes, rather than see nothing")
    add("--headless-host", action="store_true", help="it cannot start with graphics")
    add("--awkward", action="store_true", help="agents decide at different rates, pause, and leave and come back")
    add("--actions", choices=["mixed", "discrete", "continuous"], default="mixed")
    add("--camera", choices=["png", "grey", "floats"])
    add("--ledger", action="store_true", help="a last sensor: id, episode, step, the last action's sum, its reward")
    add("--short", type=int, help="interrupt episodes after about this many steps")
    add("--bystanders", type=int, metavar="TICK", help="agents of a second behaviour appear at this tick")
    add("--duels", action="store_true", help="pairs of two teams: an ending is a win, and a loss for the other agent")
    add("--version", default="1.5.0")
    add("--seed", type=int, help="in place of the trainer's")
    add("--fail", choices=["crash", "freeze"], help="once the file `fail` exists in the working directory")
    return parser.parse_args()


def floats(name, values):
    values = np.asarray(values, "<f4")
    return {"name": name, "shape": values.shape, "floats": {"packed": values.tobytes()}}


class Agent:
    def __init__(self, scene, number, behavior):
        self.scene, self.options, self.behavior = scene, scene.options, behavior
        self.arena, self.rng = Arena("both" if self.options.camera else "rays"), np.random.default_rng(number)
        self.arena.reset(seed=scene.seed + number)
        self.period = 1 + number % 3 if self.options.awkward else 1
        self.id, self.episode = number, 0
        self.begin(0)

    def begin(self, delay):
        self.obs, self.info = self.arena.reset()
        self.episode += 1
        self.due, self.reward, self.echo, self.ending = self.scene.tick + delay, 0.0, 0.0, None

    def act(self, action):
        kind = self.options.actions
        continuous, discrete = list(action.continuous), list(action.discrete)
        if len(continuous) != self.scene.spec["continuous"] or len(discrete) != len(self.scene.spec["branches"]):
            sys.exit(f"a wrong action for {kind}: {continuous}, {discrete}")
        if discrete and not self.info["action_mask"][discrete[0]]:
            sys.exit("a forbidden action")
        if kind == "continuous":
            keys, turn = [continuous[1] > 0, *(round(value) + 1 for value in continuous[2:])], continuous[0]
        else:
            keys, turn = discrete, continuous[0] if continuous else 0.3
        chosen = {"fire": keys[0], "move": np.subtract(keys[1:], 1), "turn": [turn]}
        self.obs, self.reward, terminated, truncated, self.info = self.arena.step(chosen)
        self.echo, self.due = sum(continuous) + sum(discrete), self.scene.tick + self.period
        truncated |= self.arena.steps >= (self.options.short or 1e9) + self.id % 4
        self.ending = "done" if terminated else "interrupted" if truncated else None

    def reports(self):
        if self.scene.tick < self.due:
            return []
        reports = [self.report()]
        if self.ending:
            self.scene.statistic("Arena/Wins", self.info.get("is_success", 0), 2)
            self.scene.statistic("Arena/Steps", self.arena.steps, 0)
            habit = self.rng.choice(["at once", "pause", "leave"]) if self.options.awkward else "at once"
            self.id += 1000 * (habit == "leave")
            self.begin({"at once": 0, "pause": 1, "leave": 7}[habit])
            reports = self.reports() + reports  # the order within an exchange is not promised
        return reports

    def report(self):
        info, rays = self.info, self.obs["rays"] if self.options.camera else self.obs
        sensors = [
            *([self.camera()] if self.options.camera else []),
            *([self.grid()] if self.options.grid else []),
            floats("RayPerceptionSensor", rays[:-3]),
            floats("VectorSensor_size3", rays[-3:]),
            floats("objective:reach,shoot", np.eye(2)[info["objective"]]),
            floats(
                "result:time_left,won,reward",
                [info["time_left"], info.get("is_success", 0), info.get("result_reward", 0)],
            ),
        ]
        if self.options.ledger:
            sensors.append(floats("vitals", [self.id, self.episode, self.arena.steps, self.echo, self.reward]))
        shared = self.reward / 2 if self.options.awkward else 0.0
        return {
            "id": self.id,
            "reward": self.reward - shared,
            "group_reward": shared,
            "done": self.ending is not None,
            "interrupted": self.ending == "interrupted",
            "forbidden": (info["action_mask"] == 0).tolist() if self.scene.spec["branches"] else [],
            "observations": sensors,
        }

    def grid(self):
        return floats(self.options.grid, (self.rng.random((2, 6, 6)) < 0.2) * (not self.options.empty_grid))

    def camera(self):
        if self.options.nographics and self.options.fragile_camera:
            os.kill(os.getpid(), signal.SIGSEGV)
        pixels = self.obs["pixels"][:, :40] * (not self.options.nographics)
        if self.options.camera == "floats":
            return floats("CameraSensor", pixels.transpose(2, 0, 1) / 255)
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        mapping = [0, 0, 0] if self.options.camera == "grey" else [0, 1, 2]
        shape = [len(set(mapping)), *pixels.shape[:2]]
        png = {"compression": 1, "png": file.getvalue(), "channel_mapping": mapping}
        return {"name": "CameraSensor", "shape": shape} | png


class Scene:
    def __init__(self, options, hello):
        self.options, self.seed, self.tick = options, hello.seed if options.seed is None else options.seed, 0
        options.agents *= hello.num_areas if options.replicator else 1
        branches = [] if options.actions == "continuous" else BRANCHES
        continuous = {"mixed": 1, "discrete": 0, "continuous": 4}[options.actions]
        self.spec = {"continuous": continuous, "branches": branches, "num_branches": len(branches)}
        self.agents, self.announced, self.deciding, self.outbox = [], set(), {}, b""

    def take(self, step):
        data = step.side_channel
        while data:
            (size,) = struct.unpack_from("<i", data, 16)
            self.listen(uuid.UUID(bytes_le=data[:16]), data[20 : 20 + size])
            data = data[20 + size :]
        if step.command == 1:
            self.reset()
            return
        given = {entry.name: entry.value.agents for entry in step.behaviors}
        for name, agents in self.deciding.items():
            for agent, action in zip(agents, given.get(name, []), strict=True):
                agent.act(action)
        for pair in zip(self.agents[::2], self.agents[1::2], strict=True) if self.options.duels else ():
            if winner := next((agent for agent in pair if agent.ending), None):
                for agent in pair:
                    agent.reward, agent.ending = 1.0 if agent is winner else -1.0, "done"
        self.tick += 1

    def reset(self):
        for agent in self.agents:
            agent.begin(0)
        teams = 1 + self.options.duels
        self.agents = self.agents or [Agent(self, n, f"Arena?team={n % teams}") for n in range(self.options.agents)]

    def listen(self, channel, payload):
        """What it is told comes back as statistics, where a test can see it."""
        if channel == ENGINE and payload[0] == 2:
            self.statistic("time_scale", struct.unpack_from("<f", payload, 4)[0], 1)
        elif channel == ENGINE and payload[0] == 0:
            self.statistic("window_width", struct.unpack_from("<i", payload, 4)[0], 1)
        elif channel == PARAMETERS:
            (length,) = struct.unpack_from("<i", payload)
            self.statistic(payload[4 : 4 + length].decode(), struct.unpack_from("<f", payload, 8 + length)[0], 1)
        elif channel == ECHO:
            self.say(ECHO, payload.upper())

    def statistic(self, name, value, method):
        self.say(STATISTICS, struct.pack("<i", len(name)) + name.encode() + struct.pack("<fi", value, method))

    def say(self, channel, payload):
        self.outbox += channel.bytes_le + struct.pack("<i", len(payload)) + payload

    def output(self):
        if self.tick == self.options.bystanders and len(self.agents) == self.options.agents:
            self.agents += [Agent(self, 500 + n, "Bystander?team=1") for n in range(2)]
        reports, self.deciding = {}, {}
        for agent in self.agents:
            for report in agent.reports():
                reports.setdefault(agent.behavior, []).append(report)
                self.deciding.setdefault(agent.behavior, []).extend([] if report["done"] else [agent])
        entries = [{"name": name, "value": {"agents": agents}} for name, agents in reports.items()]
        output = {"step": {"behaviors": entries, "side_channel": self.outbox}}
        if new := set(reports) - self.announced:
            output["hello"] = {"behaviors": [{"name": name, "actions": self.spec} for name in new]}
        self.announced |= new
        self.outbox = b""
        return output


def play(options):
    channel = grpc.insecure_channel(f"127.0.0.1:{options.mlagents_port}", [("grpc.enable_http_proxy", 0)])
    method = "/communicator_objects.UnityToExternalProto/Exchange"
    call = channel.unary_unary(method, Message.SerializeToString, Message.FromString)

    def exchange(output):
        reply = call(Message(header={"status": 200}, output=output))
        if reply.header.status != 200:
            sys.exit(0)
        return reply.input

    def crash(words):
        print(words) if options.logFile == "-" else Path(options.logFile).write_text(words)
        sys.stdout.flush()
        os.abort()

    if options.headless_host and not options.nographics:
        crash("Failed to initialize the graphics")
    scene = Scene(options, exchange({"hello": {"version": options.version, "capabilities": CAPABILITIES}}).hello)
    order = exchange(None)
    while options.local:
        time.sleep(1)
    while True:
        scene.take(order.step)
        if options.fail and os.path.exists("fail"):
            os.remove("fail")
            time.sleep(1e6) if options.fail == "freeze" else crash("NullReferenceException")
        order = exchange(scene.output())


if __name__ == "__main__":
    arguments = parse()
    try:
        build(arguments.build) if arguments.build else play(arguments)
    except grpc.RpcError:  # as in Unity, a build quits when its trainer has gone
        sys.exit(0)
