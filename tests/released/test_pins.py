"""Released tasks and policies, against what they were seen to do."""

import copy

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch

import ppomux
from ppomux import envs
from tests.helpers import ROOT, load_agent
from tests.released import record

PINS = ROOT / "tests/fixtures/release-0.1"


@pytest.mark.parametrize("env_id", record.TASKS)
def test_a_seed_gives_the_released_start(env_id):
    """Only the start, because on another processor one rounding would grow into another motion."""
    pin = np.load(PINS / f"{env_id}.npz")
    got = record.play(env_id, lambda step, _: pin["actions"][step], 12)
    for name, values in got.items():
        assert values == pytest.approx(pin[name][: len(values)], abs=2e-3 if name != "percepts" else 0.02), name


@pytest.mark.parametrize("env_id", record.TASKS)
@pytest.mark.parametrize("env", range(record.NUM_ENVS))
def test_the_released_percepts_give_the_released_observations_targets_and_rewards(env_id, env):
    pin = {name: values[:, env] for name, values in np.load(PINS / f"{env_id}.npz").items()}
    task, ids = record.task_class(env_id)(1, **record.TASKS[env_id]), np.array([0])
    task.training_progress = 1.0
    task.rngs[0] = np.random.default_rng([record.SEED + env, env])
    for step, values in enumerate(pin["percepts"]):
        percept = envs.Percept(copy.copy(values[None]))
        if step == 0 or (step > 1 and pin["ended"][step - 2]):
            task.rngs[0].uniform(size=3)  # the beam
            task.reset_targets(task.rngs[0])
            task.steps[0] = 0
            task.begin(0, percept, {})
        else:
            targets = task.targets(ids, pin["actions"][step - 1][None].astype(float))
            task.steps[0] += 1
            terms, terminated = task.advance(ids, percept)
            reward = task.reward(sum(weight * terms[name] for name, weight in task.weights.items()), terminated)
            assert targets[0] == pytest.approx(pin["targets"][step - 1], abs=1e-9)
            assert reward[0] == pytest.approx(pin["rewards"][step - 1], abs=1e-9)
        assert task.observe(ids, percept)[0] == pytest.approx(pin["obs"][step], rel=1e-6, abs=1e-6)


@pytest.mark.parametrize(("name", "path"), record.checkpoints(ROOT).items())
def test_a_released_checkpoint_gives_its_released_actions(name, path):
    pin, agent = np.load(PINS / "policies.npz"), load_agent(path)
    inputs = agent.inputs(pin[f"{name}/obs"], {"objective": np.arange(16) % 2})
    actions = agent(**{key: torch.from_numpy(rows) for key, rows in inputs.items()})
    assert actions.detach().numpy() == pytest.approx(pin[f"{name}/action"], abs=1e-5)


def test_a_released_export_gives_its_released_actions():
    pin, session = np.load(PINS / "policies.npz"), onnxruntime.InferenceSession(PINS / "t1_walk.onnx")
    assert session.run(["action"], {"obs": pin["walk/obs"]})[0] == pytest.approx(pin["walk/action"], abs=1e-4)


@pytest.mark.parametrize("name", ["continuous", "hybrid", "recurrent"])
@pytest.mark.parametrize("version", [2, 3])
def test_a_checkpoint_gives_the_actions_that_it_gave_when_written(version, name):
    folder = ROOT / f"tests/fixtures/format-{version}" / name
    assert actions_along_a_ramp(folder) == pytest.approx(np.load(folder.with_suffix(".npy")), abs=1e-5)


def actions_along_a_ramp(folder, algorithm=None):
    policy = ppomux.load(folder, algorithm)
    (size,) = policy.observation_space.shape
    rows = 9 * np.sin(np.arange(24 * size)).reshape(24, size)
    actions = [policy(row, {"objective": n % 2}) for n, row in enumerate(rows)]
    return np.array([gym.spaces.flatten(policy.action_space, action) for action in actions])
