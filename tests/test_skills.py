"""The skills for a match, their files, and the example agents."""

import ast
import contextlib
import json
import sys

import mujoco
import numpy as np
import onnxruntime
import pytest

import ppomux as package
from benchmarks import match, meeting
from ppomux.algos.support import checkpoint
from ppomux.envs import layers
from ppomux.envs.literals import parse_pairs
from ppomux.envs.robocup.codec import parse_percept
from ppomux.envs.robocup.servers.model import add_ball, robot_on_plane
from ppomux.envs.robocup.t1 import BALL_TO_SI, SENSOR_VALUES, WIRE_TO_SI, Percept
from ppomux.envs.robocup.tasks import get_up, kick
from ppomux.envs.robocup.tasks.between_walks import AFTER, DURING, BetweenWalks
from ppomux.envs.robocup.tasks.contact_walk import MEETING, ContactWalk
from ppomux.envs.robocup.tasks.passing import Pass
from ppomux.robots import Frozen
from tests.helpers import PRETRAINED, ROOT, Client, docs_code, watched_server

RUNS = {"walk": "t1_walk_v2.pt", "kick": "t1_kick.pt", "pass": "t1_pass.pt", "get_up": "t1_get_up.pt"}
FILES = {skill: PRETRAINED / "skills" / f"{skill}.onnx" for skill in RUNS}
RUNS["old_walk"], FILES["old_walk"] = "t1_walk_v1.pt", ROOT / "tests/fixtures/release-0.2/walk.onnx"
TINY = {"num_envs": 4, "num_steps": 16, "num_minibatches": 2, "eval_interval": 0, "hidden": 8}


def make(skill, count=1, **options):
    args = checkpoint.load(PRETRAINED / RUNS[skill])["args"]
    envs = package.make(args["env_id"], count, env_kwargs=parse_pairs(args["env_kwargs"], ""), **options)
    envs.set_progress(1.0)
    return envs


@pytest.mark.parametrize(
    ("skill", "flags"),
    [
        ("old_walk", "--episodes 5 --num-envs 10"),
        ("walk", "--episodes 5 --num-envs 20"),
        ("pass", "--episodes 200 --num-envs 50"),
        ("kick", f"--server official --episodes 5 --num-envs 2 --env-kwargs walk={FILES['walk']}"),
        ("get_up", f"--server official --episodes 5 --num-envs 2 --env-kwargs walk={FILES['walk']}"),
    ],
    ids=lambda value: value.split()[0],
)
def test_a_shipped_skill_passes_its_table(skill, flags, ppomux):
    rows = json.loads(ppomux(f"eval {PRETRAINED / RUNS[skill]} {flags} --json"))[skill.removeprefix("old_")]
    assert rows and [row for row in rows if not row["passed"] and MEETING.name not in row.values()] == []


def test_the_shipped_walk_stays_up_in_meetings(ppomux):
    """This row of its table needs more trials than the others."""
    package.register_task("Meetings-v0", type("Meetings", (ContactWalk,), {"eval_trials": meeting.Meeting.eval_trials}))
    output = ppomux(f"eval {PRETRAINED / RUNS['walk']} --env-id Meetings-v0 --episodes 100 --num-envs 50 --json")
    assert json.loads(output)["meeting"][0]["passed"]


@pytest.mark.parametrize(("env_id", "table"), [("T1GetUp-v0", "get_up"), ("T1Kick-v0", "kick"), ("T1Pass-v0", "pass")])
def test_a_bare_script_fails_its_table(env_id, table, ppomux):
    assert not json.loads(ppomux(f"eval --env-id {env_id} --policy zero --episodes 3 --json"))[table][0]["passed"]


@pytest.mark.parametrize("skill", RUNS)
def test_a_shipped_file_does_what_training_does(skill, fast_server, ppomux):
    """It keeps its own state through whole episodes, and gets the percepts and commands of the task's controller.

    So does the run's .npz export as a frozen skill.
    """
    ppomux(f"export {PRETRAINED / RUNS[skill]} --out skill.npz")
    frozen = Frozen("skill.npz", 1)
    session = onnxruntime.InferenceSession(FILES[skill])
    policy, compared, finished = package.load(PRETRAINED / RUNS[skill]), 0, 0
    with make(skill, connect=fast_server) as env:
        task, inputs = env._driver.task, [entry.name for entry in session.get_inputs()]
        task.noise = None
        for seed in range(3):
            obs, _ = env.reset(seed=seed, options={"referee": True, "max_episode_steps": 400})
            state, done, ended = np.zeros(session.get_inputs()[2].shape, np.float32), [0], False
            frozen.start(0)
            while not ended and (stage := getattr(task, "stage", [DURING])[0]) != AFTER:
                assert not done[0]
                percept = env._driver.exchange.percept([0])
                feed = {"sensors": percept.values[:, :SENSOR_VALUES] / WIRE_TO_SI, "command": task.wanted[:1]}
                feed |= {"state": state, "ball": percept.ball / BALL_TO_SI[:3] if task.has_ball else None}
                if skill in ("walk", "pass"):
                    feed["sensors"][:, 4:7] = 0  # they read no position
                if stage == DURING:
                    motors, state, done = session.run(None, {name: np.float32(feed[name]) for name in inputs})
                    own, targets = task.tuned_controller().act(task.state_of(np.array([0])), policy(obs[:1]))
                    assert motors[0] == pytest.approx(np.c_[np.degrees(targets[0]), task.kp, task.kd], abs=0.2)
                    assert state == pytest.approx(np.hstack(own), abs=0.02)
                    frozen.commands[:] = task.wanted[:1]
                    assert frozen.targets(np.array([0]), percept) == pytest.approx(targets, abs=0.004)
                    compared += 1
                obs, _, terminated, truncated, _ = env.step(policy(obs))
                ended = (terminated | truncated)[0]
            assert done[0] == (stage == AFTER)
            finished += done[0]
    assert compared > 100 and finished in {"kick": [3], "get_up": [3], "pass": [2, 3]}.get(skill, [0])


@pytest.mark.parametrize(("task", "skill"), [(BetweenWalks, "old_walk"), (Pass, "walk")])
def test_a_tasks_walk_is_the_shipped_one(task, skill):
    obs = np.random.default_rng(0).normal(0, 0.3, (5, 54)).astype(np.float32)
    assert layers.act(np.load(task.shipped_walk), obs) == pytest.approx(
        package.load(PRETRAINED / RUNS[skill])(obs), abs=1e-4
    )


def test_a_kick_starts_at_any_phase_with_the_ball_seen_in_its_box():
    with make("kick", 24) as env:
        task, starts = env._driver.task, {}
        env.reset(seed=0)
        while len(starts) < 24:
            env.step(np.zeros((24, 12)))
            for row in set(np.flatnonzero(task.stage == DURING)) - set(starts):
                percept, state = env._driver.exchange.percept([row]), task.state_of(np.array([row]))
                assert state.shot[0, :2] == pytest.approx(percept.true_ball[0, :2], abs=0.015)
                starts[row] = *task.wanted[row], state.tick[0, 0] + 10 * state.right[0, 0]
    commands, phases = np.hsplit(np.array(list(starts.values())), [3])
    assert (commands > kick.NEAREST - 0.05).all() and (commands < kick.FARTHEST + 0.05).all()
    assert (np.ptp(commands, axis=0) > 0.7 * (kick.FARTHEST - kick.NEAREST)).all() and len(set(phases.flat)) >= 10


@pytest.mark.parametrize("degrees", [0, 20, 65, -160])
def test_a_ball_that_is_launched_for_an_aim_ends_on_it(degrees):
    add_ball(spec := robot_on_plane())
    model, aim = spec.compile(), np.radians(degrees)
    data, start = mujoco.MjData(model), kick.launch(aim)
    data.qpos[-7:-4], data.qvel[-6:-3] = (40, 40, 0.11), (9 * np.cos(start), 9 * np.sin(start), 1.5)
    mujoco.mj_step(model, data, 1500)
    assert np.degrees(np.angle(complex(*data.qpos[-7:-5] - 40))) == pytest.approx(degrees, abs=3)  # not 8


def test_the_get_up_knows_how_its_soles_lie():
    model, rng = robot_on_plane().compile(), np.random.default_rng(0)
    data = mujoco.MjData(model)
    for _ in range(10):
        percept = Percept(np.zeros((1, SENSOR_VALUES)))
        percept.quaternion[0] = (turn := rng.normal(size=4)) / np.linalg.norm(turn)
        percept.angles[0] = rng.uniform(get_up.LOW, get_up.HIGH)[:-1] @ get_up.BOTH_SIDES
        data.qpos[3:] = *percept.quaternion[0], *percept.angles[0]
        mujoco.mj_kinematics(model, data)
        assert get_up.balance(percept)["soles"][0] == pytest.approx(data.geom("left_foot").xmat[8], abs=1e-3)


def test_a_search_runs_once_and_its_motion_stays_with_the_run(monkeypatch, capsys):
    monkeypatch.setattr(get_up, "GENERATIONS", 2)
    monkeypatch.setattr(get_up, "POPULATION", 4)
    monkeypatch.setattr(get_up.GetUp, "enough_starts", 10)
    folder = package.train(env_id="T1GetUp-v0", total_timesteps=64, **TINY).folder
    found = checkpoint.load(folder / "last.pt")["args"]["env_kwargs"]
    assert 0.01 < np.abs(parse_pairs(found, "")["motion"] - get_up.FIRST_GUESS.ravel()).mean() < 0.4
    assert json.loads((folder / "args.json").read_text())["env_kwargs"] == list(found)
    assert "search for motion" in capsys.readouterr().out
    for sequel in ({"resume": folder}, {"init_from": folder, **TINY}):
        later = package.train(total_timesteps=128, **sequel).folder
        assert checkpoint.load(later / "last.pt")["args"]["env_kwargs"] == found
        assert "search for motion" not in capsys.readouterr().out


@pytest.mark.parametrize(("argument", "cause"), [("motion=[1,2]", "motion"), ("walk=no.npz", "no.npz: No such file")])
def test_a_wrong_argument_of_the_get_up_is_named(argument, cause, refusal):
    assert cause in refusal(f"train --env-id T1GetUp-v0 --env-kwargs {argument}")


def test_the_docs_loop_walks_on_a_stock_server():
    exec(docs_code("deploying.md", "def walk("), names := {})
    with watched_server() as (port, _), contextlib.closing(Client(f"127.0.0.1:{port}")) as client:
        places = []

        def exchange(message):
            places.append(parse_percept(percept := client.ask(message.encode()))[4:7])
            return percept.decode()

        names["walk"](PRETRAINED / "skills" / "walk.onnx", exchange, cycles=200)
    assert np.linalg.norm(np.subtract(places[-1], places[1])) == pytest.approx(3.7, abs=0.4)


def test_the_player_turns_to_a_ball_behind_it_and_scores_on_a_stock_server():
    """The server runs on while the robot is placed, so each trial starts at another phase. About 1 in 20 fails."""
    assert any(match.shoot(1, match.Options(seed=5)) for _ in range(3))


def test_the_example_player_needs_only_numpy_and_onnxruntime():
    nodes = list(ast.walk(ast.parse((ROOT / "examples/player.py").read_text())))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert modules - sys.stdlib_module_names == {"numpy", "onnxruntime"}
