"""Proximal Policy Optimization for discrete, mixed and multi-objective policies, in one file.

It reads like ppo_continuous.py, and the functions that both files have under one name are identical where they can
be. This file adds:

- actions made of discrete choices and continuous values, each kind with a clipped surrogate of its own;
- masks of legal options, and images among the observations;
- one `Expert`, an actor with its critic, for each objective that the env can make active.
"""

import math
from collections.abc import Callable, Sequence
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
from ppomux.algos.support.pictures import Pictures
from ppomux.algos.support.run import Result, Run
from ppomux.algos.support.spaces import HybridInputs, critic_inputs, round_result
from ppomux.algos.support.wiring import Wiring
from ppomux.envs import PpomuxError, SocketVectorEnv

Batch = dict[str, Tensor]  # one row per transition
GATHER = 0.002  # seconds that ready envs wait for others to join their batch


@dataclass
class Args(RunArgs):
    """Train a policy for discrete or mixed actions with PPO. The defaults shown are those of the chosen --env-id."""

    algorithm: ClassVar[str] = "ppo_hybrid"

    # --- rollout
    env_id: str = "Arena-v0"
    """any Gymnasium env, as Name-v0 or module:Name-v0"""
    total_timesteps: Count = 500_000
    """env steps to train for, over all envs"""
    num_envs: Count = 16
    """envs that run side by side (per rank under torchrun)"""
    num_steps: Count = 128
    """steps that each env gives to a rollout"""
    lockstep: bool = False
    """wait for all envs at every step: slower, but one seed then gives the same weights every time"""

    # --- network
    hidden: tuple[Count, ...] = (64, 64)
    """the layer widths of the actor, and of the critic"""
    critic_norm: bool = True
    """standardise the critic's layers, which keeps it able to follow a policy that goes on changing"""
    init_log_std: Finite = -0.5
    """the log of the continuous actions' noise at the start"""
    noise_fade: NonNegative = 0.0
    """lower the log of that noise by this much in all, most of it late in the run"""
    norm_obs: bool = True
    """standardise observations by their running mean and variance"""
    scale_actions: bool = True
    """map the policy's -1 to 1 onto the action's bounds"""

    # --- advantage
    gamma: Fraction = 0.99
    """the discount factor γ"""
    gae_lambda: Fraction = 0.95
    """λ of generalised advantage estimation: 0 trusts the critic, 1 trusts the rewards"""
    norm_reward: bool = True
    """scale rewards so that discounted returns have unit variance"""
    norm_adv: bool = True
    """standardise each rollout's advantages"""
    spread_result: bool = False
    """share a won round's info["result_reward"] among its steps, in proportion to their info["time_left"]"""

    # --- loss
    clip_coef: Positive = 0.2
    """ε: how far an action's probability ratio may leave 1 and still pay off"""
    clip_vloss: bool = True
    """likewise stop rewarding the critic for moving far from its old values"""
    vf_clip_coef: Positive | None = None
    """how far those may move, in the units of the scaled rewards (if None: --clip-coef)"""
    policy_coef: tuple[NonNegative, ...] = (1.0,)
    """the weight of the policy losses: one value, or one per objective"""
    vf_coef: tuple[NonNegative, ...] = (0.5,)
    """the weight of the value loss: one value, or one per objective"""
    ent_coef: tuple[Finite, ...] = (0.01,)
    """the weight of the entropy bonus: one value, or one per objective"""
    final_ent_scale: Finite = 1.0
    """that weight moves linearly to this multiple of itself. Below 0, it ends by driving the noise down"""
    bounds_coef: NonNegative = 0.01
    """the weight of the loss that pulls the mean action back inside its bounds"""

    # --- update
    update_epochs: Count = 4
    """passes over a rollout"""
    num_minibatches: Minibatches = 4
    """gradient steps per pass over a rollout"""
    optimizer: Literal["soap", "adam"] = "adam"
    """SOAP is Adam with a layer's inputs and outputs decorrelated: a step costs more, and learns more"""
    learning_rate: NonNegative = 1e-3
    """the step size at the start, and the most that it gets"""
    anneal_lr: bool = True
    """lower the learning rate linearly over the run"""
    final_learning_rate: NonNegative = 0.0
    """where the annealing ends"""
    desired_kl: Positive | None = 0.04
    """hold the learning rate back while an update changes the policy by more than this KL divergence"""
    target_kl: Positive | None = None
    """end an update after a pass whose mean KL divergence is above this"""
    max_grad_norm: Positive = 0.5
    """longer gradients are scaled down to this length"""
    weight_decay: NonNegative = 0.0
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


class ImageEncoder(nn.Module):
    """Two strided convolutions and a linear layer. Images stay bytes until they get here."""

    FEATURES = 128

    def __init__(self, pictures: Pictures) -> None:
        super().__init__()
        self.padding = pictures.padding  # up to whole patches, or the last rows and columns would be left out
        self.pixel_normalizer = Normalizer(pictures.low, pictures.range)  # a mean and a spread for each channel
        convolutions = nn.Sequential(
            nn.Conv2d(pictures.shape[0], 16, pictures.patch, stride=pictures.patch),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.ReLU(),
        )
        size = convolutions(nn.functional.pad(torch.zeros(1, *pictures.shape), self.padding)).numel()
        self.layers = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(size, self.FEATURES), nn.ELU())
        for layer in self.layers:
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight, math.sqrt(2))
                nn.init.zeros_(layer.bias)

    def forward(self, image: Tensor) -> Tensor:
        mean, std = self.pixel_normalizer.mean.float(), self.pixel_normalizer.std.float()
        scaled = image.to(torch.float32, copy=True).sub_(mean).div_(std)  # in place, as it is large
        return self.layers(nn.functional.pad(scaled, self.padding) if any(self.padding) else scaled)

    def measure(self, images: Tensor) -> None:
        self.pixel_normalizer.update(images.movedim(1, -1).reshape(-1, images.shape[1], 1, 1))


class Expert(nn.Module):
    """One objective's actor and critic. They share only the image encoder, which is the costly part."""

    slots: Tensor
    exists: Tensor
    starts: Tensor

    def __init__(self, inputs: HybridInputs, actions: ActionLayout, wiring: Wiring, args: Args) -> None:
        super().__init__()
        self.bounds = Bounds(actions, wiring)
        self.num_options, self.num_choices = sum(actions.options), len(actions.options)
        self.obs_normalizer = Normalizer(*inputs.vector_guess, clip=wiring.clip_observations)
        self.critic_normalizer = Normalizer(np.zeros(wiring.critic_inputs))
        self.encoder = ImageEncoder(inputs.pictures) if inputs.image_shape[0] else None
        features = inputs.vector_size + (ImageEncoder.FEATURES if self.encoder else 0)
        self.actor = mlp(features, args.hidden, self.num_options + len(actions.low), last_gain=0.01)
        # Until a sparse reward first comes, the policy follows the critic's errors. This critic starts flat, and its
        # standardised layers keep it from taking unknown states for worse than known ones, which would end exploring.
        self.critic = mlp(features + wiring.critic_inputs, args.hidden, 1, last_gain=0.01, norm=args.critic_norm)
        self.log_std = nn.Parameter(torch.full((len(actions.low),), float(args.init_log_std)))
        # Choices differ in their number of options. Padding them to a [choice, option] table handles all at once.
        counts = torch.tensor(actions.options, dtype=torch.int64)[:, None]
        option = torch.arange(max(actions.options, default=1))
        self.register_buffer("exists", option < counts, persistent=False)
        self.register_buffer("slots", (counts.cumsum(0) - counts + option) * self.exists, persistent=False)
        self.register_buffer("starts", torch.tensor(actions.starts, dtype=torch.float32), persistent=False)

    def features(self, obs: Tensor, image: Tensor) -> Tensor:
        """`obs` is already normalised."""
        return torch.cat([obs, self.encoder(image)], dim=1) if self.encoder else obs

    def value(self, features: Tensor, critic_inputs: Tensor) -> Tensor:
        """`critic_inputs` are already normalised."""
        return self.critic(torch.cat([features, critic_inputs], dim=1)).squeeze(-1)

    def policy(self, features: Tensor, action_mask: Tensor) -> tuple[Tensor, Tensor]:
        """The options' log-probabilities, [row, choice, option], and the means of the continuous values."""
        outputs = self.actor(features)
        logits = outputs[:, : self.num_options].masked_fill(~action_mask, -1e8)[:, self.slots]
        return logits.masked_fill(~self.exists, -1e9).log_softmax(-1), outputs[:, self.num_options :]

    def act(self, obs: Tensor, image: Tensor, action_mask: Tensor, noisy: bool) -> Tensor:
        scores, values = self.policy(self.features(self.obs_normalizer(obs), image), action_mask)
        if noisy:  # the largest log-probability plus Gumbel noise is a sample of the categorical distribution
            scores = scores - torch.empty_like(scores).exponential_().clamp(min=1e-20).log()
            values = torch.addcmul(values, self.log_std.exp(), torch.randn_like(values))
        return torch.cat([scores.argmax(-1) + self.starts, values], dim=1)

    def judge(self, features: Tensor, action_mask: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The log-probabilities of the actions' discrete and continuous parts, the former's entropy, and the means."""
        log_probs, means = self.policy(features, action_mask)
        chosen = (actions[:, : self.num_choices] - self.starts).long()
        discrete = log_probs.gather(2, chosen[..., None]).sum((1, 2))
        continuous = gaussian_log_prob(actions[:, self.num_choices :], means, self.log_std)
        return discrete, continuous, -(log_probs.exp() * log_probs).sum((1, 2)), means


class Agent(nn.Module):
    """An expert for each objective. The one whose objective is active acts."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space, description: dict, args: Args) -> None:
        super().__init__()
        self.objectives: list[str] = description.get("objectives") or ["only"]
        self.wiring = Wiring.of(description, scale_actions=args.scale_actions, clip_observations=args.norm_obs)
        self.actions = ActionLayout(action_space)
        self.bounds = Bounds(self.actions, self.wiring)  # from the actor's −1 to 1 onto the env's own range
        self.reader = HybridInputs(observation_space, self.actions, len(self.objectives), self.wiring, np.float64)
        self.experts = [Expert(self.reader, self.actions, self.wiring, args) for _ in self.objectives]
        for number, expert in enumerate(self.experts):
            self.add_module(f"expert{number}", expert)
        self.return_normalizer = Normalizer()

    def inputs(self, observations: Any, info: dict[str, Any]) -> dict[str, np.ndarray]:
        """The arguments of `forward`, from what an env returned."""
        return self.reader.read(observations, info)

    def training_inputs(self, observations: Any, info: dict[str, Any]) -> dict[str, np.ndarray]:
        inputs = self.inputs(observations, info)
        return inputs | {"critic_inputs": critic_inputs(info, len(inputs["obs"]), self.wiring)}

    def forward(
        self, obs: Tensor, image: Tensor, action_mask: Tensor, objective: Tensor, noisy: bool = False
    ) -> Tensor:
        """The policy as it is evaluated and exported. It asks every expert, since a graph cannot branch on its data."""
        actions = self.experts[0].act(obs, image, action_mask, noisy)
        for number, expert in enumerate(self.experts[1:], start=1):
            actions = torch.where(objective[:, None] == number, expert.act(obs, image, action_mask, noisy), actions)
        return self.bounds(actions)

    def sample(self, inputs: Batch) -> Tensor:
        return self.by_objective(inputs, lambda expert, x: expert.act(x["obs"], x["image"], x["action_mask"], True))

    def values(self, inputs: Batch) -> Tensor:
        """The inputs' vectors are already normalised."""
        return self.by_objective(inputs, lambda e, x: e.value(e.features(x["obs"], x["image"]), x["critic_inputs"]))

    def by_objective(self, inputs: Batch, function: Callable[[Expert, Batch], Tensor]) -> Tensor:
        """Apply a function to each expert and its own rows, and return the results in the order of the rows."""
        if len(self.experts) == 1:
            return function(self.experts[0], inputs)
        groups = [(inputs["objective"] == number).nonzero()[:, 0] for number in range(len(self.experts))]
        results = [function(expert, select(inputs, rows)) for expert, rows in zip(self.experts, groups, strict=True)]
        return torch.cat(results)[torch.cat(groups).argsort()]


def select(batch: Batch, rows: Tensor) -> Batch:
    return {name: column.index_select(0, rows) for name, column in batch.items()}


def chunks(rows: Tensor) -> tuple[Tensor, ...]:
    """A few rows at a time. A whole rollout of pictures, as floats, would take many times the buffer's memory."""
    return rows.split(128)


class RowView:
    """Some rows of a column, in place of a copy of them. A rollout's pictures are too large to hold twice."""

    def __init__(self, column: Tensor, rows: Tensor) -> None:
        self.column, self.rows = column, rows

    def index_select(self, dim: int, rows: Tensor) -> Tensor:
        return self.column.index_select(dim, self.rows[rows])


class Rollout:
    """Up to T steps of N envs. Row t holds the agent's inputs, the action taken on them, and what came of that action.

    The step after an episode's end only resets the env, and a step that a server's fault cut short has no outcome.
    Such rows are not `valid`, and nothing learns from them. Nor are those that an env did not reach.
    """

    def __init__(self, steps: int, first_inputs: dict[str, np.ndarray], action_size: int, waiting: Any = False) -> None:
        shape = (steps, len(first_inputs["obs"]))
        self.inputs = {name: np.repeat(rows[None], steps + 1, axis=0) for name, rows in first_inputs.items()}
        self.actions = np.zeros((*shape, action_size), np.float32)
        self.rewards, self.result_reward, self.time_left = np.zeros((3, *shape))
        self.terminated, self.valid = np.zeros((2, *shape), bool)
        # These carry over from one rollout to the next.
        self.cursor = np.zeros(shape[1], np.int64)  # each env's next row
        self.ended = np.zeros(shape[1], bool) | waiting
        self.running_return = np.zeros(shape[1])

    def restart(self) -> None:
        """Each env goes on from its last observation. An agent that waits for its turn keeps its action too."""
        for buffer in (*self.inputs.values(), self.actions):
            buffer[0] = buffer[self.cursor.clip(max=len(buffer) - 1), np.arange(len(self.cursor))]
        self.cursor[:] = self.valid[:] = False


@torch.inference_mode()
def collect(envs: SocketVectorEnv, agent: Agent, rollout: Rollout, episodes: Episodes, args: Args) -> None:
    """Fill the rollout, acting for whichever envs are ready. Each gives at most T rows, so fast ones count no more."""
    rollout.restart()
    steps, num_envs = rollout.valid.shape
    device, cursor, ids = agent.bounds.low.device, rollout.cursor, envs.idle
    while True:
        ids = ids[cursor[ids] < steps]
        if len(ids):
            row = cursor[ids]
            inputs = {name: torch.from_numpy(buffer[row, ids]).to(device) for name, buffer in rollout.inputs.items()}
            actions = agent.sample(inputs)
            rollout.actions[row, ids] = actions.cpu().numpy()  # as sampled: only the env gets them scaled and clipped
            envs.send(agent.actions.for_env(agent.bounds(actions).cpu().numpy()), ids)

        if not envs.wait(num_envs, patience=None if args.lockstep else GATHER):
            return  # every env is full, or shares a world with one that is
        obs, rewards, terminated, truncated, info = envs.recv()
        ids = info["env_id"]
        row = cursor[ids]
        for name, rows in agent.training_inputs(obs, info).items():
            rollout.inputs[name][row + 1, ids] = rows
        rollout.rewards[row, ids] = rewards
        rollout.terminated[row, ids] = terminated
        rollout.valid[row, ids] = valid = ~(rollout.ended[ids] | info.get("fault", False))
        if args.spread_result:
            rollout.result_reward[row, ids], rollout.time_left[row, ids] = round_result(info, valid, terminated)
        rollout.ended[ids] = ended = terminated | truncated
        cursor[ids] = row + 1
        episodes.record(ids, rewards, valid, ended, info)


def spread_results(rollout: Rollout) -> None:
    """Move each won round's result reward from its last step to all its steps, in proportion to the time then left.

    The round's total stays the same. Steps that fell in an earlier rollout have been learned from, and get no share.
    """
    for last, env in np.argwhere(rollout.result_reward * rollout.valid):
        first = 1 + np.flatnonzero(~rollout.valid[:last, env]).max(initial=-1)
        time_left, result = rollout.time_left[first : last + 1, env], rollout.result_reward[last, env]
        if time_left.sum() > 0:
            rollout.rewards[last, env] -= result
            rollout.rewards[first : last + 1, env] += result * time_left / time_left.sum()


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
def prepare(agent: Agent, rollout: Rollout, args: Args) -> list[Batch]:
    """Turn a rollout into training rows for each expert. An objective that never came up gets none."""
    if args.spread_result:
        spread_results(rollout)
    device = agent.bounds.low.device
    actions, rewards, terminated, valid = (
        torch.from_numpy(array).to(device)
        for array in (rollout.actions, rollout.rewards, rollout.terminated, rollout.valid)
    )
    if args.norm_reward:
        rewards = scale_rewards(rollout, agent.return_normalizer, args.gamma)
    inputs = {name: torch.from_numpy(buffer).to(device).flatten(0, 1) for name, buffer in rollout.inputs.items()}
    every_row = torch.arange(len(inputs["obs"]), device=device)
    learned = nn.functional.pad(valid, (0, 0, 0, 1)).flatten()  # the last inputs are there only to look ahead
    raw_obs, extra = inputs["obs"], inputs["critic_inputs"]
    inputs["obs"], inputs["critic_inputs"] = (torch.empty_like(x, dtype=torch.float32) for x in (raw_obs, extra))
    for number, expert in enumerate(agent.experts):  # each standardises its own rows
        its, scale = inputs["objective"] == number, expert.obs_normalizer
        inputs["obs"][its] = (
            scale.absorb(raw_obs[its], raw_obs[its & learned]) if args.norm_obs else scale(raw_obs[its])
        )
        inputs["critic_inputs"][its] = expert.critic_normalizer.absorb(extra[its], extra[its & learned])
        if expert.encoder and args.norm_obs and agent.wiring.measured_pictures:
            rows = every_row[its & learned]
            expert.encoder.measure(inputs["image"][rows[:: 1 + len(rows) // 32]])  # a few have pixels enough
    # Where the objective changes within an episode, one critic's value follows on from the other's.
    values = torch.cat([agent.values(select(inputs, rows)) for rows in chunks(every_row)]).view(-1, valid.shape[1])
    advantages = gae(rewards.float(), values, terminated, valid, args.gamma, args.gae_lambda)
    images = inputs.pop("image")
    columns = inputs | {
        "actions": actions.flatten(0, 1),
        "values": values.flatten(),
        "advantages": advantages.flatten(),
    }

    batches = []
    for number, expert in enumerate(agent.experts):
        its_rows = every_row[learned & (inputs["objective"] == number)]
        batch: dict[str, Any] = select(columns, its_rows) | {"image": RowView(images, its_rows)}
        parts = (select(batch, rows) for rows in chunks(every_row[: len(its_rows)]))
        judged = [expert.judge(expert.features(x["obs"], x["image"]), x["action_mask"], x["actions"]) for x in parts]
        # These two are the log-probabilities of the actions when they were taken.
        batch["discrete"], batch["continuous"] = (torch.cat([part[n] for part in judged]) for n in (0, 1))
        batch["returns"] = batch["values"] + batch["advantages"]
        if args.norm_adv:
            batch["advantages"] = standardize(batch["advantages"])
        batches.append(batch)
    return batches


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


def ppo_loss(agent: Expert, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """One expert's loss, and its parts for the log. Each kind of action is clipped on its own."""
    features = agent.features(batch["obs"], batch["image"])
    discrete, continuous, discrete_entropy, means = agent.judge(features, batch["action_mask"], batch["actions"])
    kinds = {}
    if agent.num_choices:
        kinds["discrete"] = discrete, discrete_entropy.mean()
    if len(agent.log_std):
        kinds["continuous"] = continuous, gaussian_entropy(agent.log_std)
    parts = {"value_loss": critic_loss(agent.value(features, batch["critic_inputs"]), batch, args)}
    for kind, (log_probs, entropy) in kinds.items():
        log_ratio = log_probs - batch[kind]
        loss, approx_kl, clipfrac = clipped_surrogate(log_ratio, batch["advantages"], args.clip_coef)
        parts |= {f"{kind}_policy_loss": loss, f"{kind}_entropy": entropy, f"{kind}_clipfrac": clipfrac}
        shares = {"policy_loss": loss, "entropy": entropy, "approx_kl": approx_kl, "clipfrac": clipfrac / len(kinds)}
        for name, share in (shares | {"old_approx_kl": -log_ratio.detach().mean()}).items():
            parts[name] = parts[name] + share if name in parts else share
    (policy_coef,), (vf_coef,), (ent_coef,) = args.policy_coef, args.vf_coef, args.ent_coef
    # Far beyond a bound, all noise is clipped to one action, and only this can bring the mean back.
    actor_loss = parts["policy_loss"] + args.bounds_coef * agent.bounds.excess(means).square().sum(-1).mean()
    return policy_coef * actor_loss + vf_coef * parts["value_loss"] - ent_coef * parts["entropy"], parts


def args_by_objective(args: Args, count: int) -> list[Args]:
    """A copy of the flags for each objective, with only that objective's coefficients."""
    columns: dict[str, Any] = {name: getattr(args, name) for name in ("policy_coef", "vf_coef", "ent_coef")}
    for name, values in columns.items():
        if len(values) not in (1, count):
            flag = name.replace("_", "-")
            raise PpomuxError(f"--{flag} has {len(values)} values, but the env has {count} objective(s)")
    chosen: list[dict[str, Any]] = [{name: (v[n % len(v)],) for name, v in columns.items()} for n in range(count)]
    return [replace(args, **coefficients) for coefficients in chosen]


def update(agent: Expert, optimizer: torch.optim.Optimizer, batch: Batch, args: Args) -> dict[str, float]:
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


def update_expert(
    expert: Expert, optimizer: torch.optim.Optimizer, batch: Batch, step: int, args: Args
) -> dict[str, float]:
    """An expert with fewer rows takes fewer minibatches, not smaller ones."""
    minibatches = ranks.most(math.ceil(len(batch["returns"]) * args.num_minibatches / (args.num_envs * args.num_steps)))
    args = replace(args, num_minibatches=minibatches, ent_coef=(args.ent_coef[0] * entropy_scale(step, args),))
    stats = update(expert, optimizer, batch, args)
    decay(nn.ModuleList(filter(None, [expert.encoder, expert.actor])), optimizer.param_groups[0]["lr"], args)
    fade(expert.log_std, step, args)
    return stats


def main(args: Args) -> Result:
    # `Run` holds all that is not learning: servers, seeds, the run folder, logs, evaluation and signals.
    with Run(args) as run:
        envs = run.envs
        agent = Agent(envs.single_observation_space, envs.single_action_space, envs.description, args).to(run.device)
        settings = args_by_objective(args, len(agent.experts))
        # Parameters without a gradient are skipped, so one expert's update leaves the others exactly as they are.
        optimizer = OPTIMIZERS[args.optimizer](agent.parameters(), args.learning_rate)
        obs, info = run.begin(agent, optimizer)  # loads --resume or --init-from
        rollout = Rollout(
            args.num_steps, agent.training_inputs(obs, info), agent.actions.size, info.get("waiting", False)
        )

        while run.unfinished():
            with run.collecting():
                collect(envs, agent, rollout, run.episodes, args)
            with run.updating():
                scalars = {"charts/learning_rate": set_learning_rate(optimizer, run.step, args)}
                batches = prepare(agent, rollout, args)
                work = zip(agent.objectives, agent.experts, batches, settings, strict=True)
                stats = {
                    name: update_expert(expert, optimizer, batch, run.step, own) for name, expert, batch, own in work
                }
                steer(optimizer, max(own.get("approx_kl", 0.0) for own in stats.values()), args)
            for tag in set().union(*stats.values()):  # the mean over the objectives, and each one's own
                values = {name: own[tag] for name, own in stats.items() if own}
                scalars[f"losses/{tag}"] = sum(values.values()) / len(values)
                scalars |= {f"losses/{name}/{tag}": value for name, value in values.items() if len(stats) > 1}
            run.report(scalars, {name: torch.cat([b[name] for b in batches]) for name in ("actions", "advantages")})
    return run.result


if __name__ == "__main__":
    launch(Args, main)
