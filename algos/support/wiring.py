"""How a network is built and joined to its env. A run fixes this at its start, as its weights depend on it."""

from dataclasses import dataclass
from typing import Any

KEY = "wiring"  # in the `description` that an agent is made with


@dataclass(frozen=True)
class Wiring:
    scale_actions: bool = True  # the policy's −1 to 1 spans the action's bounds
    clip_observations: bool = True  # at ±10, which makes sense only once they are standardised
    whole_pictures: bool = True  # if not, as in format 1: three dimensions of uint8, ÷ 255, without the last edges
    critic_inputs: int = 0
    critic_norm: bool = False  # the critic's layers are standardised

    @staticmethod
    def of(description: dict[str, Any]) -> "Wiring":
        return Wiring(**description.get(KEY, {}))


FORMAT_1 = Wiring(scale_actions=False, whole_pictures=False)
