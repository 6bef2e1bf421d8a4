"""An agent as an ONNX graph."""

import json
import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor, nn

from ppomux.algos.support.agent import Agent, Remembers
from ppomux.algos.support.spaces import probes
from ppomux.net.errors import PpomuxError, optional

OPSET = 18


class _UsedInputs(nn.Module):
    """The agent, taking only those of its inputs that this env has."""

    def __init__(self, agent: Any, example: dict[str, Tensor], unused: set[str]) -> None:
        super().__init__()
        self.agent = agent
        self.names = [name for name in example if name not in unused]
        self._blanks = {name: (example[name].shape[1:], example[name].dtype) for name in example if name in unused}

    def forward(self, inputs: list[Tensor]) -> Any:
        count = inputs[0].shape[0]
        blanks = {name: torch.zeros(count, *shape, dtype=dtype) for name, (shape, dtype) in self._blanks.items()}
        return self.agent(**dict(zip(self.names, inputs, strict=True)), **blanks)


def precision_for(agent: Any) -> torch.dtype:
    """Convert an agent to float32, unless that would blur an observation that lies very far from 0 for its spread."""
    for name, scaler in agent.named_modules():
        if (
            name.endswith("obs_normalizer")
            and scaler.mean.dtype == torch.float64
            and (scaler.mean.abs() > 1e5 * scaler.std).any()
        ):
            return torch.float64
    agent.float()
    return torch.float32


def to_onnx(agent: Agent, observation_space: gym.Space, metadata: dict[str, Any]) -> bytes:
    dtype = precision_for(agent)
    example = {
        name: torch.tensor(rows[:2].copy()) for name, rows in agent.inputs(probes(observation_space), {}).items()
    }
    example = {name: rows.to(dtype) if rows.dtype == torch.float64 else rows for name, rows in example.items()}
    outputs = ["action"]
    if isinstance(agent, Remembers):
        example["state"], outputs = agent.initial_state(2), ["action", "next_state"]
    unused = {name for name, rows in example.items() if not rows.numel()}
    unused |= {"objective"} if len(metadata.get("objectives") or ()) < 2 else set()
    module = _UsedInputs(agent, example, unused).eval()
    return trace(module, {name: example[name] for name in module.names}, outputs, metadata, batched=True)


def trace(
    module: nn.Module, example: Mapping[str, Tensor], outputs: Sequence[str], metadata: dict[str, Any], *, batched: bool
) -> bytes:
    """The graph of a module that takes a list of tensors."""
    onnx = optional("onnx", "export")
    optional("onnxscript", "export")
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            (list(example.values()),),
            input_names=list(example),
            output_names=list(outputs),
            dynamic_shapes=([{0: "batch"} for _ in example],) if batched else None,
            opset_version=OPSET,
            verbose=False,
        )
    assert program
    model = program.model_proto
    graph: Any = model.graph
    for part in (graph, *graph.node, *graph.value_info, *graph.input, *graph.output, *graph.initializer):
        del part.metadata_props[:]  # the exporter's notes, with stack traces and the paths of this installation
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import)  # so that older runtimes load it
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise PpomuxError(f"the exporter made a graph that is not valid: {str(error).splitlines()[0]}") from None
    return model.SerializeToString()
