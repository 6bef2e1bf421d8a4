"""Plays a task as it was played for the files in tests/fixtures/release-0.1, which commit e268d66 wrote."""

import numpy as np

from ppomux import envs

TASKS = {"T1Stand-v0": {}, "T1Walk-v0": {}, "T1Route-v0": {"leg_length": 0.6}}
NUM_ENVS, SEED = 2, 7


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
        env.set_progress(1.0)
        calls["obs"].append(env.reset(seed=SEED)[0])
        for step in range(steps):
            calls["actions"].append(act(step, calls["obs"][-1]))
            obs, rewards, terminated, truncated, _ = env.step(calls["actions"][-1])
            for name, value in (("obs", obs), ("rewards", rewards), ("ended", terminated | truncated)):
                calls[name].append(value)
    return {name: np.array(values) for name, values in calls.items()}


def checkpoints(root):
    folders = sorted((root / "tests/fixtures/format-1").iterdir())
    walk = root / "tests/fixtures/release-0.1/t1_walk.pt"
    return {"walk": walk} | {folder.name: folder / "last.pt" for folder in folders}
