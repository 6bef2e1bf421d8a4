"""A skill file: the policy inside its controller, from the percept's numbers to the motors' commands."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppomux.algos.support.agent import Agent, AgentPolicy, Remembers, decide
from ppomux.envs.robocup.skill import PROBE_COMMAND, PROBE_CYCLES, Skill, made_up_percept
from ppomux.envs.robocup.t1 import HEAD, MOTORS, SENSOR_VALUES, SIGHT, Percept, to_si
from ppomux.envs.robocup.task import Task, per_joint
from ppomux.exports.graph import trace
from ppomux.exports.tracing import Traced, UntraceableError, as_tensor
from ppomux.net.errors import PpomuxError

TOLERANCE = 0.05  # degrees


class _Cycle(nn.Module):
    """One cycle. The state is the controller's, and then the agent's if that has memory."""

    def __init__(self, agent: Any, task: Skill) -> None:
        super().__init__()
        self.agent, self._controller, self._limit = agent.float(), task.tuned_controller(), task.observation_limit
        self._gains = [per_joint(task, name)[None] for name in ("kp", "kd")]
        self._inputs = agent.inputs(np.zeros((1, *task.observation_space.shape), np.float32), {})
        memory = agent.initial_state(1).shape[1] if isinstance(agent, Remembers) else 0
        self.state_size = self._controller.state_size + memory

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        controller, size = self._controller, self._controller.state_size
        sensors, command, state, *ball = (Traced(tensor.clone()) for tensor in inputs)
        values = np.concatenate([sensors, *ball], axis=1)
        percept = Percept(values * to_si(ball=True)[: values.shape[1]])
        own = controller.sense(controller.unpack(state), percept, command)  # type: ignore[arg-type]
        obs = as_tensor(controller.observe(own, percept)).clamp(-self._limit, self._limit)
        others = {name: torch.tensor(rows) for name, rows in self._inputs.items()}
        action, memory = decide(self.agent, others | {"obs": obs}, inputs[2][:, size:])
        own, targets = controller.act(own, Traced(action))  # type: ignore[arg-type]
        motors = torch.stack([as_tensor(targets) * (180 / np.pi), *map(as_tensor, self._gains)], dim=2)
        next_state = torch.cat([*map(as_tensor, own), *([] if memory is None else [memory])], dim=1)
        return motors, next_state, as_tensor(controller.done(own)).reshape(1)


def to_skill(agent: Agent, task: Task, trained: dict[str, Any], metadata: dict[str, Any]) -> bytes:
    """`task` is a new one, for one robot. `trained` is the description of the one that the agent was trained on."""
    if not isinstance(task, Skill):
        raise PpomuxError(f"--skill needs a task with a Controller, and {type(task).__name__} is not a Skill")
    if "fingerprint" in trained and not np.allclose(task.fingerprint(), trained["fingerprint"], 1e-6, 1e-6):
        raise PpomuxError(
            f"{type(task).__name__}'s controller or gains are not those that the run was trained with: export with the "
            "files in the run folder's source/, or resume the run first"
        )
    vars(task).update({name: np.array(trained[name]) for name in ("kp", "kd", "nominal_pose", "action_scale")})
    metadata = metadata | {name: trained[name] for name in ("cycle_seconds", "joint_order")}
    metadata |= {"free_joints": MOTORS[HEAD]} if task.controller_class.free_head else {}
    cycle = _Cycle(agent, task).eval()
    try:
        example = _hold_to_the_task(cycle, agent, task)
    except UntraceableError as error:
        raise PpomuxError(f"{task.controller_class.__name__} cannot be exported: {error}") from None
    return trace(cycle, example, ["motors", "next_state", "done"], metadata, batched=False)


@torch.no_grad()
def _hold_to_the_task(cycle: _Cycle, agent: Agent, task: Skill) -> dict[str, Tensor]:
    """A task may observe or act beside its controller, and the file would lack that. Return the last inputs."""
    rng, ids, policy = np.random.RandomState(0), np.array([0]), AgentPolicy(agent)
    state, controller = torch.zeros(1, cycle.state_size), task.tuned_controller()
    driven = slice(HEAD.stop * controller.free_head, None)
    for step in range(PROBE_CYCLES):
        percept, task.wanted[0] = (
            made_up_percept(rng, task.nominal_pose),
            np.resize(PROBE_COMMAND, controller.command_size),
        )
        task.sense(ids, percept)
        obs = np.clip(task.observe(ids, percept), -task.observation_limit, task.observation_limit)
        action = policy(obs.astype(np.float32), {"env_id": ids, "episode_start": np.array([step == 0])})
        wire = as_tensor(percept.values / to_si(ball=True))
        inputs = [wire[:, :SENSOR_VALUES], as_tensor(task.wanted[:1]), state, *[wire[:, SIGHT]] * controller.sees_ball]
        same = obs.shape[1] == len(controller.mirror)
        if same:
            motors, state, _ = cycle(inputs)
            expected = np.degrees(task.targets(ids, action.astype(float)))
            same = np.allclose(motors[:, driven, 0], expected[:, driven], 0, TOLERANCE)
        if not same:
            raise PpomuxError(
                f"{type(task).__name__} observes or acts outside its controller, which is all a skill has"
            )
    return dict(zip(("sensors", "command", "state", "ball"), map(torch.clone, inputs), strict=False))
