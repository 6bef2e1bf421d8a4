"""What evaluation, `play`, `export` and `ppomux.load` may ask of an algorithm's `Agent`, and nothing else of it."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn

from ppomux.algos.support.actions import ActionLayout, Bounds


class Agent(Protocol):
    """A torch module, made as `Agent(observation_space, action_space, description, args)`."""

    actions: ActionLayout

    def inputs(self, observations: Any, info: dict[str, Any]) -> dict[str, np.ndarray]:
        """The arguments of `forward`, from a batch of the env's observations. An export has them as its inputs."""

    def __call__(self, **inputs: Tensor) -> Any:
        """`forward`: a row of legal actions for each row of inputs, without noise."""

    def parameters(self) -> Iterator[nn.Parameter]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> Any: ...


@runtime_checkable
class Remembers(Protocol):
    """An agent with memory. Its `forward` also takes `state`, and returns the actions and the next state."""

    def initial_state(self, count: int) -> Tensor:
        """The state at an episode's start, [count, k]."""


class Scaler(Protocol):
    mean: Tensor
    limit: float

    def std(self) -> Tensor: ...


@runtime_checkable
class Stacked(Protocol):
    """An agent whose `forward` is these three in turn. It can be exported as plain arrays."""

    obs_normalizer: Scaler
    actor: nn.Sequential
    bounds: Bounds


def decide(agent: Agent, inputs: Mapping[str, Tensor], state: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """One noiseless step of any agent: its actions, and its next state if it has memory."""
    if not isinstance(agent, Remembers):
        return agent(**inputs), None
    return agent(**inputs, state=agent.initial_state(len(next(iter(inputs.values())))) if state is None else state)


class Noiseless:
    """An agent as a function from a batch of observations and its info to the env's actions.

    It keeps a memory for each `info["env_id"]`, and clears it where `info["episode_start"]` is true.
    """

    def __init__(self, agent: Agent) -> None:
        self._agent, self._device = agent, next(agent.parameters()).device
        self._blank = agent.initial_state(1)[0] if isinstance(agent, Remembers) else None
        self._states: dict[int, Tensor] = {}

    @torch.inference_mode()
    def __call__(self, observations: Any, info: dict[str, Any]) -> Any:
        rows = self._agent.inputs(observations, info)
        inputs = {name: torch.from_numpy(np.require(array, requirements=("C", "W"))) for name, array in rows.items()}
        inputs = {name: tensor.to(self._device) for name, tensor in inputs.items()}
        if self._blank is None:
            actions = self._agent(**inputs)
        else:
            ids = info["env_id"].tolist()
            self.forget(info["env_id"][info["episode_start"]].tolist())
            state = torch.stack([self._states.get(env, self._blank) for env in ids])
            actions, state = self._agent(**inputs, state=state)
            self._states.update(zip(ids, state, strict=True))
        return self._agent.actions.for_env(actions.cpu().numpy())

    def forget(self, ids: list[int] | None = None) -> None:
        for env in list(self._states) if ids is None else ids:
            self._states.pop(env, None)
