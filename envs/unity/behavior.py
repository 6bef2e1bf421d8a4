"""A behaviour in Gymnasium's terms: its spaces, its agents' reports as steps, and actions back. No I/O."""

import io
import re
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from PIL import Image

from ppomux.net.errors import PpomuxError

# Sensors of these names are not observed: they are how a game tells ppo_hybrid.py about its rounds.
OBJECTIVE, RESULT = "objective:", "result:time_left,won,reward"
_GRID = re.compile("grid|-OneHot$", re.IGNORECASE)  # in the names that Unity gives to grid sensors
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"


class Step(NamedTuple):
    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]


class Behavior:
    def __init__(self, actions: Any, report: Any) -> None:
        """`report` is any of its agents'."""
        self.sensors = [
            {"name": seen.name, "shape": list(seen.shape), "role": _role(seen)} for seen in report.observations
        ]
        self.objectives: list[str] = []
        boxes: list[spaces.Box] = []
        for seen, sensor in zip(report.observations, self.sensors, strict=True):
            shape = tuple(seen.shape)
            if sensor["role"] in ("objective", "result"):
                names = [name.strip() for name in seen.name.partition(":")[2].split(",")]
                if shape != (len(names),):
                    raise PpomuxError(f"the sensor {seen.name!r} must have {len(names)} values, not {shape}")
                self.objectives = names if sensor["role"] == "objective" else self.objectives
            elif sensor["role"] == "bytes":
                boxes.append(spaces.Box(0, 255, shape, np.uint8))
            else:
                boxes.append(spaces.Box(0, 1, shape) if len(shape) == 3 else spaces.Box(-np.inf, np.inf, shape))
        parts: dict[str, spaces.Space] = (
            {"continuous": spaces.Box(-1, 1, (actions.continuous,))} if actions.continuous else {}
        )
        parts |= {"discrete": spaces.MultiDiscrete(list(actions.branches))} if actions.branches else {}
        if not boxes or not parts:
            raise PpomuxError(
                "the behaviour has no observations or no actions (ML-Agents release 12 is the oldest that works)"
            )
        self.observation_space = spaces.Tuple(boxes) if len(boxes) > 1 else boxes[0]
        self.action_space = spaces.Dict(parts) if len(parts) > 1 else next(iter(parts.values()))
        self._kinds, self._options = list(parts), sum(actions.branches)

    def step(self, report: Any) -> Step:
        if (shapes := [list(seen.shape) for seen in report.observations]) != [s["shape"] for s in self.sensors]:
            raise PpomuxError(f"the behaviour's agents differ in their sensors: one has the shapes {shapes}")
        parts = []
        info: dict[str, Any] = {}
        for seen, sensor in zip(report.observations, self.sensors, strict=True):
            values = _values(seen)
            if sensor["role"] == "objective":
                info["objective"] = int(values.argmax())
            elif sensor["role"] == "result":
                info["time_left"] = float(values[0])
                info |= {"is_success": bool(values[1]), "result_reward": float(values[2])} if report.done else {}
            else:
                parts.append(values)
        if self._options:
            masked = len(report.forbidden) == self._options and not report.done
            info["action_mask"] = ~np.array(report.forbidden) if masked else np.ones(self._options, bool)
        ending = report.done and not report.interrupted, report.done and report.interrupted
        return Step(tuple(parts) if len(parts) > 1 else parts[0], report.reward + report.group_reward, *ending, info)

    def blank_cameras(self, report: Any) -> set[str]:
        """The sensors whose picture has one colour. A grid sensor has a picture's shape too, and may just be empty."""
        pictures = [seen for seen in report.observations if len(seen.shape) == 3 and not _GRID.search(seen.name)]
        return {seen.name for seen in pictures if not np.ptp(_values(seen))}

    def action(self, chosen: Any) -> dict[str, list]:
        parts = chosen if len(self._kinds) > 1 else {self._kinds[0]: chosen}
        return {kind: values.tolist() for kind, values in parts.items()}


def idle_action(actions: Any, report: Any) -> dict[str, list]:
    """The action of an agent that no env drives: zeros, and the first legal option of each branch."""
    forbidden, ends = np.array(report.forbidden or [False] * sum(actions.branches)), np.cumsum(actions.branches)
    discrete = [int(forbidden[end - size : end].argmin()) for size, end in zip(actions.branches, ends, strict=True)]
    return {"continuous": [0.0] * actions.continuous, "discrete": discrete}


def _role(seen: Any) -> str:
    if seen.name.startswith(OBJECTIVE):
        return "objective"
    return "result" if seen.name.replace(" ", "") == RESULT else "bytes" if seen.compression else "floats"


def _values(seen: Any) -> np.ndarray:
    return _picture(seen) if seen.compression else np.frombuffer(seen.floats.packed, "<f4").reshape(seen.shape)


def _picture(seen: Any) -> np.ndarray:
    """From PNGs of three channels each. The mapping says which channel each of those is a part of, if any."""
    files = [io.BytesIO(part + _PNG_END) for part in seen.png.split(_PNG_END)[:-1]]
    planes = np.concatenate([np.asarray(Image.open(file).convert("RGB")) for file in files], axis=2)
    channels_first = tuple(seen.shape[1:]) == planes.shape[:2]  # before release 21 they came last
    count = seen.shape[0 if channels_first else 2]
    mapping = np.array(seen.channel_mapping or ([0, 0, 0] if count == 1 else range(planes.shape[2])))
    channels = [planes[..., mapping == channel].mean(2).round() for channel in range(count)]
    return np.stack(channels, axis=0 if channels_first else 2).astype(np.uint8)
