import importlib.util

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy.spatial.transform import Rotation

from ppomux import envs
from ppomux.envs.robocup.servers.model import robot_on_plane
from ppomux.envs.robocup.t1 import Percept
from ppomux.envs.robocup.tasks.stand import Stand
from ppomux.envs.robocup.tasks.walk import Walk
from ppomux.envs.robocup.tasks.walk_controller import WalkController

ONE = np.array([0])


def percept(rotation=(1, 0, 0, 0), height=0.65, gyro=(0, 0, 0), angles=0, speeds=0):
    values = np.zeros((1, 59))
    values[0, :4], values[0, 6], values[0, 7:10], values[0, 13::2], values[0, 14::2] = (
        rotation,
        height,
        gyro,
        angles,
        speeds,
    )
    return Percept(values)


def test_gravity_and_heading_agree_with_scipy():
    for rotation in Rotation.random(20, rng=0):
        sensed = percept(0.998 * rotation.as_quat(scalar_first=True))
        assert sensed.gravity[0] == pytest.approx(rotation.inv().apply([0, 0, -1]))
        assert sensed.heading[0] == pytest.approx(rotation.as_euler("ZYX")[0])


def test_ankles_agree_with_mujoco():
    model = robot_on_plane().compile()
    data = mujoco.MjData(model)
    data.qpos[18:] = np.random.default_rng(0).uniform(-1, 1, 12)
    mujoco.mj_kinematics(model, data)
    expected = [data.body(f"Ankle_Cross_{side}").xpos - data.body("Waist").xpos for side in ("Left", "Right")]
    assert percept(angles=data.qpos[7:]).ankles()[0] == pytest.approx(np.array(expected), abs=1e-6)


def test_stand_follows_its_specification():
    signs = np.array([1 if sign == "+" else -1 for sign in "+-" + "+--+" + "--++" + "+" + "+--++-" + "------"])
    task = Stand(1)
    task.begin(0, percept(height=0.66), {})
    assert task.targets(ONE, np.full((1, 23), 2.0))[0] == pytest.approx(0.6 * signs)
    tilted = percept((np.cos(0.15), 0, np.sin(0.15), 0), 0.56, (3, 0, 4), angles=0.46, speeds=22)
    terms, fell = task.advance(ONE, tilted)
    total = sum(task.weights[name] * terms[name] for name in task.weights)
    assert task.reward(total, fell)[0] == pytest.approx(2 - 0.02 * 23**0.5 - 0.3 * np.sin(0.3) - 0.02 * 5 - 0.5 * 0.1)
    joints = np.stack([0.1 * signs, 0.2 * signs, np.full(23, 0.2)], axis=1).ravel()
    expected = [*joints, 0.06, 0, 0.08, 0, 0, 0, np.sin(0.3), 0, -np.cos(0.3)]
    assert task.observe(ONE, tilted)[0] == pytest.approx(expected, abs=1e-6)
    assert task.reward(total, task.advance(ONE, percept(height=0.29))[1])[0] == -1
    reset = task.reset_targets(np.random.default_rng(0))
    assert len(reset) == 37 and not reset[:25].any() and not reset[:, :10].any() and not reset[-2:].any()
    assert 0 < np.abs(reset).max() <= 0.015


def test_a_mirrored_robot_half_a_gait_later_looks_and_earns_the_same():
    rng = np.random.default_rng(0)
    order, signs = np.r_[0:11, 17:23, 11:17], np.r_[np.ones(11), [1, -1, -1, 1, 1, -1] * 2]
    rotation, gyro, (angles, speeds) = np.array([9, 1, 0.5, 0.3]), rng.normal(size=3), rng.normal(0, 0.2, (2, 23))
    plain = percept(rotation, 0.6, gyro, angles, speeds)
    mirrored = percept(rotation * (1, -1, 1, -1), 0.6, gyro * (-1, 1, -1), angles[order] * signs, speeds[order] * signs)
    action, results = rng.normal(size=(1, 12)), []
    for sensed, clock, command in (
        (plain, 3, (0.5, 0.2, 0.4)),
        (mirrored, 3 + WalkController.step_cycles, (0.5, -0.2, -0.4)),
    ):
        task = Walk(1)
        task.begin(0, percept(), {"command": command})
        task.controller_state.clock[0], task.command[0] = clock, command
        results.append((task.targets(ONE, action)[0], task.advance(ONE, sensed)[0], task.observe(ONE, sensed)))
    (targets, terms, obs), (their_targets, their_terms, their_obs) = results
    assert their_obs == pytest.approx(obs) and their_targets == pytest.approx(targets[order] * signs)
    assert all(their_terms[name] == pytest.approx(terms[name]) for name in terms)
    mirror = WalkController().mirror
    assert (mirror(mirror(obs, True), True) == obs).all()


@pytest.mark.parametrize(
    ("progress", "sprints", "spins"), [(0.2, 0.085, 0.024), (0.5, 0.291, 0.094), (1, 0.085, 0.024)]
)
def test_the_walk_practises_sprints_and_spins_only_later_in_a_training(progress, sprints, spins):
    task, commands = Walk(1), []
    task.rngs[0], task.training_progress = np.random.default_rng(0), progress
    for _ in range(2000):
        task.begin(0, percept(), {})
        commands.append(task.wanted[0].copy())
    forward, sideways, turn = np.transpose(commands)
    assert np.mean(forward > 1.35) == pytest.approx(sprints, abs=0.025)
    for way in (-1, 1):
        assert np.mean((forward == 0) & (sideways == 0) & (way * turn > 0.6)) == pytest.approx(spins / 2, abs=0.012)


def test_seeds_0_and_1_give_eight_streams_and_repeat(fast_server):
    with envs.make("T1Stand-v0", 4, connect=fast_server) as env:
        first, second, again = (env.reset(seed=seed)[0] for seed in (0, 1, 0))
    assert len(np.unique(np.vstack([first, second]), axis=0)) == 8 and (first == again).all()


@pytest.mark.parametrize("observation", ["rays", "pixels", "both"])
def test_arena_passes_gymnasiums_checks(observation):
    env = gym.make("Arena-v0", observation=observation, render_mode="rgb_array").unwrapped
    check_env(env)
    assert env.render().shape == (320, 320, 3)


def test_arena_is_won_by_facing_the_goal_and_pillars_block_shots():
    env = gym.make("Arena-v0").unwrapped

    def outcome(objective, circles, fire):
        env.reset(seed=0)
        env.objective, env.place, env.heading, env.circles = objective, 0j, 0.0, np.array(circles)
        return [env.step({"fire": fire, "move": [1 - fire, 0], "turn": [0]}) for _ in range(1 if fire else 8)][-1]

    assert outcome(0, [2.1, -2, 2j, -2j], fire=0)[4]["is_success"]
    assert outcome(1, [-2, 3 + 0j, 2j, -2j], fire=1)[4]["is_success"]
    _, _, ended, _, info = outcome(1, [-2, 3 + 0j, 1.5, -2j], fire=1)
    assert not ended and info["action_mask"][1] == 0


@pytest.mark.skipif(not importlib.util.find_spec("opensim"), reason="needs `make opensim`")
def test_opensim_runner_obeys_its_muscles_and_falls(tmp_path):
    with envs.make("OpenSimRun-v0", 2, env_kwargs={"min_pelvis_height": 0.85}, render_mode="rgb_array") as env:
        env.reset()
        assert env.render()[0].std() > 10
        actions = np.stack([np.zeros(18), np.full(18, 0.3)])
        while not (step := env.step(actions))[2].any():
            pass
    assert step[0][0, 17:35].max() < 0.1 and step[0][1, 17:35] == pytest.approx(0.3, abs=0.05)
    assert step[0][step[2]][0, 1] < 0.85 and not list(tmp_path.iterdir())
