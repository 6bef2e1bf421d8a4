"""The official T1 and ball, loaded from the installed `rcsssmj`, on a plane."""

from importlib.resources import files

import mujoco

from ppomux.envs.robocup.t1 import CYCLE, SUBSTEPS

_RESOURCES = files("rcsssmj") / "resources"


def robot_on_plane() -> mujoco.MjSpec:
    """The robot with the official world's physics options and ground, and nothing else of that world."""
    spec = mujoco.MjSpec.from_file(str(_RESOURCES / "robots" / "T1" / "robot.xml"))
    spec.option.timestep = CYCLE / SUBSTEPS
    # Air is a tenth of the cost, but without it the motion drifts from the official server's.
    spec.option.density, spec.option.viscosity = 1.2, 2e-5
    spec.worldbody.add_geom(name="ground", type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1])
    return spec


def add_copies(spec: mujoco.MjSpec, count: int) -> list[str]:
    """Add so many copies of the robot as it is now. Return the prefixes of all the robots' names, the first's too."""
    alone, prefixes = spec.copy(), [f"{n + 1}/" for n in range(count)]
    alone.delete(alone.geom("ground"))
    for n, prefix in enumerate(prefixes):
        spec.attach(alone.copy(), prefix=prefix, frame=spec.worldbody.add_frame(pos=(2 * n + 2, 0, 0)))
    return ["", *prefixes]


def add_ball(spec: mujoco.MjSpec) -> None:
    """Its pose and motion come last in the state, after the robot's."""
    world = mujoco.MjSpec.from_file(str(_RESOURCES / "environments" / "soccer" / "world.xml"))
    body, official = spec.worldbody.add_body(name="ball", pos=world.body("ball").pos), world.geom("ball")
    body.add_freejoint()
    names = ("name", "size", "mass", "friction", "condim", "priority", "solref", "rgba")
    body.add_geom(**{name: getattr(official, name) for name in names})
