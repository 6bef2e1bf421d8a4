"""What a task can do without in training. The fast server leaves it out under `--physics draft`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Draft:
    """A draft also has no air and no dry friction in the joints, and starts episodes from stored states."""

    rigid: tuple[int, ...] = ()  # joints that the task keeps in the nominal pose, and that are welded there
    colliders: tuple[str, ...] | None = None  # the only parts that touch anything, by their names in the T1's model
    substeps: int = 3  # physics steps in a cycle, where the official server takes 4
