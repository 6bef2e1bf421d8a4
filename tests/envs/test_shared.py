"""Several robots in a world, and noise on what they sense."""

import numpy as np
import pytest

import ppomux
import ppomux.robots
from ppomux import Change, Noise, Robot
from ppomux.envs.robocup.noise import Static
from ppomux.envs.robocup.t1 import SENSOR_VALUES, SIGHT
from tests.envs.test_scene import POSE, Stage, assert_same
from tests.helpers import PRETRAINED, ROOT, docs_code


class Crowd(Stage):
    """Its script's `start` has a `Change` for each robot of a world."""

    robots = Robot(), Robot(team=1), Robot()

    def start_scene(self, env, beam, options):
        self.script = options
        return options["start"][env % 3]

    def advance(self, ids, percept):
        return {"alive": np.ones(len(ids))}, ids == self.script.get("falls")

    def observe(self, ids, percept):
        return percept.robots[:, 1, 0]


ppomux.register_task("Crowd-v0", Crowd)


def standing(x, y, heading, **more):
    return Change.upright(x, y, heading, 0.66) | Change(angles=POSE, **more)


CHARGE = (
    standing(3, 2, 0, velocity=(1, 0, 0), mass=1.1),
    standing(3.62, 2.05, 3, velocity=(-1, 0, 0)),
    standing(1.5, 2, 0, ball_position=(1.8, 2.1, 0.11), ball_velocity=(-1, 0, 0)),
)


def test_a_collision_and_what_the_robots_see_of_each_other_agree_with_the_official_server(fast_server):
    def played(env):
        rows = [env.reset(seed=0, options={"start": CHARGE, "changes": {3: Change(push=(0, 0.1, 0))}})[1]]
        rows += [env.step(np.zeros((3, 23)))[4] for _ in range(20)]
        return ppomux.Percept(np.concatenate([info["critic_inputs"] for info in rows]))

    with ppomux.make("Crowd-v0", 2, connect=fast_server) as ours, ppomux.make("Crowd-v0", server="official") as theirs:
        fast, official = played(ours), played(theirs)
        if not official.robots[:3].any():  # its vision follows its own clock, which one more cycle shifts
            theirs.step(np.zeros((3, 23)))
            official = played(theirs)
        assert len(theirs.server_pids) == 1 and not theirs.faults
    assert_same(fast, official)
    assert fast.robots == pytest.approx(official.robots, abs=1e-9) and (fast.touches == official.touches).all()
    assert fast.values[:, SIGHT] == pytest.approx(official.values[:, SIGHT], abs=1e-9)
    touched = fast.touches.reshape(21, 3, 4).any(0)
    assert touched.tolist() == [[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1]] and not fast.touches[:3].any()
    first = fast[np.array([2])]  # the third robot sees the first one's feet and head
    feet_and_head = [first.position[0] + first.from_torso(first.robots[:, 0, n])[0] for n in (1, 2, 0)]
    assert np.array(feet_and_head) == pytest.approx(
        np.array([[3.06, 2.1, 0], [3.06, 1.9, 0], [3.15, 2, 1.05]]), abs=0.07
    )


def test_a_world_ends_and_restarts_as_one(fast_server):
    with ppomux.make("Crowd-v0", 6, connect=fast_server) as env:
        env.reset(seed=0, options={"start": CHARGE, "falls": 4})
        _, _, terminated, truncated, info = env.step(np.zeros((6, 23)))
        assert (terminated * 2 + truncated).tolist() == [0, 0, 0, 1, 2, 1] and info["_game_over"].nonzero()[0] == [4]
        with pytest.raises(ppomux.PpomuxError, match="every 3 envs of this task share a world"):
            env.send(np.zeros((2, 23)), [0, 1])
    with pytest.raises(ppomux.PpomuxError, match="must begin with its learners"):
        type("Wrong", (Crowd,), {"robots": (Robot(skill="walk.onnx"), Robot())})(1)


@pytest.mark.parametrize(
    "chaser",
    [
        PRETRAINED / "skills/walk.onnx",
        ROOT / "tests/fixtures/release-0.2/walk.onnx",
        ppomux.robots.BetweenWalks.shipped_walk,
    ],
)
def test_the_docs_frozen_robot_walks_into_the_learner(chaser, fast_server):
    exec(docs_code("skills.md", "class Chased"), {"__name__": "chased"})
    policy, touched = ppomux.load(PRETRAINED / "t1_walk_v1.pt"), []
    with ppomux.make("T1Chased-v0", 2, connect=fast_server, env_kwargs={"chaser": chaser}) as env:
        obs, _ = env.reset(seed=0, options={"command": (0, 0, 0)})
        for _ in range(120):
            obs, *_, info = env.step(policy(obs))
            touched.append(info["critic_inputs"][:, 0])
    assert not np.any(touched[:50]) and np.any(touched, axis=0).all()


def test_noise_has_its_spreads_and_its_chances():
    true = np.zeros((1, 68))
    true[0, 0], true[0, SIGHT] = 1, (4, 0.1, -0.2)
    static = Static([np.random.default_rng(0)], 1)
    noise = Noise.COMING | Noise(orientation=0.02, position=0.03, gyro=0.04, angles=0.05, speeds=0.06)
    noisy = ppomux.Percept(np.concatenate([static(noise, np.array([0]), true) for _ in range(5000)]))
    parts = (
        noisy.heading,
        noisy.gravity[:, :2],
        noisy.position,
        noisy.gyro,
        noisy.acceleration,
        noisy.angles,
        noisy.speeds,
    )
    assert [part.std() for part in parts] == pytest.approx([0.02, 0.02, 0.03, 0.04, 0, 0.05, 0.06], rel=0.04)
    near = np.abs(noisy.ball - true[0, SIGHT]).max(1) < 0.2
    assert noisy.ball[near].std(0) == pytest.approx([0.04, np.radians(0.5), np.radians(0.5)], rel=0.04)
    assert [(~noisy.sees_ball).mean(), (noisy.sees_ball & ~near).mean()] == pytest.approx([0.01, 0.05], rel=0.3)
    assert not noisy.true_ball.any() and not static(noise, np.array([0]), 0 * true)[0, SENSOR_VALUES:].any()


def test_only_the_observation_is_noisy_and_a_seed_repeats_it(fast_server):
    ppomux.register_task("Foggy-v0", type("Foggy", (Stage,), {"noise": Noise(distance=0.1)}))
    with ppomux.make("Foggy-v0", connect=fast_server) as env:
        start = {"start": standing(0, 0, 0, ball_position=(1, 0, 0.11))}
        seen, infos = zip(*(env.reset(seed=seed, options=start) for seed in (0, 1, 0)), strict=True)
    truths = [info["critic_inputs"][0, SIGHT.start] for info in infos]
    assert seen[0][0, 0] == seen[2][0, 0] != seen[1][0, 0] != truths[1] == truths[0]
