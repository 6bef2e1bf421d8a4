"""A football player's file: the policy of T1Soccer-v0 inside its mind, from percepts to the skills' commands."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppomux.algos.support.agent import Agent, Remembers, decide
from ppomux.envs.robocup.soccer import conduct, mind
from ppomux.envs.robocup.t1 import BALL_TO_SI, CYCLE, SENSOR_VALUES, WIRE_TO_SI, Percept
from ppomux.exports.graph import trace
from ppomux.exports.tracing import Traced, as_tensor

SLOTS = 11  # player numbers in a team
THINGS = 1 + 2 * SLOTS
INPUTS = {"sensors": (SENSOR_VALUES,), "seen": (THINGS, 3), "game": (len(mind.Now._fields) - 3,), "override": (7,)}
OUTPUTS = "walk", "kick", "head", "known", "next_state"


class _Cycle(nn.Module):
    """One cycle. A graph cannot branch, so it makes a decision in each, and keeps only every tenth."""

    def __init__(self, agent: Any, observation_size: int) -> None:
        super().__init__()
        self.agent, self._inputs = agent.float(), agent.inputs(np.zeros((1, observation_size), np.float32), {})
        recurrent = agent.initial_state(1).shape[1] if isinstance(agent, Remembers) else 0
        # The cycles since a decision, the head's yaw, the eyes, the sight, the memory, and the agent's own state.
        self.widths = [1, 1, *[THINGS] * 7, *mind.Memory.widths(SLOTS), recurrent]

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        sensors, seen, game, override = (Traced(tensor.clone()) for tensor in inputs[:4])
        *parts, recurrent = inputs[4].split(self.widths, dim=1)
        tick, yaw, *rest = (Traced(part.clone()) for part in parts)
        percept, old = Percept(sensors * WIRE_TO_SI), mind.Memory(*rest[7:])
        eyes, sight = mind.glimpse(mind.Eyes(*rest[:3]), mind.Sight(*rest[3:7]), percept, seen * BALL_TO_SI[:3])
        pose = percept.position[:, :1], percept.position[:, 1:2], percept.heading[:, None]
        now = mind.Now(*pose, *mind.columns(game))
        memory = mind.remember(old, sight, now)

        given = {
            "obs": as_tensor(mind.observe(memory, now)),
            "action_mask": as_tensor(conduct.options(memory, now)) > 0,
        }
        action, after = decide(
            self.agent, {n: torch.tensor(rows) for n, rows in self._inputs.items()} | given, recurrent
        )
        wished = np.concatenate(conduct.wishes(Traced(action[:, :1]), Traced(action[:, 1:]), memory, now), axis=1)
        wished = np.where(override[:, :1] > 0, override[:, 1:], wished)
        orders = conduct.obey(conduct.Orders(wished[:, :3], wished[:, 3:]), memory, now)

        due = tick == 0
        memory = mind.Memory(
            *(np.where(due, *both) for both in zip(memory._replace(walk=orders.walk), old, strict=True))
        )
        yaw = mind.turn_head(yaw, mind.look(memory, now), CYCLE)
        state = [(tick + 1) % mind.CYCLES, yaw, *eyes, *(np.where(due, 0.0, part) for part in sight), *memory]
        state += [] if after is None else [np.where(due, Traced(after), Traced(recurrent))]
        head = np.concatenate([yaw, 0 * yaw + mind.HEAD_PITCH], axis=1) * (180 / np.pi)
        outputs = memory.walk, due * orders.kick, head, np.stack(memory[:6], axis=2), np.concatenate(state, axis=1)
        return tuple(map(as_tensor, outputs))


def to_player(agent: Agent, observation_size: int, metadata: dict[str, Any]) -> bytes:
    cycle = _Cycle(agent, observation_size).eval()
    example = {name: torch.ones(1, *shape) for name, shape in INPUTS.items()} | {
        "state": torch.zeros(1, sum(cycle.widths))
    }
    return trace(cycle, example, OUTPUTS, metadata | {"cycle_seconds": CYCLE}, batched=False)
