"""What TensorBoard is given, read back with its own loaders."""

import ctypes.util
import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.hparams import metadata

import ppomux
from ppomux.algos.support.board import FIRST_PAGE
from ppomux.algos.support.curves import read_curves
from tests.helpers import ALGORITHMS, COUNTER

TINY = {"num_envs": 2, "num_steps": 16, "hidden": 8, "update_epochs": 1, "eval_episodes": 2, "run_dir": "run"}


def events():
    return EventAccumulator("run", {"tensors": 0, "images": 0, "histograms": 0}).Reload()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_view_is_there_and_a_resumed_run_is_one_run(algorithm):
    odd = "<b>*x*</b>\r\n\r\n```\n# [link](http://x)"
    flags = {
        "env_kwargs": {"shade": 90, "length": 7, "note": odd},
        "init_log_std": 0,
        "noise_fade": 0,
        "learning_rate": 0,
        "animate": True,
    }
    ppomux.train(algorithm=algorithm, env_id=COUNTER, total_timesteps=64, wandb_entity=odd, **flags, **TINY)
    result = ppomux.train(resume="run", total_timesteps=128, gamma=0.5)
    board, curves = events(), read_curves(Path("run"))

    margins = [tag for kind, tags in next(iter(FIRST_PAGE.values())).values() for tag in tags if kind == "Margin"]
    assert len(margins) == 6 and all(curves[tag][-1].value == 7 for tag in margins)
    assert curves["policy/noise"][-1].value == 1 and curves["losses/grad_norm"][-1].value > 0
    assert np.mean([p.value for p in curves["policy/share_at_a_bound"]]) == pytest.approx(0.317, abs=0.12)  # past ±1σ
    assert curves["Final/eval_return"][-1].value == result.eval_return
    for tag in ("actions/continuous", "advantages"):
        assert [entry.step for entry in board.Histograms(tag)] == [32, 64, 96, 128]
        assert board.Histograms(tag)[0].histogram_value.num == curves["charts/transitions"][0].value

    (setup,) = board.PluginTagToContent("hparams").values()
    hparams = metadata.parse_session_start_info_plugin_data(setup).hparams
    assert (hparams["gamma"].number_value, hparams["algorithm"].string_value) == (0.5, algorithm)
    for tag in ("command", "flags"):
        texts = board.Tensors(f"{tag}/text_summary")
        html = markdown_to_safe_html(texts[0].tensor_proto.string_val[0])
        assert len(texts) == 2 and html.count("<") == 4 and html.startswith("<pre><code>") and "&lt;b&gt;*x*" in html

    assert [image.step for image in board.Images("eval/episode")] == [64, 128]
    gif = Image.open(io.BytesIO(board.Images("eval/episode")[0].encoded_image_string))
    assert gif.convert("RGB").getpixel((0, 0)) == (90, 90, 90) and gif.info["duration"] == 800  # 8 frames alike


def test_choices_have_histograms_and_no_noise():
    ppomux.train(algorithm="ppo_hybrid", env_id="CartPole-v1", total_timesteps=32, eval_interval=0, **TINY)
    assert set(events().Tags()["histograms"]) == {"actions/choice_0", "advantages"}
    assert not [tag for tag in read_curves(Path("run")) if tag.startswith("policy/")]


@pytest.mark.parametrize(("variable", "drawn"), [("osmesa", True), ("nonsense", False)])
def test_a_robot_is_animated_or_one_line_says_what_to_install(variable, drawn, monkeypatch, caplog):
    if drawn and not ctypes.util.find_library("OSMesa"):
        pytest.skip("needs OSMesa")
    monkeypatch.setenv("MUJOCO_GL", variable)
    flags = {"env_kwargs": {"max_episode_steps": 12}, "eval_interval": 32 if not drawn else 64, "animate": True}
    assert ppomux.train(env_id="T1Stand-v0", total_timesteps=64, **flags, **TINY).step == 64
    assert caplog.text.count("apt install libosmesa6") == (not drawn)
    images = events().Images("eval/episode") if drawn else events().Tags()["images"]
    assert [Image.open(io.BytesIO(image.encoded_image_string)).n_frames for image in images] == [3] * drawn


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs OSMesa")
def test_one_of_gymnasiums_mujoco_envs_is_animated_without_a_display(monkeypatch):
    for name in ("DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(name, raising=False)
    flags = {"env_kwargs": {"max_episode_steps": 2, "width": 32, "height": 32}, "animate": True}
    ppomux.train(env_id="InvertedPendulum-v5", total_timesteps=32, **flags, **TINY)
    (image,) = events().Images("eval/episode")
    assert np.std(Image.open(io.BytesIO(image.encoded_image_string)).convert("L")) > 5
