"""Run by test_distributed.py under torchrun. Each rank saves what it ends up with."""

import numpy as np
import torch

from ppomux.algos import ppo_continuous as ppo
from ppomux.algos import ppo_hybrid as hybrid
from ppomux.algos import ppo_recurrent as recurrent
from ppomux.algos.support import ranks
from ppomux.algos.support.launch import parse
from ppomux.algos.support.run import Run
from tests.helpers import SMALL, blank_rollout
from tests.toys import Counter

ROWS = {"uneven": (30, 7), "one rank empty": (0, 20)}


def one_update(valid_rows, envs, num_minibatches):
    """Update on some columns of a fixed rollout of two envs."""
    args = ppo.Args(hidden=(8,), num_minibatches=num_minibatches, update_epochs=3, target_kl=1.0)
    torch.manual_seed(0)
    agent = ppo.Agent(Counter.observation_space, Counter.action_space, {}, args)
    rollout, rng = blank_rollout(agent, 32, len(envs)), np.random.default_rng(0)
    for array in (rollout.obs, rollout.actions, rollout.rewards):
        array[:] = rng.normal(size=(len(array), 2, *array.shape[2:]))[:, envs]
    rollout.valid[:] = (np.arange(32)[:, None] < valid_rows)[:, envs]
    stats = ppo.update(agent, torch.optim.SGD(agent.parameters(), 0.1), ppo.prepare(agent, rollout, args), args)
    return agent.state_dict() | {name: torch.tensor(value) for name, value in stats.items()}


if __name__ == "__main__":
    ranks.join()
    results = {name: one_update(rows, [ranks.rank()], 1) for name, rows in ROWS.items()}
    results["fewer rows than minibatches"] = one_update((30, 3), [ranks.rank()], 8)
    begin, runs = Run.begin, []
    Run.begin = lambda run, agent, optimizer: (runs.append(run), begin(run, agent, optimizer))[1]
    cases = {"continuous": (ppo, "T1Stand-v0"), "hybrid": (hybrid, "Arena-v0"), "recurrent": (recurrent, "CartPole-v1")}
    cases["self-play"] = ppo, "tests.games:Guess --self-play --pool-size 2"
    for name, (algorithm, env_id) in cases.items():
        flags = f"--env-id {env_id} {SMALL} --total-timesteps 256 --target-kl 0.0001 --run-dir {name}"
        algorithm.main(parse(algorithm.Args, flags.split()))
        results[name] = runs[-1]._agent.state_dict()
    results["league"] = runs[-1]._league.state()
    torch.save(results, f"rank{ranks.rank()}.pt")
    ranks.leave()
