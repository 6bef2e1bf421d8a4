"""The CPU time of one robot cycle in the fast server, against a loop of nothing but `mj_step` over the same motion."""

import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import mujoco
import numpy as np
import psutil

import ppomux
from benchmarks.timing import ROOT
from ppomux.envs.robocup import binary
from ppomux.envs.robocup.servers.fast.clients import Trainer
from ppomux.envs.robocup.servers.fast.physics import KEPT
from ppomux.envs.robocup.tasks.walk import Walk

NUM_ENVS, STEPS, TURNS = 20, 100, 12


class Cost(NamedTuple):
    """Microseconds per cycle."""

    physics: float
    server: float


def measure(physics: str) -> Cost:
    """The shipped walk acts with its noise. The server and the bare loop take short turns on one core."""
    policy, cores = ppomux.load(ROOT / "runs/pretrained/t1_walk.pt", sample=True), os.sched_getaffinity(0)
    model = binary.model_text(Walk.draft_physics if physics == "draft" else None, Walk.nominal_pose, False)
    twin, sent = _Twin(binary.greeting(NUM_ENVS, model), NUM_ENVS), list[bytes]()
    with ppomux.make("T1Walk-v0", NUM_ENVS, physics=physics, envs_per_server=NUM_ENVS) as envs:
        server, request = psutil.Process(envs.server_pids[0]), envs._pool.request
        server.cpu_affinity([min(cores)])

        def record(link: Any, *messages: bytes, patience: float) -> None:
            sent.extend(messages)
            request(link, *messages, patience=patience)

        vars(envs._pool)["request"] = record
        observations, bare, before = envs.reset(seed=0)[0], 0.0, sum(server.cpu_times()[:2])
        try:
            for _ in range(TURNS):
                os.sched_setaffinity(0, {max(cores)})
                for _ in range(STEPS):
                    observations = envs.step(policy(observations))[0]
                os.sched_setaffinity(0, {min(cores)})
                bare += twin.replay(sent)
                sent.clear()
        finally:
            os.sched_setaffinity(0, cores)
        return Cost(1e6 * bare / twin.cycles, 1e6 * (sum(server.cpu_times()[:2]) - before) / twin.cycles)


class _Twin(Trainer):
    """It follows the server's messages, to learn the state before each cycle."""

    cycles = 0

    def replay(self, messages: Sequence[bytes]) -> float:
        """Time `mj_step` alone, one robot after another. Only a reset makes it set more than the controls."""
        worlds, physics, advance = self.worlds, self.worlds.physics, self.worlds._advance
        stretches: list[list[tuple[np.ndarray, list[np.ndarray]]]] = [[] for _ in range(NUM_ENVS)]
        reached = np.zeros_like(worlds.pose)

        def note(seats: Sequence[int]) -> None:
            for seat in seats:
                if (reached[seat] != worlds.pose[seat]).any():
                    stretches[seat].append((worlds._states[seat].copy(), []))
                stretches[seat][-1][1].append(worlds.control[seat].copy())
            advance(seats)
            reached[list(seats)] = worlds.pose[list(seats)]
            self.cycles += len(seats)

        vars(worlds).update(_advance=note, _roll=lambda: False)
        for message in messages:
            self.answer(message)
        self.catch_up()
        del vars(worlds)["_advance"]
        model, data, substeps, ctrl = physics.model, physics.data, physics.substeps, physics.data.ctrl
        began = time.thread_time()
        for state, controls in (stretch for theirs in stretches for stretch in theirs):
            mujoco.mj_setState(model, data, state, KEPT)
            for control in controls:
                ctrl[:] = control
                mujoco.mj_step(model, data, substeps)
        seconds = time.thread_time() - began
        assert np.allclose(data.qpos, worlds.pose[-1, 0], atol=1e-6), "the bare loop moved differently"
        return seconds
