"""Records what a release does, for test_pins.py to hold later ones to. It uses only names that release 0.1 had.

The files in tests/fixtures/release-0.1 came from running it against commit e268d66, and are never regenerated.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime

import envs

TASKS = {"T1Stand-v0": {}, "T1Walk-v0": {}, "T1Route-v0": {"leg_length": 0.6}}
NUM_ENVS, STEPS, SEED = 2, 170, 7


def task_class(env_id):
    return envs.registry.robot_task(env_id)


def spied(env_id, calls):
    """The task under another id, noting every percept that it gets and every target that it gives."""

    class Spy(task_class(env_id)):
        def observe(self, ids, percept):
            calls["percepts"].append(percept.values.copy())
            return super().observe(ids, percept)

        def targets(self, ids, actions):
            calls["targets"].append(np.zeros((NUM_ENVS, 23)))
            calls["targets"][-1][ids] = targets = super().targets(ids, actions)
            return targets

    envs.register_task(f"Spied{env_id}", Spy)
    return f"Spied{env_id}"


def play(env_id, act, steps):
    calls = {"percepts": [], "targets": [], "actions": [], "obs": [], "rewards": [], "ended": []}
    with envs.make(spied(env_id, calls), NUM_ENVS, env_kwargs=TASKS[env_id]) as env:
        calls["obs"].append(env.reset(seed=SEED)[0])
        for step in range(steps):
            calls["actions"].append(act(step, calls["obs"][-1]))
            obs, rewards, terminated, truncated, _ = env.step(calls["actions"][-1])
            for name, value in (("obs", obs), ("rewards", rewards), ("ended", terminated | truncated)):
                calls[name].append(value)
    return {name: np.array(values) for name, values in calls.items()}


def main(root, out):
    from torch import from_numpy

    from algos.commands.subject import load_agent
    from algos.support import checkpoint

    walk, rng = onnxruntime.InferenceSession(root / "runs/pretrained/t1_walk.onnx"), np.random.default_rng(0)
    for env_id in TASKS:
        if env_id == "T1Stand-v0":
            record = play(env_id, lambda *_: rng.normal(size=(NUM_ENVS, 23)).astype("f4"), 90)
        else:
            record = play(env_id, lambda _, obs: walk.run(None, {"obs": obs})[0], STEPS)
        np.savez_compressed(out / f"{env_id}.npz", **record)

    outputs = {}
    for name, path in checkpoints(root).items():
        saved = checkpoint.load(path)
        space, agent = checkpoint.spaces(saved)[0], load_agent(saved)
        obs = rng.normal(size=(16, *space.shape)) * rng.choice([0.3, 3, 30], (16, *[1] * len(space.shape)))
        obs = (rng.integers(0, 256, obs.shape) if space.dtype == np.uint8 else obs).astype(space.dtype)
        inputs = agent.inputs(obs, {"objective": np.arange(16) % 2})
        outputs[f"{name}/obs"] = obs
        outputs[f"{name}/action"] = agent(**{k: from_numpy(v) for k, v in inputs.items()}).detach().numpy()
    np.savez_compressed(out / "policies.npz", **outputs)


def checkpoints(root):
    folders = sorted((root / "tests/fixtures/format-1").iterdir())
    return {"walk": root / "runs/pretrained/t1_walk.pt"} | {folder.name: folder / "last.pt" for folder in folders}


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
