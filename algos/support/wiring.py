"""How a network is joined to its env. A run fixes this at its start, because its weights depend on it."""

from dataclasses import dataclass
from typing import Any

KEY = "wiring"  # in the `description` that an agent is made with


@dataclass(frozen=True)
class Wiring:
    # These come from the env.
    critic_inputs: int = 0  # how many values it tells the critic alone
    objectives: int = 0  # how many it has, if several. A single network observes the active one, as that many values
    agents: int = 0  # how many its game has, if the policy is told which one it plays, as that many values
    # These record flags.
    scale_actions: bool = True  # the policy's −1 to 1 spans the action's bounds
    clip_observations: bool = True  # at ±10, which makes sense only once they are standardised
    critic_norm: bool = False  # the critic's layers are standardised
    # These are false in runs of older formats.
    whole_pictures: bool = True  # if not, a picture is three dimensions of uint8, ÷ 255, without its last edges
    measured_pictures: bool = True  # if not, a picture is scaled by its bounds, or flattened

    @staticmethod
    def of(description: dict[str, Any], **flags: Any) -> "Wiring":
        """The wiring that a run has put into an env's description. Outside a run, `flags` decide."""
        return Wiring(**flags | description.get(KEY, {}))


BEFORE_FORMAT_3 = {"objectives": 0, "critic_norm": False, "measured_pictures": False}
FORMAT_1 = Wiring(scale_actions=False, whole_pictures=False, measured_pictures=False)
