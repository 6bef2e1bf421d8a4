"""`ppomux export`"""

import io
import json
import logging
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from gymnasium.vector.utils import create_empty_array
from torch import Tensor, nn

from ppomux.algos.support import checkpoint
from ppomux.algos.support.failure import optional
from ppomux.algos.support.files import write_atomically
from ppomux.commands.subject import load_agent
from ppomux.net.errors import PpomuxError


@dataclass
class Options:
    """Write a policy as one self-contained file that takes raw observations and gives legal actions."""

    run: tyro.conf.Positional[str]
    """a checkpoint, or a run folder (its best.pt, or else its last.pt)"""
    out: Path = Path("policy.onnx")
    """an .onnx file, or an .npz file of plain layers for agents that have only NumPy"""


def main(options: Options) -> None:
    if options.out.suffix not in (".onnx", ".npz"):
        raise PpomuxError(f"--out must end in .onnx or .npz, got {options.out}")
    saved = checkpoint.load(checkpoint.locate(options.run))
    metadata = {
        "env_id": saved["args"]["env_id"],
        "action_repeat": saved["args"]["action_repeat"],
        **{key: saved[key] for key in ("step", "observation_space", "action_space")},
        **saved["description"],
    }
    convert = to_onnx if options.out.suffix == ".onnx" else to_npz
    write_atomically(options.out, convert(saved, metadata))
    print(f"Wrote {options.out}")


class _UsedInputs(nn.Module):
    """The agent, taking only those of its inputs that this env has."""

    def __init__(self, agent: Any, example: dict[str, Tensor]) -> None:
        super().__init__()
        self.agent = agent
        unused = {name for name, rows in example.items() if not rows.numel()}
        unused |= {"objective"} if len(getattr(agent, "objectives", "")) == 1 else set()
        self.names = [name for name in example if name not in unused]
        self._blanks = {name: (example[name].shape[1:], example[name].dtype) for name in example if name in unused}

    def forward(self, inputs: list[Tensor]) -> Tensor:
        count = inputs[0].shape[0]
        blanks = {name: torch.zeros(count, *shape, dtype=dtype) for name, (shape, dtype) in self._blanks.items()}
        return self.agent(**dict(zip(self.names, inputs, strict=True)), **blanks)


def to_onnx(saved: checkpoint.Checkpoint, metadata: dict[str, Any]) -> bytes:
    onnx = optional("onnx", "export")
    optional("onnxscript", "export")
    agent = load_agent(saved)
    blank_inputs = agent.inputs(create_empty_array(checkpoint.spaces(saved)[0], 2), {})
    example = {name: torch.from_numpy(rows).contiguous() for name, rows in blank_inputs.items()}
    module = _UsedInputs(agent, example).eval()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            ([example[name] for name in module.names],),
            input_names=module.names,
            output_names=["action"],
            dynamic_shapes=([{0: "batch"} for _ in module.names],),
            opset_version=18,
            verbose=False,
        )
    assert program
    model = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.value_info, *graph.input, *graph.output, *graph.initializer):
        del part.metadata_props[:]  # the exporter's notes, with stack traces and the paths of this installation
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    return model.SerializeToString()


def to_npz(saved: checkpoint.Checkpoint, metadata: dict[str, Any]) -> bytes:
    if saved["algorithm"] != "ppo_continuous":
        raise PpomuxError("a hybrid policy is more than a stack of layers: export it as .onnx")
    agent = load_agent(saved)
    normalizer = agent.obs_normalizer
    tensors = {
        "obs_mean": normalizer.mean,
        "obs_std": normalizer.std(),
        "action_low": agent.low,
        "action_high": agent.high,
    }
    activations: list[str] = []
    for layer in agent.actor:
        if isinstance(layer, nn.Linear):
            tensors |= {f"weight_{len(activations)}": layer.weight, f"bias_{len(activations)}": layer.bias}
            activations.append("identity")
        else:
            activations[-1] = type(layer).__name__.lower()
    arrays = {name: tensor.detach().numpy() for name, tensor in tensors.items()}
    file = io.BytesIO()
    np.savez(
        file, obs_clip=np.float32(normalizer.LIMIT), activations=activations, metadata=json.dumps(metadata), **arrays
    )
    return file.getvalue()
