"""Policies from elsewhere: as teachers, and in `eval`."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ppomux as package
from ppomux.algos import imitate
from ppomux.algos.support.curves import read_curves
from tests.helpers import PRETRAINED, ROOT, docs_code

GAINS = np.array([[0], [10], [0.5], [1]], np.float32)  # that balance the pole
POLE = "--env-id InvertedPendulum-v5 --env-kwargs max_episode_steps=100"
TINY = "--env-id Pendulum-v1 --num-envs 1 --num-steps 8 --total-timesteps 8 --gradient-steps 1 --eval-interval 0"


def linear(weights, batch=("batch",), name="teacher.onnx"):
    ends = [helper.make_tensor_value_info(n, 1, [*batch, size]) for n, size in zip("xy", weights.shape, strict=True)]
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    graph = helper.make_graph([node], "linear", ends[:1], ends[1:], [numpy_helper.from_array(weights, "w")])
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), name)
    return name


def three_wide(obs):
    return obs


def not_a_number(obs):
    return obs[:, :1] * np.nan


def picky(obs):
    return obs @ np.ones((7, 1))


def test_the_student_balances_like_its_teacher_and_ppo_goes_on_from_there_gently(ppomux):
    small = "--num-envs 4 --num-steps 64 --lockstep --eval-episodes 4"
    ppomux(f"imitate {linear(GAINS)} {POLE} {small} --total-timesteps 1024 --hidden 32 --init-log-std -2 --run-dir run")
    ppomux("imitate --resume run --total-timesteps 2048")
    obs = np.random.default_rng(0).normal(0, 0.02, (50, 4))
    assert package.load("run/last.pt")(obs) == pytest.approx(obs @ GAINS, abs=0.15)
    result = package.train(init_from="run/last.pt", num_envs=4, num_steps=128, total_timesteps=1024, eval_episodes=4)
    curves = read_curves(result.folder)
    assert result.eval_return == 100 and curves["losses/approx_kl"][0].value < 0.04
    assert curves["losses/entropy"][0].value == pytest.approx(-2 + 1.419, abs=0.02)
    assert curves["charts/learning_rate"][0].value < 1e-4
    assert read_curves(Path("run"))["losses/value_loss"][-1].value < 0.05


@pytest.mark.parametrize("batch", [("batch",), (1,), ()])
def test_eval_takes_an_onnx_policy_however_it_is_batched(batch, ppomux):
    assert json.loads(ppomux(f"eval {linear(GAINS, batch)} {POLE} --episodes 2 --json"))["mean_return"] == 100


def test_eval_of_our_exports_equals_that_of_their_runs(ppomux):
    for name in ("hybrid", "picture"):
        ppomux(f"export {ROOT}/tests/fixtures/format-1/{name} --out p.onnx")
        subjects = "p.onnx", f"{ROOT}/tests/fixtures/format-1/{name}"
        ours, theirs = (
            json.loads(ppomux(f"eval {s} --episodes 2 --json --csv e.csv"))["mean_return"] for s in subjects
        )
        assert ours == pytest.approx(theirs, abs=1e-3)


@pytest.mark.parametrize(
    ("teacher", "cause"),
    [
        (lambda: linear(GAINS), "takes 4 values, but the env observes 3"),
        (lambda: linear(np.ones((3, 2), np.float32)), "gave actions of shape (3, 2) for 3 observations, not (3, 1)"),
        (lambda: f"{__name__}:three_wide", "gave actions of shape (3, 3)"),
        (lambda: f"{__name__}:not_a_number", "gave NaN"),
        (lambda: f"{__name__}:picky", "failed on 3 observations of 3 values"),
        (lambda: f"{__name__}:absent", "has no function absent"),
        (lambda: "model.zip", "FILE.onnx nor module:function"),
        (lambda: "", "FILE.onnx nor module:function"),
        (lambda: "absent.onnx", "no such file"),
        (lambda: Path("text.onnx").write_text("hello") and "text.onnx", "cannot use text.onnx as an ONNX model"),
    ],
)
def test_a_wrong_teacher_gets_one_line_and_leaves_nothing(teacher, cause, refusal):
    assert cause in refusal(f"imitate {teacher()} {TINY}") and not list(Path().glob("runs/*"))


def test_an_onnx_policy_needs_an_env_that_fits(refusal):
    assert "give --env-id" in refusal(f"eval {linear(GAINS)}")
    assert "takes 54 values, but the env observes 3" in refusal(f"eval {PRETRAINED}/t1_walk.onnx --env-id Pendulum-v1")


def test_the_docs_teacher_from_stable_baselines3(ppomux):
    from stable_baselines3 import PPO

    PPO("MlpPolicy", "Pendulum-v1").save("model.zip")
    Path("my_teacher.py").write_text(docs_code("imitating.md", "PPO.load"))
    assert "step 8" in ppomux(f"imitate my_teacher:act {TINY}")


def test_the_base_walk_has_the_base_codes_observation_and_action():
    signs = np.array([1, -1, 1, -1, -1, 1, -1, -1, 1, 1, 1, 1, -1, -1, 1, 1, -1, -1, -1, -1, -1, -1, -1])
    pose = np.array([0, 0, 0, 1.4, 0, -0.4, 0, -1.4, 0, 0.4, 0, -0.4, 0, 0, 0.8, -0.4, 0, 0.4, 0, 0, -0.8, 0.4, 0])
    rng, ids = np.random.default_rng(0), np.array([0])
    task, percept = package.envs.registry.robot_task("T1BaseWalk-v0")(1), package.Percept(rng.normal(0, 40, (1, 59)))
    task.begin(0, percept, {"command": (1.5, -0.3, 0.8)})
    targets = task.targets(ids, action := rng.normal(size=(1, 23)))
    task.advance(ids, percept)
    (obs,) = task.observe(ids, percept)
    assert targets == pytest.approx(signs * (pose + 0.5 * action)) and {*task.kp, *task.kd} == {25, 0.6}
    assert obs[0:69:3] == pytest.approx((signs * percept.angles[0] - pose) / 4.6)
    assert obs[1:69:3] == pytest.approx(signs * percept.speeds[0] / 110) and obs[2:69:3] == pytest.approx(
        action[0] / 10
    )
    assert obs[69:] == pytest.approx([*np.clip(percept.gyro[0] / 50, -1, 1), 1.5, -0.3, 0.8, *percept.gravity[0]])


def test_a_resumed_student_learns_from_as_many_lessons_as_it_had(ppomux, monkeypatch):
    counts, update = [], imitate.update
    monkeypatch.setattr(imitate, "update", lambda *a: counts.append(len(a[2].obs)) or update(*a))
    ppomux(f"imitate {linear(GAINS[:3])} {TINY} --total-timesteps 24 --run-dir run")
    ppomux("imitate --resume run --total-timesteps 32")
    assert counts == [8, 16, 24, 32]


def test_a_student_acts_without_noise_in_the_middle_of_its_run(ppomux, monkeypatch):
    noisy, update = [], imitate.update

    def spy(agent, optimizer, lessons, batch, args):
        noisy.append(bool((agent.actor(batch["obs"]) - batch["actions"]).abs().max() > 1e-4))
        return update(agent, optimizer, lessons, batch, args)

    monkeypatch.setattr(imitate, "update", spy)
    ppomux(f"imitate {linear(GAINS[:3])} {TINY} --total-timesteps 40")
    assert noisy == [True, True, False, False, True]
