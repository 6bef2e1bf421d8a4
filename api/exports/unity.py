"""An agent as the ONNX model that ML-Agents' inference in Unity takes."""

import io
import warnings
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from ppomux.algos.support.agent import Agent, Remembers, decide
from ppomux.algos.support.pictures import Pictures
from ppomux.algos.support.spaces import probes
from ppomux.algos.support.wiring import Wiring
from ppomux.envs.batches import leaves, split
from ppomux.net.errors import PpomuxError, optional

MODEL_VERSION = 3
OPSET = 15  # the latest that Unity's importer documents


class _Model(nn.Module):
    """Unity gives every sensor as floats, in its own order. Both of its kinds of action get the noiseless one."""

    def __init__(self, agent: Any, space: gym.Space, description: dict[str, Any]) -> None:
        super().__init__()
        self.agent, self.sensors = agent.float(), description["unity"]["sensors"]
        self._blanks = {name: torch.tensor(rows[:1].copy()) for name, rows in agent.inputs(probes(space), {}).items()}
        self._blanks["obs"] = self._blanks["obs"].float()
        self._pictures = Pictures(leaves(space), Wiring.of(description)).axes if "image" in self._blanks else {}
        self._appends_objective = Wiring.of(description).objectives and "objective" not in self._blanks
        self.memory = agent.initial_state(1).shape[1] if isinstance(agent, Remembers) else 0
        self.branches, self.continuous = agent.actions.options, len(agent.actions.low)

    def agent_inputs(self, given: list[Tensor]) -> dict[str, Tensor]:
        count = given[0].shape[0]
        inputs = {name: blank.expand(count, *blank.shape[1:]) for name, blank in self._blanks.items()}
        parts, objective = [], []
        for sensor, values in zip(self.sensors, given, strict=False):
            if sensor["role"] == "objective" and "objective" in inputs:
                inputs["objective"] = values.argmax(1)
            elif sensor["role"] == "objective" and self._appends_objective:
                objective.append(values)
            elif sensor["role"] in ("floats", "bytes"):
                parts.append((255 * values).round() if sensor["role"] == "bytes" else values)
        if vectors := [part.flatten(1) for n, part in enumerate(parts) if n not in self._pictures]:
            inputs["obs"] = torch.cat(vectors + objective, dim=1)
        if self._pictures:
            inputs["image"] = torch.cat(
                [parts[n].movedim((a + 1, a + 2), (2, 3)) for n, a in self._pictures.items()], 1
            )
        if self.branches:
            inputs["action_mask"] = given[len(self.sensors)] > 0.5
        return inputs

    def outputs(self, given: list[Tensor]) -> dict[str, Tensor]:
        actions, memory = decide(self.agent, self.agent_inputs(given), given[-1][:, 0] if self.memory else None)
        outputs = {
            "version_number": torch.tensor([float(MODEL_VERSION)]),
            "memory_size": torch.tensor([float(self.memory)]),
        }
        kinds = {
            "continuous": (actions[:, len(self.branches) :], [self.continuous]),
            "discrete": (actions[:, : len(self.branches)].long(), [self.branches]),
        }
        for kind, (values, sizes) in kinds.items():
            if sizes[0]:
                outputs |= {f"{kind}_actions": values, f"deterministic_{kind}_actions": values.clone()}
                outputs[f"{kind}_action_output_shape"] = torch.tensor(sizes, dtype=torch.float32)
        return outputs | ({} if memory is None else {"recurrent_out": memory[:, None]})

    def forward(self, given: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self.outputs(given).values())


def to_unity(agent: Agent, space: gym.Space, description: dict[str, Any]) -> bytes:
    if "unity" not in description:
        raise PpomuxError("--unity is for runs of Unity-v0")
    model, observations = _Model(agent, space, description).eval(), probes(space)
    parts, example = iter(split(space, observations)), {}
    for number, sensor in enumerate(model.sensors):
        rows = next(parts)[:2] if sensor["role"] in ("floats", "bytes") else np.eye(*sensor["shape"])[[0, 0]]
        example[f"obs_{number}"] = torch.tensor(rows / (255 if sensor["role"] == "bytes" else 1), dtype=torch.float32)
    example |= {"action_masks": torch.ones(2, sum(model.branches))} if model.branches else {}
    example |= {"recurrent_in": torch.zeros(2, 1, model.memory)} if model.memory else {}
    ours = model.agent_inputs(list(example.values()))
    if not all(np.allclose(ours[name], rows[:2]) for name, rows in agent.inputs(observations, {}).items()):
        raise PpomuxError("this algorithm reads observations in its own way, which --unity cannot put into the graph")
    onnx = optional("onnx", "export")
    outputs, file = list(model.outputs(list(example.values()))), io.BytesIO()
    batched = [*example, *(name for name in outputs if name.endswith(("_actions", "_out")))]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            (list(example.values()),),
            file,  # type: ignore[arg-type]
            input_names=list(example),
            output_names=outputs,
            dynamic_axes={name: {0: "batch"} for name in batched},
            opset_version=OPSET,
            keep_initializers_as_inputs=False,
            dynamo=False,  # the newer exporter starts at opset 18
        )
    written = onnx.load_from_string(file.getvalue())
    written.graph.ClearField("input")  # the exporter leaves unused sensors out, and Unity wants them all
    for name, rows in example.items():
        shape = "batch", *rows.shape[1:]
        written.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
    return written.SerializeToString()
