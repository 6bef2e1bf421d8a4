"""What a user's task may do, and what is said when it slips."""

import json
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import ppomux as package
from ppomux.algos.support import checkpoint
from ppomux.algos.support.curves import read_curves
from ppomux.envs.robocup import binary
from ppomux.envs.robocup.driver import RobotDriver
from ppomux.envs.robocup.servers.fast.physics import physics_for
from ppomux.envs.robocup.servers.fast.worlds import Worlds
from ppomux.envs.robocup.tasks.stand import Stand
from ppomux.envs.seats import ALL
from ppomux.net import pool
from ppomux.net.framing import frame
from ppomux.net.pool import Link
from tests.helpers import PRETRAINED, docs_code, stock_server, tampering_proxy

STILL = np.zeros((1, 23))
TINY = {"num_envs": 2, "num_steps": 16, "num_minibatches": 2, "total_timesteps": 64, "eval_interval": 0}


@pytest.fixture
def variant(fast_server, request):
    """Registers a subclass of a task, and returns its id."""

    def register(base=Stand, **body):
        env_id = re.sub(r"\W", "", request.node.name) + "-v0"
        package.register_task(env_id, type("Mine", (base,), body))
        return env_id

    return register


def test_weights_and_gains_may_change_at_any_time():
    driver = RobotDriver(task := Stand(1), {"tilt": -7.0})
    driver.exchange._sensors[0, :7] = 1, 0.1, 0, 0, 0, 0, 0.6
    task.weights |= {"alive": 5.0, "tilt": 0.0}
    task.kp = 25.0
    assert driver.step_messages(Link(None, range(1), seated=False), np.array([0]), STILL, None)[0].startswith(
        b"(he1 0.000 0 25 1 0)"
    )
    info = driver.results(np.array([0]), np.array([True]))[4]
    assert info["reward_alive"] == 5 and info["reward_tilt"] == pytest.approx(-7 * 0.2 / 1.01)
    assert Stand.weights["alive"] == Stand(1).weights["alive"] == 2


def test_reward_weights_from_the_command_line_stay_with_the_run(ppomux, refusal):
    package.train(env_id="T1Stand-v0", reward_weights=["alive=10"], run_dir="run", **TINY)
    assert read_curves(Path("run"))["rewards/alive"][0].value == 10
    summary = json.loads(ppomux("eval run --episodes 1 --json"))
    assert summary["mean_return"] > 9 * (summary["mean_length"] - 2)
    assert "choose from alive, action_change" in refusal("train --env-id T1Stand-v0 --reward-weights alvie=1")
    assert "finite numbers" in refusal("train --env-id T1Stand-v0 --reward-weights alive=much")


def test_a_task_reads_the_share_of_training_done_and_has_inputs_for_the_critic(variant):
    seen = set()
    env_id = variant(
        critic_inputs=lambda task, ids, percept: seen.add(task.training_progress) or percept.position,
        action_scale=np.full(23, 0.3),
        kp=25.0,
    )
    package.train(
        env_id=env_id, run_dir="run", **TINY | {"total_timesteps": 128, "eval_interval": 500, "eval_episodes": 1}
    )
    saved = checkpoint.load(Path("run/last.pt"))
    assert seen == {0, 0.25, 0.5, 0.75, 1} and saved["agent"]["critic.0.weight"].shape[1] == 78 + 3
    assert saved["description"]["action_scale"] == [0.3] * 23 and saved["description"]["kp"] == [25] * 23
    package.train(env_id="T1Stand-v0", init_from="run", **TINY)  # whose critic has no such inputs


def test_a_completed_route_is_truncated(fast_server):
    policy = package.load(PRETRAINED / "t1_walk.pt")
    with package.make("T1Route-v0", env_kwargs={"leg_length": 0.3}, connect=fast_server) as env:
        step = (env.reset(seed=0)[0], 0, [False], [False])
        while not (step[2][0] or step[3][0]):
            step = env.step(policy(step[0]))
    assert step[3][0] and not step[2][0] and step[4]["metric_completed"][0] == 1


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (
            {"observation_layout": {"all": 77}},
            r"observe gave shape \(1, 78\), not \(1, 77\), as its observation_layout",
        ),
        ({"observe": lambda *_: np.where(np.arange(78) == 5, np.nan, 0)[None]}, r"observe .* its result\[5\] is nan"),
        ({"targets": lambda *_: np.zeros((1, 12))}, r"targets gave shape \(1, 12\)"),
        ({"weights": {"alive": 1, "speed": 1}}, "no term 'speed'"),
        ({"reward": lambda _, total, __: total * np.inf}, "reward must give finite numbers"),
        (
            {"action_space": property(lambda _: gym.spaces.Discrete(2), lambda *_: None)},
            "action_space must be a Box of 23",
        ),
        ({"kd": [1, 2]}, "kd must be one number or 23"),
    ],
)
def test_a_tasks_slips_are_named(body, cause, variant, fast_server):
    with pytest.raises(package.PpomuxError, match=cause), package.make(variant(**body), connect=fast_server) as env:
        env.reset()
        env.step(STILL)


def test_a_long_wild_reset_is_an_episode(variant, fast_server):
    env_id = variant(reset_targets=lambda _, rng: rng.uniform(-2, 2, (250, 23)), kp=200.0)
    with tampering_proxy(fast_server, frame) as in_text, package.make(env_id, 6, connect=in_text) as env:
        env.reset(seed=0)
        moved = np.linalg.norm(
            env._driver.exchange._sensors[:, 4:6] - np.array(env._driver.exchange._beams)[:, :2], axis=1
        )
        assert env.faults == 0 and moved.max() > 1


@pytest.mark.parametrize("draft", [None, package.Walk.draft_physics])
def test_physics_that_diverges_spoils_one_world_until_its_reset(draft):
    worlds = Worlds(physics_for(binary.model_text(draft, package.Walk.nominal_pose, False)), 3)
    worlds._motion[1] = 1e12
    for _ in range(2):
        worlds.step(ALL)
        assert np.isnan(worlds.sensed[:, 0]).all(1).tolist() == [False, True, False]
    assert worlds.pose[2, 0, :3] == pytest.approx([-3, 21, 0.67], abs=0.02)
    worlds.reset(1, binary.Reset(np.ones(46).tobytes(), [-5, 0, 0], 1, np.zeros((4, 23)), ()))
    assert worlds.sensed[1, 0, 4:6] == pytest.approx([-5, 0], abs=0.02)


def test_a_robot_that_jumps_is_a_fault_on_any_server(fast_server, caplog):
    armed = []

    def tamper(answer):
        return frame(re.sub(rb"\(p [^)]+", b"(p 0.0 0.0 0.7", answer) if armed and armed.pop() else answer)

    with tampering_proxy(fast_server, tamper) as proxy, package.make("T1Stand-v0", connect=proxy) as env:
        env.reset()
        armed.append(True)
        assert env.step(STILL)[4]["fault"][0] and "diverged" in caplog.text


def test_a_subclass_inherits_the_trials_and_a_route_has_none(variant, ppomux, refusal):
    env_id = variant(package.Walk, __init__=lambda task, num_envs: package.Walk.__init__(task, num_envs))
    result = json.loads(ppomux(f"eval {PRETRAINED / 't1_walk.pt'} --env-id {env_id} --episodes 1 --json"))
    assert len(result["walk"]) == 10 and result["walk"][2]["forward"] == pytest.approx(1.02, abs=0.03)
    assert "T1Route-v0 does not" in refusal("play --env-id T1Route-v0 --policy zero --command 1 0 0")


def test_the_docs_skill_trains_and_has_its_table(ppomux):
    Path("my_skills.py").write_text(docs_code("skills.md", "class BowController"))
    package.train(env_id="my_skills:T1Bow-v0", run_dir="run", **TINY)
    assert re.search(r"bow 0.3 rad .* (pass|FAIL)", ppomux("eval run --episodes 1"))


def test_a_task_in_a_file_named_like_one_of_ours_keeps_both_in_the_snapshot():
    text = "import ppomux\nclass Mine(ppomux.Walk): pass\nppomux.register_task('Namesake-v0', Mine)\n"
    Path("walk.py").write_text(text)
    package.train(env_id="walk:Namesake-v0", run_dir="run", **TINY)
    assert (
        Path("run/source/walk.py").read_text() == text and "class Walk" in Path("run/source/tasks.walk.py").read_text()
    )


def test_a_stock_server_with_the_wrong_timing_is_refused_and_either_team_will_do(monkeypatch):
    monkeypatch.setattr(pool, "MAX_STRIKES", 1)
    with (
        stock_server("") as real_time,
        stock_server("--no-realtime --sequential") as sequential,
        stock_server() as good,
    ):
        with monkeypatch.context() as patch:
            patch.setattr("ppomux.envs.robocup.codec.INIT", b"(init T1 others 1)")
            package.make("T1Stand-v0", connect=f"127.0.0.1:{good}").close()
        with package.make("T1Stand-v0", connect=f"127.0.0.1:{good}") as env:
            env.reset()
            assert env._driver.exchange._sensors[0, 4] > 7 and env.step(STILL)[1][0] > 1.9
        for port, cause in ((sequential, "runs with --sequential"), (real_time, "runs in real time")):
            with (
                pytest.raises(package.PpomuxError, match=cause),
                package.make("T1Stand-v0", connect=f"127.0.0.1:{port}") as env,
            ):
                env.reset()
