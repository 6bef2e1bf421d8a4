"""`ppomux export --skill`, held to the code that training runs."""

import contextlib
import json
import re

import numpy as np
import onnxruntime
import pytest
import torch

import ppomux as package
from ppomux.envs.robocup.codec import parse_percept
from ppomux.envs.robocup.t1 import SENSOR_VALUES, WIRE_TO_SI
from ppomux.envs.robocup.tasks.walk_controller import WalkController
from ppomux.exports.graph import trace
from ppomux.exports.tracing import Traced, as_tensor
from ppomux.net.framing import frame
from tests.helpers import PRETRAINED, Client, docs_code, watched_server

TINY = {"num_envs": 2, "num_steps": 16, "num_minibatches": 2, "total_timesteps": 32, "eval_interval": 0, "hidden": 8}


def assert_same_over_an_episode(file, run, env_id, server, options):
    """The file keeps its own state, and is given each percept and command that the task's controller gets."""
    session, policy = onnxruntime.InferenceSession(file), package.load(run)
    state = np.zeros(session.get_inputs()[2].shape, np.float32)
    with package.make(env_id, connect=server) as env:
        task, theirs, ours = env._driver.task, [], []
        sense, act = task._controller.sense, task._controller.act

        def sensing(own, percept, command):
            nonlocal state
            feed = {"sensors": percept.values[:, :SENSOR_VALUES] / WIRE_TO_SI, "command": command, "state": state}
            motors, state, _ = session.run(None, {name: rows.astype(np.float32) for name, rows in feed.items()})
            theirs.append(motors[0])
            return sense(own, percept, command)

        def acting(own, action):
            own, targets = act(own, action)
            ours.append(np.stack([np.degrees(targets[0]), task.kp, task.kd], axis=1))
            return own, targets

        task._controller.sense, task._controller.act = sensing, acting
        env.reset(seed=0, options=options)
        if isinstance(task, package.Walk):
            task.controller_state.clock[:] = 0  # in training either leg may go first
        obs, ended = task.observe(np.array([0]), env._driver.exchange.percept([0])), False
        while not ended:
            obs, _, terminated, truncated, _ = env.step(policy(obs))
            ended = terminated | truncated
    assert np.array(theirs[:-1]) == pytest.approx(np.array(ours), abs=0.05)
    return len(ours)


def test_a_walks_file_has_the_common_signature_and_walks_as_in_training(ppomux, refusal, fast_server):
    ppomux(f"export {PRETRAINED}/t1_walk.pt --skill --out walk.onnx")
    session = onnxruntime.InferenceSession("walk.onnx")
    ends = {end.name: end.shape for end in (*session.get_inputs(), *session.get_outputs())}
    state = ends["state"]
    assert ends == {"sensors": [1, 59], "command": [1, 3], "state": state} | {
        "motors": [1, 23, 3],
        "next_state": state,
        "done": [1],
    }
    assert {end.type for end in (*session.get_inputs(), *session.get_outputs())} == {"tensor(float)"}
    assert assert_same_over_an_episode("walk.onnx", PRETRAINED / "t1_walk.pt", "T1Walk-v0", fast_server, {}) > 200
    assert "is a skill file" in refusal("eval walk.onnx")


def test_a_users_controller_with_a_policy_that_remembers(ppomux, fast_server):
    exec(docs_code("skills.md", "class BowController"), {})
    package.train(algorithm="ppo_recurrent", env_id="T1Bow-v0", run_dir="run", memory=4, **TINY)
    ppomux("export run --skill --out bow.onnx")
    assert assert_same_over_an_episode("bow.onnx", "run", "T1Bow-v0", fast_server, {"max_episode_steps": 50}) > 20


class Mixed(torch.nn.Module):
    @staticmethod
    def sums(x):
        high, low = x > 0.5, x < 1.5
        return np.concatenate([0.3 * high * x, (high * low) + x, 1.0 * (high + low), 2 * high - x, x**2 / (1 + low)])

    def forward(self, inputs):
        return as_tensor(self.sums(Traced(inputs[0])))


def test_arithmetic_on_truth_values_is_exported_as_numpy_does_it():
    x = np.float32([0, 1, 2])
    graph = trace(Mixed().eval(), {"x": torch.from_numpy(x)}, ["y"], {}, batched=False)
    assert onnxruntime.InferenceSession(graph).run(None, {"x": x})[0] == pytest.approx(Mixed.sums(x))


class Branching(WalkController):
    def act(self, state, action):
        return super().act(state, action if state.clock[0, 0] > 3 else 0 * action)


class Filling(WalkController):
    def act(self, state, action):
        copy = np.zeros(action.shape)
        copy[:] = action
        return super().act(state, copy)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"controller_class": Branching}, "decides in Python by a sensed value"),
        ({"controller_class": Filling}, "into a plain array"),
        (
            {"targets": lambda task, ids, actions: package.Walk.targets(task, ids, actions) + 0.1},
            "outside its controller",
        ),
    ],
)
def test_what_a_file_could_not_hold_is_refused(body, cause, refusal):
    saved = torch.load(PRETRAINED / "t1_walk.pt")
    saved["args"]["env_id"] = env_id = f"Odd{len(cause)}-v0"
    package.register_task(env_id, odd := type("Odd", (package.Walk,), body))
    saved["description"]["fingerprint"] = odd(1).fingerprint()  # as if it had been trained on that task
    torch.save(saved, "odd.pt")
    assert cause in refusal("export odd.pt --skill --out odd.onnx")


def test_skill_needs_a_controller(refusal):
    package.train(env_id="T1Stand-v0", run_dir="run", **TINY)
    assert "Stand is not a Skill" in refusal("export run --skill")
    assert "writes an .onnx" in refusal("export run --skill --out p.npz")


@pytest.mark.parametrize("edit", [{"kp": 33.0}, {"action_scale": 0.7}])
def test_a_task_that_was_edited_after_its_training_is_not_exported(edit, refusal):
    package.register_task("Edited-v0", type("Edited", (package.Walk,), {}))
    package.train(env_id="Edited-v0", run_dir="run", **TINY)
    package.register_task("Edited-v0", type("Edited", (package.Walk,), edit))
    assert "not those that the run was trained with" in refusal("export run --skill --out edited.onnx")


def test_the_docs_dribble_starts_as_the_walk_and_its_file_follows_the_ball_on_a_stock_server(ppomux):
    exec(docs_code("skills.md", "class DribbleController"), {"__name__": "dribble"})
    walk = PRETRAINED / "t1_walk_v1.pt"
    package.train(
        env_id="T1Dribble-v0", init_from=walk, run_dir="run", **TINY | {"hidden": (128, 128), "learning_rate": 0}
    )
    obs = np.random.default_rng(0).normal(0, 0.3, (5, 56))
    assert package.load("run")(obs) == pytest.approx(package.load(walk)(obs[:, :54]), abs=1e-3)
    ppomux("export run --skill --out dribble.onnx")
    skill = onnxruntime.InferenceSession("dribble.onnx")
    assert [(entry.name, entry.shape[1]) for entry in skill.get_inputs()[1::2]] == [("command", 1), ("ball", 3)]
    exec(docs_code("deploying.md", "def walk("), names := {})
    with watched_server() as (port, monitor), contextlib.closing(Client(f"127.0.0.1:{port}")) as client:
        seen = []

        def exchange(message):
            if len(seen) == 10:
                monitor.sock.sendall(frame(b"(dropBall)") + frame(b"(ball (pos 1 1 0.11)(vel 0 0 0))"))
            percept = client.ask((("(beam -1 0.4 0)" if len(seen) == 1 else "") + message).encode())
            seen.append(parse_percept(percept)[4:7])
            return percept.decode()

        names["walk"]("dribble.onnx", exchange, command=[0], cycles=250)
    assert np.linalg.norm(np.array(seen)[:, :2] - 1, axis=1).min() < 0.3  # it has come to where the ball lay


def test_the_docs_skill_between_walks_trains_and_walks_on(ppomux, monkeypatch):
    exec(docs_code("skills.md", "class DuckController"), names := {"__name__": "duck"})
    monkeypatch.setattr(names["Duck"], "enough_starts", 60)
    progress = ppomux("train --env-id T1Duck-v0 --run-dir run --num-envs 2 --total-timesteps 400 --eval-interval 0")
    assert float(re.findall(r"return (\S+)", progress)[-1]) > 20  # its episodes get as far as the skill
    result = json.loads(ppomux("eval run --episodes 2 --json"))
    assert (result["mean_return"], result["mean_length"]) == (30, 40 + 30 + 150)
