"""Proximal Policy Optimization for continuous actions, in one file.

PPO repeats three steps, and this file has them in that order:

1. `collect` lets the current policy act, and records what happened.
2. `prepare` judges each action: how much better did it turn out than the critic expected?
3. `update` makes the better actions more likely, without moving far from the policy that took them.

docs/ppo.md puts the equations beside the functions. At a first reading, start with `main`, and skip every use of
`ranks`: it keeps the processes of a torchrun job in step, and changes nothing in a single process.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from ppomux.algos.support import ranks
from ppomux.algos.support.actions import ActionLayout, Bounds
from ppomux.algos.support.episodes import Episodes
from ppomux.algos.support.flags import Count, Finite, Fraction, Minibatches, NonNegative, Positive
from ppomux.algos.support.launch import launch
from ppomux.algos.support.normalizer import Normalizer, moments
from ppomux.algos.support.optimizers import OPTIMIZERS
from ppomux.algos.support.options import RunArgs
from ppomux.algos.support.run import Result, Run
from ppomux.algos.support.spaces import FlatInputs, critic_inputs
from ppomux.algos.support.wiring import Wiring
from ppomux.envs import SocketVectorEnv

Batch = dict[str, Tensor]  # one row per transition
GATHER = 0.002  # seconds that ready envs wait for others to join their batch


@dataclass
class Args(RunArgs):
    """Train a policy for continuous actions with PPO. The defaults shown are those of the chosen --env-id."""

    algorithm: ClassVar[str] = "ppo_continuous"

    # --- rollout
    env_id: str = "T1Walk-v0"
    """a robot task or any Gymnasium env, as Name-v0 or module:Name-v0"""
    total_timesteps: Count = 1_000_000
    """env steps to train for, over all envs"""
    num_envs: Count = 16
    """envs that run side by side (per rank under torchrun)"""
    num_steps: Count = 128
    """steps that each env gives to a rollout"""
    lockstep: bool = False
    """wait for all envs at every step: slower, but one seed then gives the same weights every time"""

    # --- network
    hidden: tuple[Count, ...] = (128, 128)
    """the layer widths of the actor, and of the critic"""
    critic_norm: bool = True
    """standardise the critic's layers, which keeps it able to follow a policy that goes on changing"""
    init_log_std: Finite = -0.6
    """the log of the action noise at the start"""
    noise_fade: NonNegative = 0.6
    """lower the log of that noise by this much in all, most of it late in the run"""
    norm_obs: bool = True
    """standardise observations by their running mean and variance"""
    scale_actions: bool = True
    """map the policy's -1 to 1 onto the action's bounds"""

    # --- advantage
    gamma: Fraction = 0.994
    """the discount factor γ"""
    gae_lambda: Fraction = 0.88
    """λ of generalised advantage estimation: 0 trusts the critic, 1 trusts the rewards"""
    norm_reward: bool = True
    """scale rewards so that discounted returns have unit variance"""
    norm_adv: bool = True
    """standardise each rollout's advantages"""

    # --- loss
    clip_coef: Positive = 0.2
    """ε: how far an action's probability ratio may leave 1 and still pay off"""
    clip_vloss: bool = True
    """likewise stop rewarding the critic for moving far from its old values"""
    vf_clip_coef: Positive | None = 1.0
    """how far those may move, in the units of the scaled rewards (if None: --clip-coef)"""
    vf_coef: NonNegative = 0.5
    """the weight of the value loss"""
    ent_coef: Finite = 0.02
    """the weight of the entropy bonus"""
    final_ent_scale: Finite = 0.0
    """that weight moves linearly to this multiple of itself. Below 0, it ends by driving the noise down"""
    bounds_coef: NonNegative = 0.005
    """the weight of the loss that pulls the mean action back inside its bounds"""

    # --- update
    update_epochs: Count = 8
    """passes over a rollout"""
    num_minibatches: Minibatches = 4
    """gradient steps per pass over a rollout"""
    optimizer: Literal["soap", "adam"] = "soap"
    """SOAP is Adam with a layer's inputs and outputs decorrelated: a step costs more, and learns more"""
    learning_rate: NonNegative = 1.2e-3
    """the step size at the start, and the most that it gets"""
    anneal_lr: bool = True
    """lower the learning rate linearly over the run"""
    final_learning_rate: NonNegative = 0.0
    """where the annealing ends"""
    desired_kl: Positive | None = 0.09
    """hold the learning rate back while an update changes the policy by more than this KL divergence"""
    target_kl: Positive | None = None
    """end an update after a pass whose mean KL divergence is above this"""
    max_grad_norm: Positive = 0.5
    """longer gradients are scaled down to this length"""
    weight_decay: NonNegative = 0.1
    """shrink the actor's weights by this share of the learning rate per gradient step, for a smoother policy"""


def mlp(inputs: int, hidden: Sequence[int], outputs: int, last_gain: float, norm: bool = False) -> nn.Sequential:
    """Orthogonal weights keep the signal's size through the layers. A small `last_gain` starts the output near 0."""
    layers: list[nn.Module] = []
    for width, gain in [*((width, math.sqrt(2)) for width in hidden), (outputs, last_gain)]:
        linear = nn.Linear(inputs, width)
        nn.init.orthogonal_(linear.weight, gain)
        nn.init.zeros_(linear.bias)
        elu = nn.ELU(inplace=True)
        layers += [linear, nn.Sequential(nn.LayerNorm(width, elementwise_affine=False), elu) if norm else elu]
        inputs = width
    return nn.Sequential(*layers[:-1])


def gaussian_log_prob(actions: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    return (-0.5 * ((actions - mean) / log_std.exp()).square() - log_std - 0.5 * math.log(2 * math.pi)).sum(-1)


def gaussian_entropy(log_std: Tensor) -> Tensor:
    return (log_std + 0.5 * math.log(2 * math.pi * math.e)).sum()


class Agent(nn.Module):
    """The actor gives the mean of a Gaussian over actions; the critic estimates the return to come.

    The critic is needed only in training, so an env may tell it things that the actor will not know in use.
    """

    def __init__(self, observation_space: gym.Space, action_space: gym.Space, description: dict, args: Args) -> None:
        super().__init__()
        self.observation_space = observation_space
        # The wiring holds what the weights depend on, such as the number of the critic's own inputs.
        self.wiring = Wiring.of(description, scale_actions=args.scale_actions, clip_observations=args.norm_obs)
        self.reader = FlatInputs(observation_space, self.wiring)  # makes one vector of any observation
        self.actions = ActionLayout(action_space, allow_discrete=False)
        self.bounds = Bounds(self.actions, self.wiring)  # from the actor's −1 to 1 onto the env's own range
        self.obs_normalizer = Normalizer(*self.reader.first_guess, clip=self.wiring.clip_observations)
        self.critic_normalizer = Normalizer(np.zeros(self.wiring.critic_inputs))
        self.return_normalizer = Normalizer()
        obs_size = len(self.obs_normalizer.mean)
        self.actor = mlp(obs_size, args.hidden, self.actions.size, last_gain=0.01)
        self.critic = mlp(obs_size + self.wiring.critic_inputs, args.hidden, 1, 1.0, norm=args.critic_norm)
        self.log_std = nn.Parameter(torch.full((self.actions.size,), float(args.init_log_std)))

    def inputs(self, observations: Any, info: dict[str, Any]) -> dict[str, np.ndarray]:
        """The arguments of `forward`, from what an env returned."""
        return {"obs": self.reader.read(observations, info)}

    def forward(self, obs: Tensor, noisy: bool = False) -> Tensor:
        """The policy from raw observations to legal actions: what is evaluated and exported."""
        return self.bounds(self.sample(obs) if noisy else self.actor(self.obs_normalizer(obs)))

    def sample(self, obs: Tensor) -> Tensor:
        mean = self.actor(self.obs_normalizer(obs))
        return torch.addcmul(mean, self.log_std.exp(), torch.randn_like(mean))


class Rollout:
    """Up to T steps of N envs. Row t holds an observation, the action taken on it, and what came of that action.

    The step after an episode's end only resets the env, and a step that a server's fault cut short has no outcome.
    Such rows are not `valid`, and nothing learns from them. Nor are those that an env did not reach.
    """

    def __init__(self, steps: int, agent: Agent, obs: Any, info: dict[str, Any]) -> None:
        obs = agent.reader.read(obs, info)
        shape = (steps, len(obs))
        self.obs = np.repeat(obs[None], steps + 1, axis=0)  # one more, to look ahead from the last row
        self.critic_inputs = np.repeat(critic_inputs(info, len(obs), agent.wiring)[None], steps + 1, axis=0)
        self.actions = np.zeros((*shape, agent.actions.size), np.float32)
        self.rewards = np.zeros(shape)
        self.terminated = np.zeros(shape, bool)
        self.valid = np.zeros(shape, bool)
        # These carry over from one rollout to the next.
        self.cursor = np.zeros(len(obs), np.int64)  # each env's next row
        self.ended = np.zeros(len(obs), bool) | info.get("waiting", False)
        self.running_return = np.zeros(len(obs))

    def restart(self) -> None:
        """Each env goes on from its last observation. An agent that waits for its turn keeps its action too."""
        for buffer in (self.obs, self.critic_inputs, self.actions):
            buffer[0] = buffer[self.cursor.clip(max=len(buffer) - 1), np.arange(len(self.cursor))]
        self.cursor[:] = self.valid[:] = False


@torch.inference_mode()
def collect(envs: SocketVectorEnv, agent: Agent, rollout: Rollout, episodes: Episodes, lockstep: bool) -> None:
    """Fill the rollout, acting for whichever envs are ready. Each gives at most T rows, so fast ones count no more."""
    rollout.restart()
    steps, num_envs = rollout.valid.shape
    device, cursor, ids = agent.log_std.device, rollout.cursor, envs.idle
    while True:
        ids = ids[cursor[ids] < steps]
        if len(ids):
            row = cursor[ids]
            actions = agent.sample(torch.from_numpy(rollout.obs[row, ids]).to(device))
            rollout.actions[row, ids] = actions.cpu().numpy()  # as sampled: only the env gets them scaled and clipped
            envs.send(agent.actions.for_env(agent.bounds(actions).cpu().numpy()), ids)

        # A moment's patience gathers more envs, and one large forward pass is cheaper than many small ones.
        if not envs.wait(num_envs, patience=None if lockstep else GATHER):
            return  # every env is full, or shares a world with one that is
        obs, rewards, terminated, truncated, info = envs.recv()
        ids = info["env_id"]
        row = cursor[ids]
        valid = ~(rollout.ended[ids] | info.get("fault", False))
        rollout.obs[row + 1, ids] = agent.reader.read(obs, info)
        rollout.critic_inputs[row + 1, ids] = critic_inputs(info, len(ids), agent.wiring)
        rollout.rewards[row, ids] = rewards
        rollout.terminated[row, ids] = terminated
        rollout.valid[row, ids] = valid
        rollout.ended[ids] = ended = terminated | truncated
        cursor[ids] = row + 1
        episodes.record(ids, rewards, valid, ended, info)


def scale_rewards(rollout: Rollout, normalizer: Normalizer, gamma: float) -> Tensor:
    """Standardise the discounted return through its rewards, so that neither their units nor their offset matter.

    Each step gives up the part of the mean return that does not pass on to the next state. That lowers every state's
    value by the mean, and changes no advantage.
    """
    returns = np.empty_like(rollout.rewards)
    for t, (reward, valid) in enumerate(zip(rollout.rewards, rollout.valid, strict=True)):
        returns[t] = rollout.running_return = (gamma * rollout.running_return + reward) * valid
    normalizer.update(normalizer.mean.new_tensor(returns[rollout.valid]))
    rewards, passed_on = map(normalizer.mean.new_tensor, (rollout.rewards, gamma * ~rollout.terminated))
    return (rewards - (1 - passed_on) * normalizer.mean) / normalizer.std


def gae(rewards: Tensor, values: Tensor, terminated: Tensor, valid: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Generalised advantage estimation. `values` has one row more than the others.

    An episode's true last observation sits in the invalid row that follows it. So after a time limit the critic's
    value of that observation stands in for the rest, after a termination nothing does, and either way the invalid
    row's advantage of zero keeps the next episode from leaking back.
    """
    surprises = rewards + gamma * ~terminated * values[1:] - values[:-1]
    advantages = torch.zeros_like(values)
    for t in reversed(range(len(rewards))):
        advantages[t] = valid[t] * (surprises[t] + gamma * gae_lambda * advantages[t + 1])
    return advantages[:-1]


def standardize(advantages: Tensor) -> Tensor:
    _, mean, var = moments(advantages)
    return (advantages - mean) / (var.sqrt() + 1e-8)


@torch.no_grad()
def prepare(agent: Agent, rollout: Rollout, args: Args) -> Batch:
    """Turn a rollout into training rows. The agent is still the one that acted, so it can say what it thought then."""
    arrays = rollout.obs, rollout.critic_inputs, rollout.actions, rollout.rewards, rollout.terminated, rollout.valid
    raw_obs, extra, actions, rewards, terminated, valid = (torch.from_numpy(a).to(agent.log_std.device) for a in arrays)
    if args.norm_reward:
        rewards = scale_rewards(rollout, agent.return_normalizer, args.gamma)
    # `absorb` standardises as the policy did when it acted, and only then updates the mean and the spread.
    obs = agent.obs_normalizer.absorb(raw_obs, raw_obs[:-1][valid]) if args.norm_obs else agent.obs_normalizer(raw_obs)
    critic_obs = torch.cat([obs, agent.critic_normalizer.absorb(extra, extra[:-1][valid])], dim=-1)
    values = agent.critic(critic_obs).squeeze(-1)
    advantages = gae(rewards.float(), values, terminated, valid, args.gamma, args.gae_lambda)[valid]
    obs, values, actions = obs[:-1][valid], values[:-1][valid], actions[valid]
    return {
        "obs": obs,
        "critic_obs": critic_obs[:-1][valid],
        "actions": actions,
        "log_probs": gaussian_log_prob(actions, agent.actor(obs), agent.log_std),
        "values": values,
        "returns": values + advantages,
        "advantages": standardize(advantages) if args.norm_adv else advantages,
    }


def clipped_surrogate(log_ratio: Tensor, advantages: Tensor, clip_coef: float) -> tuple[Tensor, Tensor, Tensor]:
    """PPO's policy loss, with an estimate of the KL divergence and the share of clipped rows.

    The ratio says how much likelier an action is now than when it was taken. The loss pays for raising it where the
    advantage is positive and lowering it where negative, but pays nothing more once it is ε away from 1.
    """
    ratio = log_ratio.exp()
    loss = -torch.min(ratio * advantages, ratio.clamp(1 - clip_coef, 1 + clip_coef) * advantages).mean()
    with torch.no_grad():
        change = ratio - 1
        return loss, (change - log_ratio).mean(), (change.abs() > clip_coef).float().mean()


def critic_loss(values: Tensor, batch: Batch, args: Args) -> Tensor:
    """The squared error. With clipping, a value that has moved far enough towards its return gains nothing more."""
    errors = (values - batch["returns"]).square()
    if args.clip_vloss:
        reach = args.vf_clip_coef or args.clip_coef
        clipped = batch["values"] + (values - batch["values"]).clamp(-reach, reach)
        errors = torch.max(errors, (clipped - batch["returns"]).square())
    return 0.5 * errors.mean()


def ppo_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss to minimise, and its parts for the log."""
    mean = agent.actor(batch["obs"])
    log_ratio = gaussian_log_prob(batch["actions"], mean, agent.log_std) - batch["log_probs"]
    policy_loss, approx_kl, clipfrac = clipped_surrogate(log_ratio, batch["advantages"], args.clip_coef)
    value_loss = critic_loss(agent.critic(batch["critic_obs"]).squeeze(-1), batch, args)
    entropy = gaussian_entropy(agent.log_std)
    # Far beyond a bound, all noise is clipped to one action, and only this can bring the mean back.
    bounds_loss = agent.bounds.excess(mean).square().sum(-1).mean()
    return policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy + args.bounds_coef * bounds_loss, {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "approx_kl": approx_kl,
        "old_approx_kl": -log_ratio.detach().mean(),
        "clipfrac": clipfrac,
    }


def update(agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, args: Args) -> dict[str, float]:
    """Take several passes of minibatch gradient steps over one batch. Return the last pass's mean statistics."""
    size = len(batch["returns"])
    num_minibatches = min(args.num_minibatches, ranks.most(size))  # the same on every rank, or they would hang
    if not num_minibatches:
        return {}
    parameters = list(agent.parameters())
    for _ in range(args.update_epochs):
        history = []
        for rows in torch.randperm(size, device=batch["returns"].device).tensor_split(num_minibatches):
            loss, parts = ppo_loss(agent, {name: column.index_select(0, rows) for name, column in batch.items()}, args)
            optimizer.zero_grad()
            loss.backward()
            ranks.average_gradients(parameters, weight=len(rows))
            parts["grad_norm"] = nn.utils.clip_grad_norm_(parameters, args.max_grad_norm, foreach=True)
            optimizer.step()
            history.append(ranks.mean(torch.stack(list(parts.values())).detach(), weight=len(rows)))
        # Statistics stay tensors until a pass is over: reading one would make a GPU wait.
        stats = dict(zip(parts, torch.stack(history).mean(0).tolist(), strict=True))
        if args.target_kl is not None and stats["approx_kl"] > args.target_kl:
            break
    unexplained, spread = moments(batch["returns"] - batch["values"])[2], moments(batch["returns"])[2]
    return stats | {"explained_variance": float(1 - unexplained / (spread + 1e-8))}


def set_learning_rate(optimizer: torch.optim.Optimizer, step: int, args: Args) -> float:
    """The annealed rate times the throttle. The optimiser keeps that, so a resumed run goes on where it stopped."""
    group, progress = optimizer.param_groups[0], step / args.total_timesteps if args.anneal_lr else 0.0
    annealed = (1 - progress) * args.learning_rate + progress * args.final_learning_rate
    throttle = group.setdefault("throttle", 0.02 if args.init_from else 1.0)  # trained weights need a gentle start
    group["lr"] = annealed * (throttle if args.desired_kl else 1.0)
    return group["lr"]


def steer(optimizer: torch.optim.Optimizer, kl: float, args: Args) -> None:
    """Set the throttle for the next update. KL grows as the square of a step's length. Brake fast, recover slowly."""
    if args.desired_kl and kl:
        group, change = optimizer.param_groups[0], math.sqrt(args.desired_kl / abs(kl))
        group["throttle"] = min(1.0, group.get("throttle", 1.0) * min(max(change, 0.25), 1.2))


@torch.no_grad()
def decay(actor: nn.Module, rate: float, args: Args) -> None:
    """Weights that the rewards do not keep up fade away, and with them the jitter that noisy gradients have left."""
    for parameter in actor.parameters():
        if parameter.ndim > 1:  # biases stay
            parameter.mul_(math.exp(-args.weight_decay * rate * args.update_epochs * args.num_minibatches))


@torch.no_grad()
def fade(log_std: Tensor, step: int, args: Args) -> None:
    """A policy is used without noise, so it must learn to do without. The fall grows as the cube of the progress."""
    end = min(step + args.num_envs * args.num_steps * ranks.size(), args.total_timesteps)
    log_std -= args.noise_fade * (end**3 - step**3) / args.total_timesteps**3


def entropy_scale(step: int, args: Args) -> float:
    """The factor on the entropy bonus, which moves from 1 to `final_ent_scale` over the run."""
    return 1 + (args.final_ent_scale - 1) * step / args.total_timesteps


def main(args: Args) -> Result:
    # `Run` holds all that is not learning: servers, seeds, the run folder, logs, evaluation and signals.
    with Run(args) as run:
        envs = run.envs
        agent = Agent(envs.single_observation_space, envs.single_action_space, envs.description, args).to(run.device)
        optimizer = OPTIMIZERS[args.optimizer](agent.parameters(), args.learning_rate)
        obs, info = run.begin(agent, optimizer)  # loads --resume or --init-from
        rollout = Rollout(args.num_steps, agent, obs, info)

        while run.unfinished():
            with run.collecting():
                collect(envs, agent, rollout, run.episodes, args.lockstep)
            with run.updating():
                rate = set_learning_rate(optimizer, run.step, args)
                ent_coef = args.ent_coef * entropy_scale(run.step, args)
                batch = prepare(agent, rollout, args)
                stats = update(agent, optimizer, batch, replace(args, ent_coef=ent_coef))
                decay(agent.actor, rate, args)
                fade(agent.log_std, run.step, args)
                steer(optimizer, stats.get("approx_kl", 0.0), args)
            scalars = {f"losses/{name}": value for name, value in stats.items()} | {"charts/learning_rate": rate}
            run.report(scalars, batch)
    return run.result


if __name__ == "__main__":
    launch(Args, main)
