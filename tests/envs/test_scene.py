"""A task's scene: the ball, the start, pushes and builds, on the fast server and on the official one."""

import ctypes.util
import subprocess
import sys

import numpy as np
import pytest

import ppomux
from ppomux import Change
from ppomux.envs.robocup.t1 import SENSOR_VALUES, SIGHT, TRUTH, WIRE_TO_SI
from ppomux.net.framing import frame
from tests.helpers import ENVIRONMENT, PRETRAINED, served, tampering_proxy

POSE = ppomux.Walk.nominal_pose + 0.7 * np.eye(23)[1]  # looking down
STILL = np.zeros((1, 23))


class Stage(ppomux.Task):
    """Its reset's options are the script: `start`, `changes` by step, and `stiffness`."""

    has_ball, weights, observation_layout = True, {"alive": 1.0}, {"sight": 3}
    action_size, action_limit, action_scale = 23, 4.0, 1.0
    kp, kd = ppomux.Walk.kp, ppomux.Walk.kd

    def start_scene(self, env, beam, options):
        self.script = options
        return options.get("start")

    def reset_targets(self, rng):
        return np.tile(POSE, (2, 1))

    def begin(self, env, percept, options):
        pass

    def robot_gains(self, ids):
        factor = np.full((len(ids), 1), self.script.get("stiffness", 1.0))
        return factor * self.kp, factor * self.kd

    def targets(self, ids, actions):
        return POSE + actions

    def change_scene(self, ids, percept):
        return {env: change for env in ids if (change := self.script.get("changes", {}).get(self.steps[env]))}

    def advance(self, ids, percept):
        return {"alive": np.ones(len(ids))}, np.zeros(len(ids), bool)

    def critic_inputs(self, ids, percept):
        return percept.values

    def observe(self, ids, percept):
        return percept.ball


ppomux.register_task("Stage-v0", Stage)
STANDING = Change.upright(3, 2, 0, 0.66) | Change(angles=POSE)


@pytest.fixture(scope="module")
def both(fast_server):
    with (
        served("--env-id", "T1Stand-v0", "--server", "official") as official_server,
        ppomux.make("Stage-v0", connect=fast_server) as fast,
        ppomux.make("Stage-v0", connect=official_server) as official,
    ):
        yield fast, official


def played(env, actions, **script):
    rows = [env.reset(seed=0, options=script)[1]["critic_inputs"][0]]
    rows += [env.step(action[None])[4]["critic_inputs"][0] for action in actions]
    assert env.faults == 0
    return ppomux.Percept(np.array(rows))


def assert_same(fast, official):
    last_digit = np.where(np.arange(SENSOR_VALUES) < 7, 0.001, 0.01) * WIRE_TO_SI
    assert (np.abs(fast.values - official.values)[:, :SENSOR_VALUES] <= 1.001 * last_digit).all()
    assert fast.values[:, TRUTH] == pytest.approx(official.values[:, TRUTH], abs=1e-3)


def test_a_kicked_ball_and_its_sight_agree_with_the_official_server(both):
    swing = np.zeros((40, 23))
    swing[2:12, 11], swing[2:8, 14], swing[8:12, 14] = -1.0, 0.8, -0.5
    start = STANDING | Change(ball_position=(3.33, 2.12, 0.11))
    fast, official = (played(env, swing, start=start) for env in both)
    if not official.sees_ball[0]:  # its vision follows its own clock, which one more cycle shifts
        both[1].step(STILL)
        official = played(both[1], swing, start=start)
    assert_same(fast, official)
    assert fast.values[:, SIGHT] == pytest.approx(official.values[:, SIGHT], abs=1e-9)
    assert fast.true_ball[-1, 3] > 1 and fast.sees_ball[:20:2].all() and not fast.sees_ball[1::2].any()
    seen = fast.sees_ball & (np.arange(41) < 6)  # later the ball moves between the camera's moment and the state's
    assert fast.seen_ball()[seen] == pytest.approx(fast.true_ball[seen, :3], abs=0.01)


def test_a_ball_out_of_view_is_absent(both):
    for env in both:
        assert not played(env, np.zeros((4, 23)), start=STANDING | Change(ball_position=(3, 5, 0.11))).ball.any()


def test_starts_pushes_moves_and_builds_agree_with_the_official_server(both):
    start = STANDING | Change(velocity=(0.2, 0, 0), spin=(0, 0, 1), speeds=np.full(23, 0.5), mass=1.2, payload=3)
    changes = {
        5: Change(push=(0, 0.6, 0), friction=0.3),
        15: Change.upright(-9, 18, 1) | Change(ball_velocity=(2, 0, 0)),
    }
    fast, official = (played(env, np.zeros((30, 23)), start=start, changes=changes, stiffness=1.234) for env in both)
    assert_same(fast, official)
    speed = np.diff(fast.position[:, 1]) / 0.02
    assert speed[6] - speed[5] > 0.3 > abs(speed[5] - speed[4])  # a change shows a cycle late, like an action
    assert fast.position[17, :2] == pytest.approx([-9, 18], abs=0.01) and fast.heading[17] == pytest.approx(1, abs=0.01)
    assert abs(fast.true_ball[16, 3]) < 1e-6 and fast.true_ball[17, 3] > 1.8


@pytest.mark.parametrize("script", [{"mass": 1.5}, {"payload": 10}, {"friction": 0.05}, {"stiffness": 0.5}])
def test_a_build_or_gains_change_the_motion_for_one_episode(script, both):
    sliding, actions = STANDING | Change(velocity=(0.5, 0, 0)), np.zeros((10, 23))
    changed = {"start": sliding, **script} if "stiffness" in script else {"start": sliding | Change(**script)}
    for env in both:
        before, other, after = (
            played(env, actions, **s).angles for s in ({"start": sliding}, changed, {"start": sliding})
        )
        assert after == pytest.approx(before, abs=1e-3) and np.abs(other - before).max() > 0.02


def test_a_server_that_cannot_change_the_scene_is_refused_at_the_start(fast_server):
    with tampering_proxy(fast_server, frame) as plain, pytest.raises(ppomux.PpomuxError, match="--server official"):
        ppomux.make("Stage-v0", connect=plain)


@pytest.mark.parametrize(
    ("body", "start", "cause"),
    [
        ({}, Change(position=(1, 2)), "start_scene: position must be 3 numbers"),
        ({}, Change(push=(np.nan, 0, 0)), "push must be 3 numbers"),
        ({}, Change(mass=0), "mass must be a number from 0.5 to 2"),
        ({}, Change(quaternion=(0, 0, 0, 0)), "of length 1"),
        ({}, {"push": (1, 0, 0)}, "expected a Change"),
        ({"has_ball": False}, Change(ball_velocity=(1, 0, 0)), "only a task with has_ball"),
        ({"has_ball": False}, None, "only a task with has_ball"),
        ({"observe": lambda _, ids, percept: percept.true_ball[:, :3]}, None, "never for observe"),
        ({"robot_gains": lambda _, ids: (1.0, 1.0)}, None, "robot_gains gave shape"),
    ],
)
def test_slips_are_named(body, start, cause, fast_server, request):
    ppomux.register_task(env_id := f"Slip{abs(hash(request.node.name))}-v0", type("Slip", (Stage,), body))
    with pytest.raises(ppomux.PpomuxError, match=cause), ppomux.make(env_id, connect=fast_server) as env:
        env.reset(options={"start": start})


PICTURES = """
from tests.envs.test_scene import *
with ppomux.make("Stage-v0", render_mode="rgb_array") as env:
    for place in ((3.4, 1.9, 0.11), (30, 0, 0.11)):
        env.reset(options={"start": STANDING | Change(ball_position=place)})
        print((env.render()[0].min(axis=2) > 150).sum())
"""


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs OSMesa")
def test_pictures_show_the_ball():
    """In a process of its own, since MuJoCo chooses how to draw when it is imported."""
    output = subprocess.check_output([sys.executable, "-c", PICTURES], env=ENVIRONMENT | {"MUJOCO_GL": "osmesa"})
    near, far = map(int, output.split())
    assert near > far + 500


class Dribble(ppomux.Walk):
    """The example in the docs of release 0.2, which observes outside its controller."""

    has_ball, eval_trials, draft_physics = True, None, None
    nominal_pose = ppomux.Walk.nominal_pose + 0.7 * np.eye(23)[1]  # a level head loses a ball nearer than 0.57 m
    weights = ppomux.Walk.weights | {"ball_speed": 1.0}
    observation_layout = ppomux.Walk.observation_layout | {"ball": 2}

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.last_seen = np.zeros((num_envs, 2))

    def start_scene(self, env, beam, options):
        self.last_seen[env] = self.rngs[env].uniform(0.6, 0.9), 0.1
        return Change.upright(0, 0, 0) | Change(ball_position=(*self.last_seen[env], 0.11))

    def change_scene(self, ids, percept):
        return {env: Change(push=(0, self.rngs[env].normal(0, 0.1), 0)) for env in ids[self.steps[ids] % 100 == 0]}

    def steer(self, ids, percept):
        self.wanted[ids] = 0.6, 0, 0

    def advance(self, ids, percept):
        self.last_seen[ids[percept.sees_ball]] = percept.seen_ball()[percept.sees_ball, :2]
        terms, fallen = super().advance(ids, percept)
        return terms | {"ball_speed": np.minimum(percept.true_ball[:, 3], 1)}, fallen

    def observe(self, ids, percept):
        return np.hstack([super().observe(ids, percept), self.last_seen[ids] - percept.position[:, :2]])


ppomux.register_task("Released-v0", Dribble)


def test_a_task_is_paid_for_moving_the_ball(fast_server):
    policy = ppomux.load(PRETRAINED / "t1_walk.pt")
    with ppomux.make("Released-v0", connect=fast_server) as env:
        obs, earned = env.reset(seed=0)[0], 0
        for _ in range(150):
            obs, *_, info = env.step(policy(obs[:, :54]))
            earned += info["reward_ball_speed"][0]
    assert earned > 10 and obs[0, 54] > 0
