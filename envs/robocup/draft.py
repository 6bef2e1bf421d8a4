"""What a task can do without in training. The fast server leaves it out under `--physics draft`."""

from dataclasses import dataclass

import numpy as np

from ppomux.envs.robocup.scene import Change
from ppomux.envs.robocup.t1 import JOINTS
from ppomux.net.errors import PpomuxError


@dataclass(frozen=True)
class Draft:
    """A draft also has no air and no dry friction in the joints, and starts episodes from stored states."""

    rigid: tuple[int, ...] = ()  # joints that the task keeps in the nominal pose, and that are welded there
    colliders: tuple[str, ...] | None = None  # the only parts that touch anything, by their names in the T1's model
    substeps: int = 3  # physics steps in a cycle, where the official server takes 4
    implicit: bool = True  # an integrator that calms stiff motors, as fewer substeps need; or else the official one

    def __post_init__(self) -> None:
        if self.substeps not in range(1, 17) or not all(joint in range(JOINTS) for joint in self.rigid):
            raise PpomuxError(f"a Draft takes from 1 to 16 substeps and joints from 0 to {JOINTS - 1}, got {self}")
        vars(self).update(substeps=int(self.substeps), rigid=tuple(map(int, self.rigid)))

    def check(self, change: Change, nominal_pose: np.ndarray) -> None:
        """A change may leave rigid joints in the nominal pose, or straighten all joints as a beam does."""
        rigid, still = list(self.rigid), np.zeros(JOINTS)
        angles = still + nominal_pose if change.angles is None or not np.any(change.angles) else change.angles
        speeds = still if change.speeds is None else change.speeds
        if np.abs([np.subtract(angles, nominal_pose), speeds])[:, rigid].max(initial=0) > 0.001:
            raise ValueError("it moves a joint that the task's draft holds rigid: use --physics exact")
