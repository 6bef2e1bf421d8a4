"""Proximal Policy Optimization with memory, for envs whose observation does not tell all, in one file.

It reads like ppo_continuous.py, and the functions that both files have under one name are identical where they can
be. This file adds:

- an LSTM in the actor and another in the critic, whose states follow each env and are cleared between episodes;
- training on short sequences in place of single rows, each begun from the state that the rollout had there;
- discrete actions, with masks, beside continuous ones.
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
from ppomux.algos.support.spaces import FlatInputs, action_mask, critic_inputs
from ppomux.algos.support.wiring import Wiring
from ppomux.envs import SocketVectorEnv

Batch = dict[str, Tensor]  # one row per sequence, with a column per step
GATHER = 0.002  # seconds that ready envs wait for others to join their batch


@dataclass
class Args(RunArgs):
    """Train a policy with memory, by PPO. The defaults shown are those of the chosen --env-id."""

    algorithm: ClassVar[str] = "ppo_recurrent"

    # --- rollout
    env_id: str = "CartPole-v1"
    """a robot task or any Gymnasium env, as Name-v0 or module:Name-v0"""
    total_timesteps: Count = 500_000
    """env steps to train for, over all envs"""
    num_envs: Count = 16
    """envs that run side by side (per rank under torchrun)"""
    num_steps: Count = 64
    """steps that each env gives to a rollout"""
    lockstep: bool = False
    """wait for all envs at every step: slower, but one seed then gives the same weights every time"""

    # --- network
    hidden: tuple[Count, ...] = (64,)
    """the layer widths after the LSTM, in the actor and in the critic"""
    memory: Count = 64
    """the width of the LSTM, in the actor and in the critic"""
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
    gamma: Fraction = 0.985
    """the discount factor γ"""
    gae_lambda: Fraction = 0.9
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
    ent_coef: Finite = 0.0
    """the weight of the entropy bonus"""
    final_ent_scale: Finite = 1.0
    """that weight moves linearly to this multiple of itself. Below 0, it ends by driving the noise down"""
    bounds_coef: NonNegative = 0.01
    """the weight of the loss that pulls the mean action back inside its bounds"""

    # --- update
    update_epochs: Count = 5
    """passes over a rollout"""
    num_minibatches: Minibatches = 4
    """gradient steps per pass over a rollout"""
    sequence_length: Count = 16
    """how many steps back a gradient reaches; the memory itself lasts the whole episode"""
    optimizer: Literal["soap", "adam"] = "soap"
    """SOAP is Adam with a layer's inputs and outputs decorrelated: a step costs more, and learns more"""
    learning_rate: NonNegative = 2e-3
    """the step size at the start, and the most that it gets"""
    anneal_lr: bool = True
    """lower the learning rate linearly over the run"""
    final_learning_rate: NonNegative = 0.0
    """where the annealing ends"""
    desired_kl: Positive | None = 0.03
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


class Network(nn.Module):
    """An LSTM, then layers that see both its output and the input. A state is the LSTM's two vectors side by side."""

    def __init__(self, inputs: int, outputs: int, args: Args, last_gain: float, norm: bool = False) -> None:
        super().__init__()
        self.lstm = nn.LSTM(inputs, args.memory, batch_first=True)
        self.head = mlp(inputs + 2 * args.memory, args.hidden, outputs, last_gain, norm)
        for parameter in self.lstm.parameters():
            nn.init.orthogonal_(parameter) if parameter.ndim > 1 else nn.init.zeros_(parameter)
        # Orthogonal weights would spread a few inputs so thinly over all the gates that the memory starts nearly blank.
        nn.init.normal_(self.lstm.get_parameter("weight_ih_l0"), std=inputs**-0.5)

    def forward(self, sequences: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """From [sequence, step, inputs] and the state before them, to the outputs and the state after them."""
        hidden, cell = state[None].chunk(2, dim=-1)
        recalled, after = self.lstm(sequences, (hidden.contiguous(), cell.contiguous()))
        before = torch.cat([hidden[0, :, None], recalled[:, :-1]], dim=1)
        return self.read_out(sequences, recalled, before), torch.cat(after, dim=-1)[0]

    def step(self, rows: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """`forward` for one step. Exports run it, and older torch releases export a cell but not a whole LSTM."""
        before, cell = state.chunk(2, dim=-1)
        recalled, cell = torch.lstm_cell(rows, (before, cell), *self.lstm.parameters())
        return self.read_out(rows, recalled, before), torch.cat([recalled, cell], dim=-1)

    def read_out(self, inputs: Tensor, recalled: Tensor, before: Tensor) -> Tensor:
        # Speeds are what observations lack most often. They show only in the memory's change, which is small.
        return self.head(torch.cat([inputs, recalled, 10 * (recalled - before)], dim=-1))

    def along(self, sequences: Tensor, state: Tensor, real: Tensor) -> Tensor:
        """The outputs for padded sequences. Short ones run apart from long ones, or most work would go into padding."""
        quarter = real.shape[1] // 4
        if quarter < 8 or real[:, quarter].all():
            return self(sequences, state)[0]
        long = real[:, quarter]
        short = self.along(sequences[~long, :quarter], state[~long], real[~long, :quarter])
        outputs = short.new_zeros(*real.shape, short.shape[2])
        outputs[~long, :quarter], outputs[long] = short, self(sequences[long], state[long])[0]
        return outputs


class Agent(nn.Module):
    """The actor gives logits for each discrete choice, then the means of the continuous values."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space, description: dict, args: Args) -> None:
        super().__init__()
        self.wiring = Wiring.of(description, scale_actions=args.scale_actions, clip_observations=args.norm_obs)
        self.reader = FlatInputs(observation_space, self.wiring)
        self.actions = ActionLayout(action_space)
        self.bounds = Bounds(self.actions, self.wiring)  # from the actor's −1 to 1 onto the env's own range
        self.obs_normalizer = Normalizer(*self.reader.first_guess, clip=self.wiring.clip_observations)
        self.critic_normalizer = Normalizer(np.zeros(self.wiring.critic_inputs))
        self.return_normalizer = Normalizer()
        obs_size, self.num_options = len(self.obs_normalizer.mean), sum(self.actions.options)
        self.actor = Network(obs_size, self.num_options + len(self.actions.low), args, last_gain=0.01)
        # A critic that starts flat does not lead the policy astray before a sparse reward first comes.
        self.critic = Network(obs_size + self.wiring.critic_inputs, 1, args, last_gain=0.01, norm=args.critic_norm)
        self.log_std = nn.Parameter(torch.full((len(self.actions.low),), float(args.init_log_std)))

    def inputs(self, observations: Any, info: dict[str, Any]) -> dict[str, np.ndarray]:
        """The arguments of `forward` besides the state, from what an env returned."""
        obs = self.reader.read(observations, info)
        return {"obs": obs, "action_mask": action_mask(info, len(obs), self.actions)}

    def training_inputs(self, observations: Any, info: dict[str, Any]) -> dict[str, np.ndarray]:
        inputs = self.inputs(observations, info)
        return inputs | {"critic_inputs": critic_inputs(info, len(inputs["obs"]), self.wiring)}

    def initial_state(self, count: int) -> Tensor:
        return self.log_std.new_zeros(count, 2 * self.actor.lstm.hidden_size)

    def forward(self, obs: Tensor, action_mask: Tensor, state: Tensor, noisy: bool = False) -> tuple[Tensor, Tensor]:
        """The policy from raw observations to legal actions: what is evaluated and exported."""
        actions, state = self.act(obs, action_mask, state, noisy)
        return self.bounds(actions), state

    def act(self, obs: Tensor, action_mask: Tensor, state: Tensor, noisy: bool) -> tuple[Tensor, Tensor]:
        outputs, state = self.actor.step(self.obs_normalizer(obs), state)
        choices, values = self.policy(outputs, action_mask)
        if noisy:  # the largest log-probability plus Gumbel noise is a sample of the categorical distribution
            choices = [scores - torch.empty_like(scores).exponential_().clamp(min=1e-20).log() for scores in choices]
            values = torch.addcmul(values, self.log_std.exp(), torch.randn_like(values))
        chosen = [scores.argmax(1, True) + start for scores, start in zip(choices, self.actions.starts, strict=True)]
        return torch.cat([*(column.float() for column in chosen), values], dim=1), state

    def policy(self, outputs: Tensor, action_mask: Tensor) -> tuple[list[Tensor], Tensor]:
        """Each choice's log-probabilities, and the means of the continuous values."""
        logits = outputs[:, : self.num_options].masked_fill(~action_mask, -1e8)
        choices = logits.split(self.actions.options, dim=1) if self.num_options else ()
        return [scores.log_softmax(1) for scores in choices], outputs[:, self.num_options :]

    def judge(self, outputs: Tensor, action_mask: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The actions' log-probabilities, and the mean entropy."""
        choices, means = self.policy(outputs, action_mask)
        log_probs = gaussian_log_prob(actions[:, len(choices) :], means, self.log_std)
        entropy = gaussian_entropy(self.log_std)
        for number, (scores, start) in enumerate(zip(choices, self.actions.starts, strict=True)):
            log_probs = log_probs + scores.gather(1, actions[:, number, None].long() - start)[:, 0]
            entropy = entropy - (scores.exp() * scores).sum(1).mean()
        return log_probs, entropy


class Rollout:
    """Up to T steps of N envs. Row t holds the agent's inputs and state, the action taken, and what came of it.

    The step after an episode's end only resets the env, and a step that a server's fault cut short has no outcome.
    Such rows are not `valid`: nothing learns from them, and the row after one starts with an empty memory.
    The rows that an env did not reach are not valid either.
    """

    def __init__(self, steps: int, agent: Agent, obs: Any, info: dict[str, Any]) -> None:
        first = agent.training_inputs(obs, info)
        shape = (steps, len(first["obs"]))
        first["state"] = agent.initial_state(shape[1]).cpu().numpy()
        self.inputs = {name: np.repeat(rows[None], steps + 1, axis=0) for name, rows in first.items()}
        self.actions = np.zeros((*shape, agent.actions.size), np.float32)
        self.rewards = np.zeros(shape)
        self.terminated, self.valid = np.zeros((2, *shape), bool)
        # These carry over from one rollout to the next.
        self.cursor = np.zeros(shape[1], np.int64)  # each env's next row
        self.ended = np.zeros(shape[1], bool) | info.get("waiting", False)
        self.memory = first["state"]  # the actor's, after its last action
        self.running_return = np.zeros(shape[1])
        self.critic_state = agent.initial_state(shape[1])

    def restart(self) -> None:
        """Each env goes on from its last observation. An agent that waits for its turn keeps its action too."""
        for buffer in (*self.inputs.values(), self.actions):
            buffer[0] = buffer[self.cursor.clip(max=len(buffer) - 1), np.arange(len(self.cursor))]
        self.cursor[:] = self.valid[:] = False


@torch.inference_mode()
def collect(envs: SocketVectorEnv, agent: Agent, rollout: Rollout, episodes: Episodes, lockstep: bool) -> None:
    """Fill the rollout, acting for whichever envs are ready. Each gives at most T rows, so fast ones count no more."""
    rollout.restart()
    steps, num_envs = rollout.valid.shape
    device, inputs, cursor, ids = agent.log_std.device, rollout.inputs, rollout.cursor, envs.idle
    while True:
        ids = ids[cursor[ids] < steps]
        if len(ids):
            row = cursor[ids]
            obs, mask, state = (
                torch.from_numpy(inputs[x][row, ids]).to(device) for x in ("obs", "action_mask", "state")
            )
            actions, state = agent.act(obs, mask, state, noisy=True)
            rollout.actions[row, ids], rollout.memory[ids] = actions.cpu().numpy(), state.cpu().numpy()
            envs.send(agent.actions.for_env(agent.bounds(actions).cpu().numpy()), ids)

        if not envs.wait(num_envs, patience=None if lockstep else GATHER):
            return  # every env is full, or shares a world with one that is
        observations, rewards, terminated, truncated, info = envs.recv()
        ids = info["env_id"]
        row = cursor[ids]
        for name, rows in agent.training_inputs(observations, info).items():
            inputs[name][row + 1, ids] = rows
        rollout.rewards[row, ids] = rewards
        rollout.terminated[row, ids] = terminated
        rollout.valid[row, ids] = valid = ~(rollout.ended[ids] | info.get("fault", False))
        inputs["state"][row + 1, ids] = rollout.memory[ids] * valid[:, None]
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


def cut(valid: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut the valid rows into sequences of at most `length`, each within one episode of one env.

    Return each sequence's rows in the flattened rollout, and which of those are real: a short one repeats its last.
    """
    sequences: list[list[int]] = []
    for env, column in enumerate(valid.T.tolist()):
        for t, is_valid in enumerate(column):
            if is_valid and (t == 0 or not column[t - 1] or len(sequences[-1]) == length):
                sequences.append([])
            if is_valid:
                sequences[-1].append(t * valid.shape[1] + env)
    length = max(map(len, sequences), default=1)
    rows = np.array([rows + rows[-1:] * (length - len(rows)) for rows in sequences], np.int64).reshape(-1, length)
    return rows, np.arange(length) < np.array([len(rows) for rows in sequences])[:, None]


@torch.no_grad()
def prepare(agent: Agent, rollout: Rollout, args: Args) -> Batch:
    """Turn a rollout into sequences. The agent is still the one that acted, so it can say what it thought then."""
    device = agent.log_std.device
    arrays = rollout.actions, rollout.rewards, rollout.terminated, rollout.valid
    actions, rewards, terminated, valid = (torch.from_numpy(array).to(device) for array in arrays)
    inputs = {name: torch.from_numpy(buffer).to(device) for name, buffer in rollout.inputs.items()}
    if args.norm_reward:
        rewards = scale_rewards(rollout, agent.return_normalizer, args.gamma)
    raw_obs, extra = inputs["obs"], inputs["critic_inputs"]
    obs = agent.obs_normalizer.absorb(raw_obs, raw_obs[:-1][valid]) if args.norm_obs else agent.obs_normalizer(raw_obs)
    critic_obs = torch.cat([obs, agent.critic_normalizer.absorb(extra, extra[:-1][valid])], dim=-1)

    # The critic did not run during the rollout, so it goes through it now, step by step.
    values, critic_states = obs.new_zeros(obs.shape[:2]), torch.zeros_like(inputs["state"])
    critic_states[0] = rollout.critic_state
    for t in range(len(obs)):
        value, state = agent.critic.step(critic_obs[t], critic_states[t])
        values[t] = value[:, 0]
        if t < len(valid):
            critic_states[t + 1] = state * valid[t, :, None]
    rollout.critic_state = critic_states[rollout.cursor, np.arange(len(rollout.cursor))]
    advantages = gae(rewards.float(), values, terminated, valid, args.gamma, args.gae_lambda)
    returns = values[:-1] + advantages
    if args.norm_adv:
        advantages[valid] = standardize(advantages[valid])

    columns = {"obs": obs, "critic_obs": critic_obs, "action_mask": inputs["action_mask"], "state": inputs["state"]}
    columns |= {"critic_state": critic_states, "actions": actions, "values": values}
    columns |= {"returns": returns, "advantages": advantages}
    columns = {name: column[: len(valid)].flatten(0, 1) for name, column in columns.items()}
    outputs, _ = agent.actor.step(columns["obs"], columns["state"])
    columns["log_probs"], _ = agent.judge(outputs, columns["action_mask"], columns["actions"])
    rows, real = (torch.from_numpy(a).to(device) for a in cut(rollout.valid, args.sequence_length))
    return {name: c[rows[:, 0] if name.endswith("state") else rows] for name, c in columns.items()} | {"real": real}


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
    """The loss to minimise, and its parts for the log. Both networks run along each sequence from its state."""
    real = batch["real"]
    outputs = agent.actor.along(batch["obs"], batch["state"], real)[real]
    values = agent.critic.along(batch["critic_obs"], batch["critic_state"], real)[real].squeeze(-1)
    batch = {
        name: batch[name][real] for name in ("action_mask", "actions", "log_probs", "advantages", "values", "returns")
    }
    log_probs, entropy = agent.judge(outputs, batch["action_mask"], batch["actions"])
    log_ratio = log_probs - batch["log_probs"]
    policy_loss, approx_kl, clipfrac = clipped_surrogate(log_ratio, batch["advantages"], args.clip_coef)
    value_loss = critic_loss(values, batch, args)
    bounds_loss = agent.bounds.excess(outputs[:, agent.num_options :]).square().sum(-1).mean()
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
            ranks.average_gradients(parameters, weight := int(batch["real"][rows].sum()))
            parts["grad_norm"] = nn.utils.clip_grad_norm_(parameters, args.max_grad_norm, foreach=True)
            optimizer.step()
            history.append(ranks.mean(torch.stack(list(parts.values())).detach(), weight))
        # Statistics stay tensors until a pass is over: reading one would make a GPU wait.
        stats = dict(zip(parts, torch.stack(history).mean(0).tolist(), strict=True))
        if args.target_kl is not None and stats["approx_kl"] > args.target_kl:
            break
    returns, values = batch["returns"][batch["real"]], batch["values"][batch["real"]]
    unexplained, spread = moments(returns - values)[2], moments(returns)[2]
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
            run.report(scalars, {name: batch[name][batch["real"]] for name in ("actions", "advantages")})
    return run.result


if __name__ == "__main__":
    launch(Args, main)
