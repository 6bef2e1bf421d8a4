import numpy as np
import pytest
import torch

from ppomux.algos import ppo_hybrid as hybrid
from ppomux.algos.support import checkpoint
from ppomux.algos.support.curves import read_curves
from ppomux.algos.support.launch import parse
from tests.helpers import COUNTER, SMALL, train
from tests.toys import Picky

PICKY = "--env-id tests.toys:Picky-v0"


def test_each_objective_learns_its_own_policy_and_an_absent_one_is_untouched(tmp_path):
    flags = "--num-envs 4 --num-steps 64 --total-timesteps 3072 --learning-rate 0.01 --hidden 8 --lockstep"
    train(f"{PICKY} {flags} --ent-coef 0 0.001 5 --run-dir run", hybrid)  # Picky raises on an illegal action
    curves = read_curves(tmp_path / "run")
    for name in ("low", "high"):
        assert curves[f"objectives/{name}/win_rate"][0].value < 0.5 < curves[f"objectives/{name}/win_rate"][-1].value
        assert curves[f"eval/success_{name}"][-1].value == 1
        assert {
            f"losses/{name}/{kind}_{part}" for kind in ("discrete", "continuous") for part in ("policy_loss", "entropy")
        } < set(curves)
    saved = checkpoint.load(tmp_path / "run/last.pt")
    torch.manual_seed(1)
    fresh = hybrid.Agent(*checkpoint.spaces(saved), saved["description"], hybrid.Args(hidden=(8,))).state_dict()
    assert {name.split(".")[0] for name in fresh if not torch.equal(fresh[name], saved["agent"][name])} == {
        "expert0",
        "expert1",
        "return_normalizer",
    }


def test_a_coefficient_of_zero_freezes_only_its_objective(tmp_path):
    train(f"{PICKY} {SMALL} --total-timesteps 64 --policy-coef 0 1 1 --ent-coef 0 --run-dir run", hybrid)
    weights = checkpoint.load(tmp_path / "run/last.pt")["agent"]
    assert weights["expert0.log_std"] == -0.5 != weights["expert1.log_std"]


@pytest.mark.parametrize("shape", ["[3,84,84]", "[84,84,3]"])
def test_images_train_with_channels_first_or_last(shape, tmp_path):
    train(f"{PICKY} {SMALL} --env-kwargs image={shape} --total-timesteps 32 --run-dir run", hybrid)
    saved = checkpoint.load(tmp_path / "run/last.pt")
    assert saved["agent"]["expert0.encoder.layers.0.weight"].shape[1] == 3
    assert saved["agent"]["expert0.encoder.layers.0.bias"].any()
    agent = hybrid.Agent(*checkpoint.spaces(saved), {}, hybrid.Args())
    inputs = agent.inputs(agent.reader._space.sample()[None], {})
    assert hybrid.Rollout(1, inputs, 2).inputs["image"].dtype == np.uint8


def test_a_box_alone_trains_and_resumes(tmp_path):
    train(f"--env-id {COUNTER} {SMALL} --total-timesteps 32 --run-dir run", hybrid)
    train("--resume run --total-timesteps 64", hybrid)
    assert [point.step for point in read_curves(tmp_path / "run")["losses/continuous_entropy"]] == [32, 64]


def test_samples_and_log_probabilities_match_torchs_distributions():
    torch.manual_seed(0)
    (expert,) = hybrid.Agent(Picky().observation_space, Picky.action_space, {}, hybrid.Args(hidden=(4,))).experts
    expert.actor[-1].bias.data = torch.tensor([1.0, 9.0, 0.0, 0.3])
    obs, mask = torch.zeros(4000, 2), torch.tensor([True, False, True]).expand(4000, 3)
    actions = expert.act(obs, None, mask, noisy=True)
    choice, value = (
        torch.distributions.Categorical(logits=torch.tensor([1.0, 0.0])),
        torch.distributions.Normal(0.3, np.exp(-0.5)),
    )
    assert set(actions[:, 0].tolist()) == {-1, 1}
    assert (actions[:, 0] == -1).float().mean().item() == pytest.approx(choice.probs[0].item(), abs=0.03)
    expected = (
        choice.log_prob((actions[:, 0] == 1).long()),
        value.log_prob(actions[:, 1]),
        choice.entropy().expand(4000),
        torch.full((4000, 1), 0.3),
    )
    torch.testing.assert_close(expert.judge(obs, mask, actions), expected)


def test_a_result_is_spread_over_its_own_round_by_the_time_left():
    rollout = hybrid.Rollout(6, {"obs": np.zeros((1, 1))}, 1)
    rollout.valid[:, 0], rollout.time_left[:, 0] = [1, 0, 1, 1, 1, 0], [9, 9, 3, 2, 1, 9]
    rollout.rewards[:, 0], rollout.result_reward[4] = [1, 0, 1, 1, 13, 0], 12
    hybrid.spread_results(rollout)
    assert rollout.rewards[:, 0].tolist() == [1, 0, 7, 5, 3, 0]


def test_a_tuned_coefficient_may_be_one_number():
    assert parse(hybrid.Args, ["--env-id", "Arena-v0"]).ent_coef == (0.003,)
