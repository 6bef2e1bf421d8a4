"""eval, export, play and plot."""

import csv
import ctypes.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import imageio.v3 as imageio
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from ppomux.algos import ppo_hybrid
from ppomux.algos.support import checkpoint
from tests.helpers import COUNTER, ENVIRONMENT, PPOMUX, PRETRAINED, ROOT, SMALL, docs_code, load_agent, running, train

WALK = PRETRAINED / "t1_walk.pt"


def run_npz(file, obs):
    """The recipe of docs/deploying.md, run as written there."""
    scope = {}
    exec(docs_code("deploying.md", "def act("), scope)
    return scope["act"](dict(np.load(file)), obs)


@pytest.mark.parametrize("suffix", [".onnx", ".npz"])
def test_an_export_alone_matches_torch(suffix, ppomux):
    ppomux(f"export {WALK} --out policy{suffix}")
    assert [path.name for path in Path().iterdir()] == [f"policy{suffix}"]
    agent, rng = load_agent(WALK), np.random.default_rng(0)
    obs = (agent.obs_normalizer.mean.numpy() + rng.normal(size=(1000, 54)) * agent.obs_normalizer.std.numpy()).astype(
        "f4"
    )
    obs[::2] += 1e3 * rng.choice([-1, 0, 1], (500, 54), p=[0.1, 0.8, 0.1])
    if suffix == ".onnx":
        session = onnxruntime.InferenceSession("policy.onnx")
        (actions,) = session.run(["action"], {"obs": obs})
        metadata = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
        (shipped,) = onnxruntime.InferenceSession(PRETRAINED / "t1_walk.onnx").run(["action"], {"obs": obs})
        assert shipped == pytest.approx(actions, abs=1e-5)
        assert onnx.load("policy.onnx").ir_version == onnx.load(PRETRAINED / "t1_walk.onnx").ir_version == 8
        assert str(ROOT).encode() not in Path("policy.onnx").read_bytes()
    else:
        actions, metadata = run_npz("policy.npz", obs), json.loads(str(np.load("policy.npz")["metadata"]))
    assert np.abs(actions - agent(torch.from_numpy(obs)).detach().numpy()).max() < 1e-5
    assert np.abs(actions).max() == 4  # some reach the bound, and none passes it
    assert sum(metadata["observation_layout"].values()) == 54 and metadata["action_scale"] == 0.25
    assert [len(metadata[key]) for key in ("joint_order", "kp", "kd", "nominal_pose")] == [23] * 4


def test_a_hybrid_policy_is_evaluated_recorded_and_exported(ppomux, refusal):
    train(f"{SMALL} --env-kwargs observation=both --total-timesteps 64 --learning-rate 0.01 --run-dir run", ppo_hybrid)
    assert "success_" in ppomux("eval run --episodes 4")
    ppomux("play run --video game.gif --seconds 1")
    assert imageio.imread("game.gif", index=None).shape[1:3] == (320, 320)
    assert "export it as .onnx" in refusal("export run --out policy.npz")
    ppomux("export run --out policy.onnx")
    rng = np.random.default_rng(0)
    inputs = {
        "obs": rng.random((50, 99), np.float32),
        "image": rng.integers(0, 256, (50, 3, 48, 48), np.uint8),
        "action_mask": np.c_[np.ones(50), rng.integers(0, 2, 50), np.ones((50, 6))].astype(bool),
        "objective": rng.integers(0, 2, 50),
    }
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(None, inputs)
    expected = load_agent("run/last.pt")(**{k: torch.from_numpy(v) for k, v in inputs.items()})
    assert (
        np.abs(actions - expected.detach().numpy()).max() < 1e-5 and not actions[~inputs["action_mask"][:, 1], 0].any()
    )


def test_the_normalizer_is_kept_and_frozen_in_a_new_process():
    train(f"--env-id {COUNTER} {SMALL} --total-timesteps 32 --run-dir run")
    saved = checkpoint.load(Path("run/last.pt"))
    saved["agent"]["obs_normalizer.mean"].fill_(10)
    saved["agent"]["obs_normalizer.var"].fill_(4)
    torch.save(saved, "edited.pt")
    code = f"""
import torch; from ppomux import envs
from tests.helpers import load_agent
from ppomux.algos.support import evaluation
from ppomux.algos.support.agent import AgentPolicy
agent = load_agent("edited.pt")
print(agent.obs_normalizer(torch.tensor(12.0)).tolist())
evaluation.evaluate(envs.make("{COUNTER}", env_kwargs=dict(length=1000)), AgentPolicy(agent), 1, 0)
print(agent.obs_normalizer(torch.tensor(12.0)).tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", code], env=ENVIRONMENT, text=True) == "[1.0, 1.0]\n" * 2


def test_eval_repeats_itself_and_writes_its_episodes(ppomux):
    first, again, random = (
        json.loads(ppomux(f"eval --env-id T1Stand-v0 --policy {policy} --episodes 3 --json --csv {policy}.csv"))
        for policy in ("zero", "zero", "random")
    )
    assert first == again and random["mean_length"] < first["mean_length"] and random["metrics"]["fell"] == 1
    returns = [float(row["return"]) for row in csv.DictReader(Path("zero.csv").read_text().splitlines())]
    assert (len(returns), min(returns), max(returns)) == (3, first["min_return"], first["max_return"])


def test_a_baseline_keeps_to_the_action_mask(ppomux):
    for policy in ("random", "zero"):  # the env raises on an illegal action
        assert "50 episodes" in ppomux(
            f"eval --env-id tests.toys:Picky-v0 --policy {policy} --episodes 50 --num-envs 1"
        )


def test_plot(ppomux, refusal):
    run = ROOT / "tests/fixtures/format-1/continuous"
    assert "losses/entropy" in ppomux(f"plot {run} --tag losses/entropy")
    ppomux(f"plot {run} --tag losses/entropy --out curve.png")
    assert imageio.imread("curve.png").std() > 5
    assert "It has: " in refusal(f"plot {run} --tag nothing") and "no curves" in refusal("plot nowhere")


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs OSMesa")
def test_a_video_of_the_walk_needs_no_display():
    environment = {name: value for name, value in ENVIRONMENT.items() if name != "DISPLAY"}
    subprocess.run([*PPOMUX, "play", WALK, "--video", "walk.mp4", "--seconds", "0.4"], env=environment, check=True)
    frames = imageio.imread("walk.mp4", plugin="FFMPEG", index=None)
    assert len(frames) == 10 and np.abs(frames[0].astype(int) - frames[-1]).mean() > 0.2


def test_play_says_what_is_missing(refusal, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MUJOCO_GL", "disable")
    assert "--video" in refusal(f"play {WALK}")
    assert "libosmesa6" in refusal(f"play {WALK} --video walk.gif")
    monkeypatch.setitem(sys.modules, "imageio", None)
    assert ".[video]" in refusal(f"play {WALK} --video walk.gif")


@pytest.mark.skipif(not shutil.which("xvfb-run"), reason="needs Xvfb")
def test_play_in_the_official_viewer():
    flags = ["--seconds", "0.2", "--speed", "2", "--env-kwargs", "max_episode_steps=5"]
    with running(["xvfb-run", "-a", "-s", "-screen 0 320x240x24", *PPOMUX, "play", WALK, *flags]) as process:
        output, _ = process.communicate()
    assert process.returncode == 0 and "length 5" in output, output
