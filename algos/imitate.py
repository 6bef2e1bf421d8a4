"""Teach ppo_continuous.py's agent to act like a policy that you have, so that PPO can go on from there.

This is DAgger. A student that only watched its teacher would be lost after its first own mistake, in a state that the
teacher never got into. So here the student drives, and the teacher says what it would have done:

1. `collect`, from PPO, lets the student act: with the noise that PPO will give it, and for a while without any.
2. `Lessons.add` asks the teacher about every state that the student visited, and keeps the answers.
3. `update` fits the actor to all those answers. It also fits the critic to the student's returns: PPO's first
   updates would otherwise follow a random critic, and undo what the actor has learned.
"""

import copy
from dataclasses import dataclass
from typing import ClassVar

import torch
import tyro
from torch import Tensor, nn

from ppomux.algos import ppo_continuous as ppo
from ppomux.algos.ppo_continuous import Agent, Batch
from ppomux.algos.support import ranks
from ppomux.algos.support.flags import Count, Finite, Fraction, NonNegative, PathText
from ppomux.algos.support.foreign import Teacher, load_teacher
from ppomux.algos.support.launch import launch
from ppomux.algos.support.options import RunArgs
from ppomux.algos.support.run import Result, Run
from ppomux.algos.support.settings import from_values

NOISELESS = (0.25, 0.7)  # the part of a run in which the student acts without noise


@dataclass
class Args(RunArgs):
    """Imitate a teacher, and write a run for `ppomux train --init-from`. The defaults are those of --env-id."""

    algorithm: ClassVar[str] = "imitate"
    # An env's tuned defaults are for PPO. Only these apply here, as the PPO run that follows needs the same.
    tuned: ClassVar = ("num_envs", "gamma", "gae_lambda", "hidden", "init_log_std", "norm_obs", "critic_norm")

    # --- imitation
    teacher: tyro.conf.Positional[PathText] = ""
    """FILE.onnx, or module:function, from a batch of observations to a batch of actions"""
    env_id: str = "T1BaseWalk-v0"
    """a robot task or any Gymnasium env with continuous actions, as Name-v0 or module:Name-v0"""
    total_timesteps: Count = 300_000
    """env steps to train for, over all envs"""
    num_envs: Count = ppo.Args.num_envs
    """envs that run side by side (per rank under torchrun)"""
    num_steps: Count = 128
    """steps that each env gives to a rollout"""
    lockstep: bool = False
    """wait for all envs at every step: slower, but one seed then gives the same weights every time"""
    learning_rate: NonNegative = 2e-3
    """Adam's step size at the start; it falls linearly to 0"""
    gradient_steps: Count = 200
    """after each rollout"""
    minibatch_size: Count = 256
    """rows in a gradient step"""
    lessons: Count = 200_000
    """how many of the teacher's latest answers are kept"""
    gamma: Fraction = ppo.Args.gamma
    """the discount factor γ that the critic learns for, and that PPO then inherits"""
    gae_lambda: Fraction = ppo.Args.gae_lambda
    """λ of the critic's targets"""
    norm_obs: bool = True
    """standardise observations by their running mean and variance"""
    hidden: tuple[Count, ...] = ppo.Args.hidden
    """the layer widths of the student's actor, and of its critic"""
    critic_norm: bool = True
    """standardise the critic's layers"""
    init_log_std: Finite = ppo.Args.init_log_std
    """the log of the student's action noise, here and at PPO's start"""


class Lessons:
    """Raw observations, each with the teacher's action in the units of the actor's output."""

    def __init__(self, agent: Agent, teacher: Teacher, limit: int) -> None:
        self.bounds, self.teacher, self.limit = agent.bounds, teacher, limit
        self.obs = agent.log_std.new_empty(0, len(agent.obs_normalizer.mean))
        self.wanted = agent.log_std.new_empty(0, agent.actions.size)

    def add(self, rollout: ppo.Rollout) -> None:
        if len(obs := rollout.obs[:-1][rollout.valid]):
            bounds = self.bounds
            actions = self.obs.new_tensor(self.teacher(obs)).clamp(bounds.low, bounds.high)
            wanted = (actions - bounds.centre) / bounds.scale.clamp(min=1e-20)
            self.obs = torch.cat([self.obs, self.obs.new_tensor(obs)])[-self.limit :]
            self.wanted = torch.cat([self.wanted, wanted])[-self.limit :]


def driver(agent: Agent, progress: float) -> Agent:
    """Noise shows the student how to recover, but it may keep it from ever reaching the teacher's full speed.

    The run ends with noise again, so that the critic learns the returns that PPO will meet.
    """
    if not NOISELESS[0] <= progress < NOISELESS[1]:
        return agent
    calm = copy.copy(agent)  # it shares the weights
    vars(calm)["sample"] = lambda obs: agent.actor(agent.obs_normalizer(obs))
    return calm


def some(count: int, rows: Tensor) -> Tensor:
    return torch.randint(len(rows), (count,), device=rows.device)


def update(
    agent: Agent, optimizer: torch.optim.Optimizer, lessons: Lessons, batch: Batch, args: Args
) -> dict[str, float]:
    """The actor learns from all lessons. The critic learns from the last rollout alone, as returns soon go stale."""
    if not all(ranks.gather(len(batch["returns"]))):
        return {}
    parameters, history = [*agent.actor.parameters(), *agent.critic.parameters()], []
    for _ in range(args.gradient_steps):
        rows = some(args.minibatch_size, lessons.obs)
        # Squared errors would spend the actor on rare, hopeless states, in which a teacher's answers are wild.
        actions = agent.actor(agent.obs_normalizer(lessons.obs[rows]))
        imitation_loss = nn.functional.smooth_l1_loss(actions, lessons.wanted[rows], beta=0.02)
        rows = some(args.minibatch_size, batch["returns"])
        value_loss = (
            0.5 * (agent.critic(batch["critic_obs"][rows]).squeeze(-1) - batch["returns"][rows]).square().mean()
        )
        optimizer.zero_grad()
        (imitation_loss + value_loss).backward()
        ranks.average_gradients(parameters, weight=1)
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        history.append(torch.stack([imitation_loss, value_loss]).detach())
    return dict(zip(("imitation_loss", "value_loss"), torch.stack(history).mean(0).tolist(), strict=True))


def main(args: Args) -> Result:
    with Run(args) as run:
        ppo_args = from_values(ppo.Args, vars(args))  # for PPO's own agent, and its way of judging a rollout
        envs = run.envs
        agent = Agent(envs.single_observation_space, envs.single_action_space, envs.description, ppo_args)
        lessons = Lessons(
            agent.to(run.device), load_teacher(args.teacher, agent.observation_space, agent.actions), args.lessons
        )
        optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-8, fused=True)
        rollout = ppo.Rollout(args.num_steps, agent, *run.begin(agent, optimizer))

        def drive(step: int) -> None:
            with run.collecting():
                ppo.collect(envs, driver(agent, step / args.total_timesteps), rollout, run.episodes, args.lockstep)
                lessons.add(rollout)

        # A resumed run gets its lessons back first, or the actor would forget all but the newest rollout's states.
        size = rollout.valid.size
        for back in range(min(run.step, args.lessons) // size * run.unfinished(), 0, -1):
            drive(run.step - back * size * ranks.size())

        while run.unfinished():
            drive(run.step)
            with run.updating():
                rate = optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - run.step / args.total_timesteps)
                stats = update(agent, optimizer, lessons, ppo.prepare(agent, rollout, ppo_args), args)
            run.report({"charts/learning_rate": rate} | {f"losses/{name}": value for name, value in stats.items()})
    return run.result


if __name__ == "__main__":
    launch(Args, main)
