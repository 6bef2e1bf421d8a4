"""The algorithm's parts, against values worked out by hand."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from ppomux import envs
from ppomux.algos import ppo_continuous as ppo
from ppomux.algos import ppo_hybrid, ppo_recurrent
from ppomux.algos.support import checkpoint, evaluation
from ppomux.algos.support.curves import read_curves
from ppomux.algos.support.episodes import Episodes
from ppomux.algos.support.spaces import flatten
from tests.helpers import COUNTER, blank_rollout, time_out, train
from tests.toys import Counter


def gae(rewards, values, terminated, valid):
    columns = [
        torch.tensor(x, dtype=kind)[:, None]
        for x, kind in zip((rewards, values, terminated, valid), (float, float, bool, bool), strict=True)
    ]
    return ppo.gae(*columns, 0.9, 0.8)[:, 0].tolist()


@pytest.mark.parametrize("next_episode_pays", [0, 1000])
@pytest.mark.parametrize(("terminated", "expected"), [(0, [6.904, 8.2, 10]), (1, [2.2384, 1.72, 1])])
def test_time_limits_bootstrap_falls_do_not_and_nothing_leaks_back(terminated, expected, next_episode_pays):
    advantages = gae([1, 1, 1, 0, next_episode_pays], [0, 0, 0, 10, 0, 0], [0, 0, terminated, 0, 0], [1, 1, 1, 0, 1])
    assert advantages[:4] == pytest.approx([*expected, 0])


def test_the_bootstrap_is_from_the_last_observation_not_the_one_after_reset():
    assert gae([1, 0], [2, 10, 100], [0, 0], [1, 0])[0] + 2 == pytest.approx(10)


def test_the_last_row_counts():
    assert gae([1] * 4, [0] * 5, [0] * 4, [1] * 4)[-1] == 1


def new_agent(**flags):
    args = ppo.Args(hidden=(8,), **flags)
    torch.manual_seed(0)
    return ppo.Agent(Counter.observation_space, Counter.action_space, {}, args), args


def collected(env, agent, steps, lockstep=False):
    rollout, episodes = ppo.Rollout(steps, agent, *env.reset(seed=0)), Episodes(env.num_envs)
    ppo.collect(env, agent, rollout, episodes, lockstep)
    return rollout, episodes


def test_reset_steps_are_neither_trained_on_nor_counted_and_actions_are_stored_unclipped():
    agent, args = new_agent(init_log_std=-20)
    agent.actor[-1].weight.data.zero_()
    agent.actor[-1].bias.data.fill_(3.0)
    with envs.make(COUNTER, 2) as env:
        rollout, _ = collected(env, agent, 16)
    assert (rollout.actions == 3).all() and (rollout.obs[1, :, 1] == 1).all()
    batch = ppo.prepare(agent, rollout, args)
    assert batch["obs"][::2, 0].tolist() == pytest.approx([-(1.5**0.5), 0, 1.5**0.5] * 4)  # 0, 1, 2, standardised
    assert agent.return_normalizer.count == agent.obs_normalizer.count == 24
    assert ppo.ppo_loss(agent, batch, args)[1]["old_approx_kl"] == 0  # the first ratio is 1


def test_a_slow_reset_stalls_nobody_and_advantages_equal_a_serial_reference():
    agent, args = new_agent(norm_reward=False, norm_adv=False, norm_obs=False)
    with envs.make(COUNTER, 3, envs_per_server=1, env_kwargs={"by_seed": {"0": {"gate": "open"}}}) as env:
        order, recv = [], env.recv

        def counting(*args, **options):  # env 0 cannot end its reset before the others have all their rows
            order.extend((results := recv(*args, **options))[4]["env_id"])
            if order.count(1) == order.count(2) == 12:
                Path("open").touch()
            return results

        env.recv = counting
        rollout, _ = collected(env, agent, 12)
    assert order[-9:] == [0] * 9 and not env.faults
    batch = ppo.prepare(agent, rollout, args)
    values = agent.critic(torch.from_numpy(rollout.obs).float()).detach().numpy()[..., 0]
    expected = np.zeros((12, 3))
    for t in (10, 9, 8, 6, 5, 4, 2, 1, 0):
        future = 0 if t % 4 == 2 else values[t + 1] + args.gae_lambda * expected[t + 1]
        expected[t] = 1 + args.gamma * future - values[t]
    assert batch["advantages"].numpy() == pytest.approx(expected[rollout.valid], abs=1e-5)


@pytest.mark.parametrize("trouble", ["nan", "crash", "hang"])
def test_no_transition_spans_a_fault(trouble, caplog):
    agent, args = new_agent()
    kwargs = {"length": 55, "by_seed": {"2": {"trouble": trouble, "at": 50}}}
    with envs.make(COUNTER, 3, envs_per_server=1, env_kwargs=kwargs) as env:
        time_out(env, [2], when=Path("hanging").exists)
        rollout, episodes = collected(env, agent, 60)
    assert np.flatnonzero(~rollout.valid[:, 2]).tolist() == [49, 50] and not rollout.terminated[:, 2].any()
    assert (np.diff(rollout.obs[..., 0], axis=0)[rollout.valid] == 1).all()
    assert episodes.summarize()["charts/episodes"] == 2 and "env 2" in caplog.text
    ppo.update(agent, torch.optim.Adam(agent.parameters()), ppo.prepare(agent, rollout, args), args)
    assert checkpoint.finite(agent.state_dict())


def random_batch(agent, args, rows):
    rollout, rng = blank_rollout(agent, 65), np.random.default_rng(0)
    for array in (rollout.obs, rollout.actions, rollout.rewards):
        array[:] = rng.normal(size=array.shape)
    rollout.valid[:rows] = True
    return ppo.prepare(agent, rollout, args)


@pytest.mark.parametrize(("rows", "minibatches"), [(65, 2), (65, 64), (1, 4), (0, 4)])
def test_tiny_minibatches_stay_finite(rows, minibatches):
    agent, args = new_agent(num_minibatches=minibatches, update_epochs=1)
    stats = ppo.update(agent, torch.optim.Adam(agent.parameters()), random_batch(agent, args, rows), args)
    assert checkpoint.finite(agent.state_dict()) and np.isfinite(list(stats.values())).all()


@pytest.mark.parametrize(("target_kl", "steps"), [(None, 40), (1e-9, 8)])
def test_the_kl_stop(target_kl, steps):
    agent, args = new_agent(target_kl=target_kl, num_minibatches=8, update_epochs=5)
    optimizer = torch.optim.Adam(agent.parameters(), 0.01)
    ppo.update(agent, optimizer, random_batch(agent, args, 64), args)
    assert optimizer.state[agent.log_std]["step"] == steps


def test_kl_holds_the_rate_back_and_lets_it_recover_up_to_the_annealed_one():
    agent, args = new_agent(learning_rate=1.0, total_timesteps=100, desired_kl=0.01)
    optimizer, rates = torch.optim.Adam(agent.parameters()), []
    for kl in (0.001, 0.04, 5.0, 0.01, 0.0, 0.001):
        ppo.steer(optimizer, kl, args)
        rates.append(ppo.set_learning_rate(optimizer, 50, args))
    assert rates == pytest.approx([0.5, 0.25, 0.0625, 0.0625, 0.0625, 0.075])
    args.desired_kl = None
    assert ppo.set_learning_rate(optimizer, 50, args) == 0.5


def test_a_rate_far_too_high_is_steered_down_and_a_resumed_run_goes_on_from_there(tmp_path):
    flags = "--num-envs 4 --num-steps 64 --num-minibatches 4 --update-epochs 4 --eval-interval 0 --no-anneal-lr"
    flags += " --learning-rate 0.01 --desired-kl 0.03"
    train(f"--env-id T1Stand-v0 {flags} --lockstep --total-timesteps 2560 --run-dir run")
    group = checkpoint.load(tmp_path / "run/last.pt")["optimizer"]["param_groups"][0]
    train("--resume run --total-timesteps 2816")
    curves = read_curves(tmp_path / "run")
    kls = [point.value for point in curves["losses/approx_kl"]]
    assert kls[0] > 0.2 and 0.01 < np.median(kls[-5:]) < 0.06
    assert (
        curves["charts/learning_rate"][-1].value == pytest.approx(0.01 * group["throttle"]) and group["throttle"] < 0.5
    )


def test_the_clipped_value_loss_takes_the_worse_error():
    batch = {"values": torch.zeros(2), "returns": torch.ones(2)}
    loss = ppo.critic_loss(torch.tensor([0.9, -1.0]), batch, ppo.Args(vf_clip_coef=None))
    assert loss == pytest.approx(0.5 * (0.8**2 + 2**2) / 2)
    loss = ppo.critic_loss(torch.tensor([0.9, -1.0]), batch, ppo.Args(vf_clip_coef=0.5, clip_coef=0.1))
    assert loss == pytest.approx(0.5 * (0.5**2 + 2**2) / 2)


def test_rewards_standardise_the_discounted_return():
    rollout, normalizer = blank_rollout(new_agent()[0], 4), ppo.Normalizer()
    rollout.rewards[:, 0], rollout.valid[:, 0] = [2, 4, 0, 8], [1, 1, 0, 1]
    rollout.terminated[1] = True
    scaled = ppo.scale_rewards(rollout, normalizer, gamma=0.5)
    # The returns are 2, 5 and, after the reset, 8. A step gives up half of their mean, and an ending all of it.
    assert scaled[[0, 1, 3], 0].tolist() == pytest.approx(np.array([2 - 2.5, 4 - 5, 8 - 2.5]) / np.std([2, 5, 8]))
    rollout.rewards[:, 0], rollout.valid[:] = [0, 0, 0, 0], True
    ppo.scale_rewards(rollout, normalizer, gamma=0.5)
    assert normalizer.std.item() == pytest.approx(np.std([2, 5, 8, 4, 2, 1, 0.5]))  # it goes on across rollouts


def test_the_total_loss_rewards_entropy():
    agent, args = new_agent(vf_coef=0.25, ent_coef=0.1, init_log_std=0)
    batch = {"obs": torch.zeros(2, 2), "actions": torch.zeros(2, 1), "advantages": torch.tensor([1.0, -3.0])}
    batch |= {"critic_obs": batch["obs"], "values": torch.zeros(2), "returns": torch.full((2,), 2.0)}
    batch["log_probs"] = torch.full((2,), -0.5 * np.log(2 * np.pi) - np.log(1.5))  # both ratios are now 1.5
    entropy = 0.5 * np.log(2 * np.pi * np.e)
    expected = -(1.2 * 1 + 1.5 * -3) / 2 + 0.25 * (0.5 * 2**2) - 0.1 * entropy
    assert ppo.ppo_loss(agent, batch, args)[0].item() == pytest.approx(expected)


@pytest.mark.parametrize("algorithm", [ppo, ppo_recurrent, ppo_hybrid])
def test_the_entropy_weight_moves_linearly_also_across_a_resume(algorithm, monkeypatch):
    weights = []
    monkeypatch.setattr(algorithm, "update", lambda agent, optimizer, batch, args: weights.append(args.ent_coef) or {})
    flags = f"--env-id {COUNTER} --num-envs 2 --num-steps 8 --eval-interval 0 --ent-coef 0.1 --final-ent-scale -1"
    train(f"{flags} --total-timesteps 64 --run-dir run", algorithm)
    train("--resume run --total-timesteps 80", algorithm)
    assert np.ravel(weights) == pytest.approx([0.1, 0.05, 0, -0.05, -0.06])


def test_weight_decay_shrinks_the_actors_weights_alone():
    agent, args = new_agent(weight_decay=0.5, update_epochs=2, num_minibatches=4)
    agent.load_state_dict({name: torch.ones_like(value) for name, value in agent.state_dict().items()})
    ppo.decay(agent.actor, 0.1, args)
    changed = {name: value.unique().item() for name, value in agent.state_dict().items() if (value != 1).any()}
    assert changed == pytest.approx({f"actor.{layer}.weight": np.exp(-0.4) for layer in (0, 2)})


def test_only_a_mean_beyond_its_bounds_is_pulled_back():
    actions = gym.spaces.Box(np.float32([5, -np.inf, 0, 2]), np.float32([35, np.inf, np.inf, 2]))
    agent = ppo.Agent(gym.spaces.Box(-1, 1, (2,)), actions, {}, ppo.Args())
    means = torch.tensor([[0.9, 50, 50, 0], [1.5, -50, -4, 1]])  # the third's bound is at −1, as its centre is 1
    assert agent.bounds.excess(means).tolist() == [[0, 0, 0, 0], [0.5, 0, -3, 1]]

    agent.actor[-1].bias.data = means[1]
    batch = {name: torch.zeros(1) for name in ("advantages", "values", "returns", "log_probs")}
    batch |= {"obs": torch.zeros(1, 2), "critic_obs": torch.zeros(1, 2), "actions": means[1:]}
    loss, _ = ppo.ppo_loss(agent, batch, ppo.Args(bounds_coef=2, ent_coef=0))
    assert loss.item() == pytest.approx(2 * (0.25 + 9 + 1))


def test_the_normalizer_equals_the_moments_of_all_it_has_seen():
    normalizer, data = ppo.Normalizer(np.zeros(3)), torch.randn(100, 3, generator=torch.manual_seed(0)).double() + 1e9
    for part in data.split([1, 0, 60, 39]):
        normalizer.update(part)
    torch.testing.assert_close((normalizer.mean, normalizer.var), (data.mean(0), data.var(0, correction=0)))


def test_episodes_that_end_together_all_count():
    episodes, yes = Episodes(3), np.ones(3, bool)
    episodes.record(np.arange(3), np.array([1.0, 2, 3]), yes, yes, {})
    scalars = episodes.summarize()
    assert (scalars["charts/episodes"], scalars["charts/episodic_return"]) == (3, 2)


def test_evaluation_does_not_favour_short_episodes():
    by_seed = {str(seed): {"length": length} for seed, length in zip(evaluation.seeds(2, 0), (10, 100), strict=True)}
    with envs.make(COUNTER, 2, env_kwargs={"by_seed": by_seed}) as env:
        summary = evaluation.summarize(evaluation.evaluate(env, lambda obs, info: obs[:, :1] * 0, 4, seed=0))
    assert (summary["mean_return"], summary["mean_length"], summary["min_return"]) == (55, 55, 10)
    assert summary["ci95"] == pytest.approx(3.1824 * np.std([10, 10, 100, 100], ddof=1) / 2, rel=1e-4)


def test_neighbouring_seeds_share_no_stream():
    assert len({*evaluation.seeds(4, 0), *evaluation.seeds(4, 1)}) == 8


def test_dicts_flatten_alike_in_any_order():
    a, b = ("a", gym.spaces.Box(0, 9, (1,))), ("b", gym.spaces.Discrete(3, start=1))
    batch = {"b": np.array([2]), "a": np.array([[1.0]])}
    assert [flatten(gym.spaces.Dict(parts), batch).tolist() for parts in ([a, b], [b, a])] == [[[1, 0, 1, 0]]] * 2


def test_it_learns_to_balance_a_pole(tmp_path):
    train("--env-id InvertedPendulum-v5 --total-timesteps 20480 --lockstep --eval-interval 0 --run-dir run")
    assert read_curves(tmp_path / "run")["charts/return_last_100"][-1].value > 60  # a random policy gets 6


def test_lockstep_gives_bit_identical_weights(tmp_path):
    for name, seed in (("a", 3), ("b", 3), ("c", 4)):
        flags = "--num-envs 4 --num-steps 64 --total-timesteps 512 --eval-interval 0 --hidden 16"
        train(f"{flags} --lockstep --seed {seed} --run-dir {name}")
    a, b, c = (checkpoint.load(tmp_path / name / "last.pt")["agent"] for name in "abc")
    assert all(torch.equal(a[key], b[key]) for key in a) and not torch.equal(a["log_std"], c["log_std"])
