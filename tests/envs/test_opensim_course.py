import importlib.util

import numpy as np
import pytest

import ppomux as package
from ppomux.envs.games.opensim_course import OpenSimCourse, draw_course
from ppomux.envs.games.opensim_stride import Stride

needs_opensim = pytest.mark.skipif(not importlib.util.find_spec("opensim"), reason="needs `make opensim`")
SWING = np.eye(18)[[3, 4, 8]].sum(0)  # the right psoas, rectus femoris and tibialis


@pytest.fixture(scope="module")
def env():
    return OpenSimCourse(difficulty=2)


def test_courses_are_drawn_as_in_the_challenge():
    rng = np.random.default_rng(0)
    x, y, radius = np.array([draw_course(rng, 20) for _ in range(300)]).T
    assert (np.diff(x, axis=0) > 0).all() and 1 <= x[:3].min() < 1.05 and 4.95 < x[:3].max() <= 5
    gaps = np.diff(x[3:], axis=0, prepend=5)
    assert [gaps.min(), gaps.max(), radius.min(), radius.mean()] == pytest.approx([2, 4, 0.05, 0.1], abs=0.003)
    sunk = y / radius
    assert [sunk[:3].min(), sunk[3:].min(), sunk.max()] == pytest.approx([-0.25, -0.05, 0.25], abs=0.003)


@needs_opensim
def test_the_seed_sets_the_course_and_the_strengths_alone(env):
    first, other, again = (env.reset(seed=seed)[0] for seed in (1, 2, 1))
    assert first.shape == (41,) and (first == again).all() and (first[:36] == other[:36]).all()
    assert (first[36:] != other[36:]).all() and first[38:] == pytest.approx(env.obstacles[0])
    assert env.reset(options={"difficulty": 1})[0][36:38].tolist() == [1, 1]
    assert env.reset(options={"difficulty": 0})[0][36:].tolist() == [1, 1, 100, 0, 0]
    drawn = [env.reset(options={"difficulty": "random"})[0] for _ in range(15)]
    assert {(bool(obs[36] != 1), bool(obs[38] != 100)) for obs in drawn} == {(0, 0), (0, 1), (1, 1)}


@needs_opensim
def test_strengths_reach_the_psoas_and_no_other_muscle(env):
    forces = []
    for difficulty in (0, 2):
        obs, _ = env.reset(seed=3, options={"difficulty": difficulty})
        forces.append({muscle.getName(): muscle.getMaxIsometricForce() for muscle in env._muscles})
    ratios = {name: forces[1][name] / force for name, force in forces[0].items() if forces[1][name] != force}
    assert ratios == pytest.approx({"iliopsoas_l": obs[36], "iliopsoas_r": obs[37]})


@needs_opensim
def test_an_obstacle_stops_a_foot_at_its_surface(env):
    def reach(obstacles):
        """The path of the right toe's contact sphere."""
        env.reset(options={"difficulty": 0, "obstacles": obstacles})
        toes, places = env._model.getBodySet().get("toes_r"), []
        for _ in range(40):
            env.step(SWING)
            places.append(toes.findStationLocationInGround(env._state, env._opensim.Vec3(0.03, 0.04, 0)).to_numpy())
        return np.array(places)

    free = reach([])
    for radius in (0.12, 0.2):
        centre = (free[:, 0].max() - 0.05 + radius, free[free[:, 0].argmax(), 1], 0)
        stopped, contact = reach([(*centre[:2], radius)]), radius + 0.05
        assert np.linalg.norm(free - centre, axis=1).min() < contact - 0.05
        assert np.linalg.norm(stopped - centre, axis=1).min() == pytest.approx(contact - 0.007, abs=0.007)


@needs_opensim
def test_strained_ligaments_cost_reward(env):
    before, costs = env.reset(options={"difficulty": 0})[0], []
    for _ in range(30):
        x = env._forward.getValue(env._state)
        before, reward, *_ = env.step(np.eye(18)[5])  # the right vasti force the knee against its stop
        strain = np.linalg.norm([ligament.calcLimitForce(env._state) for ligament in env._ligaments])
        costs.append((env._forward.getValue(env._state) - x - reward, 1e-7 * strain))
    paid, due = np.array(costs).T
    assert len(env._ligaments) == 6 and paid.max() > 1e-6 and paid == pytest.approx(due, abs=1e-12)
    assert before[7] > 0.1


@needs_opensim
def test_the_stride_lifts_each_knee_in_turn_and_is_drawn_with_its_obstacles(env):
    stride = Stride(env)
    stride.reset(options={"difficulty": 0, "obstacles": [(0.8, 0, 0.1)]})
    assert (stride.render() == (230, 160, 40)).all(2).sum() == pytest.approx(np.pi * 15**2 / 2, rel=0.1)
    for swinging, standing in ((7, 10), (10, 7)):
        seen = [(stride.step(np.zeros(6))[0], stride._raw) for _ in range(15)]
        obs, raw = seen[8]
        assert raw[swinging] < raw[standing] - 0.3 and (obs[11], obs[14]) == (raw[swinging], raw[standing])


@needs_opensim
def test_the_stride_alone_puts_each_foot_before_the_other(env):
    stride = Stride(env)
    stride.reset(options={"difficulty": 0})
    leads = []
    for _ in range(5):
        *_, fallen, _, info = [stride.step(np.zeros(6)) for _ in range(15)][-1]
        leads.append(stride._raw[34] - stride._raw[32])
    assert not fallen and info["metric_metres"] > 2 and min(np.array(leads[1:]) * (-1, 1, -1, 1)) > 0.3


@needs_opensim
def test_an_integrator_that_gives_up_ends_the_episode_where_it_was():
    env = OpenSimCourse(integrator="merson", accuracy=1)
    first, action = env.reset()[0], np.random.default_rng(0).integers(0, 2, 18)
    for _ in range(20):
        before, picture = env._observe(), env.render()
        after, reward, terminated, truncated, info = env.step(action)
        if truncated:
            break
        assert not info["metric_diverged"]
    assert truncated and info["metric_diverged"] and not terminated and reward == pytest.approx(0, abs=1e-3)
    assert (after == before).all() and (env.render() == picture).all()
    assert (env.reset()[0] == first).all() and not env.step(action)[3]


@pytest.mark.parametrize("wrong", [{"max_obstacles": 21}, {"integrator": "rk4"}, {"min_pelvis_height": "low"}])
def test_wrong_arguments_are_named(wrong):
    with pytest.raises(package.PpomuxError, match=next(iter(wrong))):
        OpenSimCourse(**wrong)
