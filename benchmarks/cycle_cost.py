"""The CPU time of one robot cycle in the fast server and in the client, against bare physics."""

import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import mujoco
import numpy as np
import psutil

from ppomux.algos.ppo_continuous import GATHER
from ppomux.envs import SocketVectorEnv
from ppomux.envs.robocup import binary
from ppomux.envs.robocup.driver import RobotDriver
from ppomux.envs.robocup.servers.fast.commands import Commands
from ppomux.envs.robocup.servers.fast.physics import Physics
from ppomux.envs.robocup.servers.fast.world import World
from ppomux.envs.robocup.servers.model import robot_on_plane
from ppomux.envs.robocup.t1 import SUBSTEPS
from ppomux.envs.robocup.tasks.stand import Stand
from ppomux.net.process import set_batch_scheduling

NUM_ENVS, STEPS = 20, 4000


class Cost(NamedTuple):
    """Microseconds per cycle."""

    physics: float  # on the official robot model
    trimmed_physics: float  # on the fast server's copy, which lacks what cannot change the motion
    server: float
    client: float


class RecordingDriver(RobotDriver):
    def __init__(self) -> None:
        super().__init__(Stand(NUM_ENVS), fast=True)
        self.sent: list[list[bytes]] = [[] for _ in range(NUM_ENVS)]

    def reset_messages(self, env: int, seed: int | None, options: dict | None) -> Sequence[bytes]:
        messages = super().reset_messages(env, seed, options)
        self.sent[env] += messages
        return messages

    def step_messages(self, ids: np.ndarray, actions: Any) -> Sequence[bytes]:
        messages = super().step_messages(ids, actions)
        for env, message in zip(ids.tolist(), messages, strict=True):
            self.sent[env].append(message)
        return messages


def measure() -> Cost:
    """Everything runs on one core, so that the figures are taken under the same conditions."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    set_batch_scheduling(0, True)
    try:
        driver = RecordingDriver()
        server, client = _collect(driver)
        scripts = [[cycle for message in messages for cycle in _cycles(message)] for messages in driver.sent]
        cycles = sum(map(len, scripts))
        return Cost(*(1e6 * seconds / cycles for seconds in (*_replay(scripts), server, client)))
    finally:
        set_batch_scheduling(0, False)
        os.sched_setaffinity(0, cores)


def _collect(driver: RecordingDriver) -> tuple[float, float]:
    """Step as the trainer does, with an untrained policy's noise drawn beforehand in place of the network."""
    noise = np.random.default_rng(0).normal(size=(STEPS + NUM_ENVS, 23)).astype(np.float32)
    with SocketVectorEnv(driver, NUM_ENVS, ["ppomux.envs.robocup.servers.fast"]) as envs:
        server = psutil.Process(envs.server_pids[0])
        server_before, client_before = sum(server.cpu_times()[:2]), time.thread_time()
        envs.async_reset(seed=0)
        taken = 0
        while taken < STEPS:
            ids = envs.recv(NUM_ENVS, patience=GATHER)[4]["env_id"]
            envs.send(noise[taken : taken + len(ids)], ids)
            taken += len(ids)
        envs.recv(NUM_ENVS)
        client = time.thread_time() - client_before
        time.sleep(0.1)  # the server answers first and steps afterwards
        return sum(server.cpu_times()[:2]) - server_before, client


def _cycles(message: bytes) -> list[Commands]:
    """A binary message as the commands of each cycle that it stands for."""
    if message.startswith(binary.RESET):
        _, beam, beam_cycles, rows, *_ = binary.read_reset(message, 256)
    else:
        beam, beam_cycles, rows = [], 0, np.frombuffer(message, offset=binary.HEAD)[None]
    gains = np.frombuffer(message[binary.MARK : binary.HEAD]).reshape(-1, 2).tolist()
    motors = [{n: [angle, 0, *gains[n], 0] for n, angle in enumerate(row)} for row in rows.tolist()]
    return [Commands(beam if cycle < beam_cycles else None, commands) for cycle, commands in enumerate(motors)]


def _replay(sent: list[list[Commands]]) -> list[float]:
    """Time a loop of nothing but `mj_step` over the same motion, one robot after another, on both models."""
    physics, official, seconds = Physics(), robot_on_plane().compile(), [0.0, 0.0]
    motors = [official.actuator(physics.model.actuator(n).name).id for n in range(physics.model.nu)]
    for cycles in sent:
        world, script = World(physics), []
        for commands in cycles:  # work out each cycle's controls, and the state after each beam, beforehand
            world.apply(commands)
            script.append((world.control.copy(), world.pose.copy() if commands.beam else None))
        world.step()  # puts its gains into the model
        official.actuator_biasprm[:] = 0
        official.actuator_biasprm[motors] = physics.model.actuator_biasprm
        heights = []
        for which, (model, columns) in enumerate([(official, np.array(motors)), (physics.model, slice(None))]):
            data = mujoco.MjData(model)
            controls, began = data.ctrl, time.thread_time()
            for control, beamed in script:
                controls[columns] = control
                if beamed is not None:
                    data.qpos[:], data.qvel[:], data.qacc_warmstart[:] = beamed, 0, 0
                mujoco.mj_step(model, data, SUBSTEPS)
            seconds[which] += time.thread_time() - began
            heights.append(data.qpos[2])
        assert abs(heights[0] - heights[1]) < 0.01, "the two models moved differently"
    return seconds
