"""Each PPO file tells all about its learning, and the three agree wherever they can."""

import ast
import math
import re
from pathlib import Path

import pytest
import torch
from gymnasium.spaces import Box

import ppomux as package
from ppomux.algos import ppo_continuous, ppo_hybrid, ppo_recurrent
from ppomux.algos.support import flags
from ppomux.algos.support.curves import read_curves
from ppomux.algos.support.options import RunArgs
from tests.helpers import COUNTER, SMALL

FILES = [ppo_continuous, ppo_hybrid, ppo_recurrent]
DIFFERENT = {"Args", "Agent", "Rollout", "collect", "prepare", "ppo_loss", "main"}
TOY = {"num_envs": 2, "num_steps": 16, "hidden": 8, "eval_interval": 0, "total_timesteps": 32}


def definitions(module):
    source = Path(module.__file__).read_text()
    nodes = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return {node.name: ast.get_source_segment(source, node).replace("agent: Expert", "agent: Agent") for node in nodes}


@pytest.mark.parametrize(("other", "also_different"), [(ppo_hybrid, set()), (ppo_recurrent, {"update"})])
def test_what_the_files_share_is_identical(other, also_different):
    first, second = definitions(ppo_continuous), definitions(other)
    shared = first.keys() - DIFFERENT - also_different
    assert {"gae", "steer", "fade", "decay"} <= shared
    assert {name: first[name] for name in shared} == {name: second[name] for name in shared}


def test_the_files_have_the_same_options_but_for_those_of_their_own_subject():
    first, hybrid, recurrent = (flags.declared(module.Args).keys() for module in FILES)
    assert first ^ hybrid == {"policy_coef", "spread_result"} and first ^ recurrent == {"memory", "sequence_length"}


def test_the_files_log_the_same_tags():
    folders = [package.train(algorithm=module.Args.algorithm, env_id=COUNTER, **TOY).folder for module in FILES]
    first, hybrid, recurrent = (set(read_curves(folder)) for folder in folders)
    assert first == recurrent == {tag for tag in hybrid if "continuous_" not in tag} > {"losses/clipfrac"}


@pytest.mark.parametrize("module", FILES)
def test_every_learning_flag_is_read_in_the_file_that_declares_it(module):
    read = set(re.findall(r"\bargs\.(\w+)", Path(module.__file__).read_text()))
    assert flags.declared(module.Args).keys() - flags.declared(RunArgs).keys() <= read


@pytest.mark.parametrize("module", FILES)
@pytest.mark.parametrize("on", [False, True])
def test_an_agent_that_is_built_from_args_obeys_them(module, on):
    args = module.Args(critic_norm=on, scale_actions=on, norm_obs=on, hidden=(5,), init_log_std=-2)
    agent = module.Agent(Box(-1, 1, (2,)), Box(0, 40, (1,)), {}, args)
    network = getattr(agent, "experts", [agent])[0]
    assert any(isinstance(layer, torch.nn.LayerNorm) for layer in network.critic.modules()) == on
    assert agent.bounds(torch.tensor([[0.5]])).item() == (30 if on else 0.5)
    assert network.obs_normalizer(torch.full((1, 2), 50.0)).max() == (10 if on else 50)
    assert network.log_std == -2 and [*network.actor.parameters()][-2].shape == (1, 5)


@pytest.mark.parametrize("module", FILES)
def test_weight_decay_reaches_every_weight_of_the_actor_and_no_other(module):
    toy = TOY | {"algorithm": module.Args.algorithm, "env_id": COUNTER, "lockstep": True, "learning_rate": 1e-9}
    plain, decayed = (torch.load(package.train(**toy, weight_decay=w).folder / "last.pt")["agent"] for w in (0, 1e8))
    changed = {name for name in plain if not torch.allclose(plain[name], decayed[name])}
    assert changed == {name for name in plain if "actor" in name and "weight" in name}


@pytest.mark.parametrize("module", FILES)
def test_the_noise_fades_by_the_whole_amount_and_mostly_late(module):
    toy = TOY | {"algorithm": module.Args.algorithm, "env_id": COUNTER, "total_timesteps": 120, "init_log_std": 0}
    curves = read_curves(package.train(**toy, learning_rate=0, noise_fade=2).folder)
    expected = [math.exp(-2 * (step / 120) ** 3) for step in (32, 64, 96, 120)]  # the last update overshoots the end
    assert [point.value for point in curves["policy/noise"]] == pytest.approx(expected, rel=1e-5)


def test_help_has_the_learning_flags_first_and_in_groups(ppomux, capsys):
    with pytest.raises(SystemExit):
        ppomux("train --help")
    text = capsys.readouterr().out
    groups = re.findall(r"(\w+) options", text)
    assert groups[:5] == ["rollout", "network", "advantage", "loss", "update"] and {"run", "env"} < set(groups[5:])
    assert f"(default: {package.Walk.defaults['gamma']})" in text.rpartition("--gamma")[2].partition("--gae")[0]


def test_a_runs_first_lines_show_what_differs_from_the_files_defaults_and_where_that_came_from(ppomux):
    Path("c.toml").write_text("clip_coef = 0.3")
    output = ppomux(
        f"train --env-id T1Stand-v0 {SMALL} --total-timesteps 32 --config c.toml --vf-coef 0.5 --run-dir run"
    )
    for line in ("tuned for the env: [^:]*gamma=0.98", "c.toml: +clip_coef=0.3\n", "given: [^:]*num_envs=2"):
        assert re.search(line, output)
    assert "vf_coef" not in output and "max_grad_norm" not in output
    assert re.search(r"the resumed run: [^:]*clip_coef=0.3", ppomux("train --resume run --total-timesteps 64"))
