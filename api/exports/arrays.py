"""An agent as plain layers in an .npz file."""

import io
import json
from typing import Any, cast

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from ppomux.algos.support.agent import Agent, Remembers, Stacked
from ppomux.algos.support.spaces import probes
from ppomux.envs.layers import ACTIVATIONS, act
from ppomux.exports.graph import precision_for
from ppomux.net.errors import PpomuxError

_ADVICE = "this policy is more than a stack of layers: export it as .onnx"


def to_npz(agent: Agent, observation_space: gym.Space, metadata: dict[str, Any]) -> bytes:
    # From Python 3.12, `isinstance` with a protocol does not see a torch module's children.
    if not all(hasattr(agent, part) for part in Stacked.__annotations__) or isinstance(agent, Remembers):
        raise PpomuxError(_ADVICE)
    if agent.actions.whole.any():
        raise PpomuxError("the .npz form cannot round this env's actions to whole numbers: export it as .onnx")
    precision_for(agent)
    arrays = _arrays(cast(Stacked, agent))
    # A changed algorithm file may do more than its parts show, so hold the arrays to the agent.
    obs = agent.inputs(probes(observation_space), {})["obs"]
    usual = arrays["obs_mean"] + np.nan_to_num(arrays["obs_std"], posinf=1) * np.cos(obs + np.arange(obs.shape[1]))
    obs = np.vstack([obs, usual], dtype=arrays["obs_mean"].dtype)
    with torch.no_grad():
        expected = agent(obs=torch.from_numpy(obs)).numpy()
    if not np.allclose(act(arrays, obs), expected, rtol=1e-3, atol=1e-3 * (1e-3 + np.abs(expected).max())):
        raise PpomuxError(_ADVICE)
    file = io.BytesIO()
    np.savez(file, metadata=json.dumps(metadata), **arrays)
    return file.getvalue()


def _arrays(agent: Stacked) -> dict[str, Any]:
    layers: list[tuple[torch.Tensor, torch.Tensor]] = []
    activations: list[str] = []
    for layer in agent.actor:
        if isinstance(layer, nn.Linear) and layer.bias is not None:
            layers.append((layer.weight, layer.bias))
            activations.append("identity")
        elif (name := type(layer).__name__.lower()) in ACTIVATIONS and activations:
            activations[-1] = name
        else:
            raise PpomuxError(_ADVICE)
    (weight, bias), bounds = layers[-1], agent.bounds
    layers[-1] = bounds.scale[:, None] * weight, bounds.scale * bias + bounds.centre
    scaler: Any = agent.obs_normalizer
    tensors = {"obs_mean": scaler.mean, "obs_std": scaler.std, "action_low": bounds.low, "action_high": bounds.high}
    for number, (weight, bias) in enumerate(layers):
        tensors |= {f"weight_{number}": weight, f"bias_{number}": bias}
    arrays = {name: tensor.detach().numpy() for name, tensor in tensors.items()}
    return arrays | {"obs_clip": np.float32(scaler.limit), "activations": activations}
