"""`ppomux export`"""

from dataclasses import dataclass
from pathlib import Path

import tyro

from ppomux.algos.support import checkpoint, loading, wiring
from ppomux.algos.support.files import write_atomically
from ppomux.algos.support.flags import FilePath, PathText
from ppomux.commands.subject import EXPORTED_FLAGS
from ppomux.envs.factory import make_task
from ppomux.envs.literals import parse_pairs
from ppomux.envs.registry import find_spec, robot_task
from ppomux.envs.robocup.task import Task
from ppomux.exports.arrays import to_npz
from ppomux.exports.graph import to_onnx
from ppomux.exports.skill import to_skill
from ppomux.exports.unity import to_unity
from ppomux.net.errors import PpomuxError


@dataclass
class Options:
    """Write a policy as one self-contained file that takes raw observations and gives legal actions."""

    run: tyro.conf.Positional[PathText]
    """a checkpoint, or a run folder (its best.pt, or else its last.pt)"""
    out: FilePath = Path("policy.onnx")
    """an .onnx file, or an .npz file of plain layers for agents that have only NumPy"""
    skill: bool = False
    """put a robot task's controller into the .onnx file too: it then takes sensors, and gives motor commands"""
    unity: bool = False
    """write the .onnx file with the inputs and outputs that ML-Agents' inference in Unity expects"""
    algorithm: PathText | None = None
    """the file that trained the run, if that was not a stock one"""


def main(options: Options) -> None:
    if options.out.suffix not in (".onnx", ".npz"):
        raise PpomuxError(f"--out must end in .onnx or .npz, got {options.out}")
    if options.skill + options.unity + (options.out.suffix == ".npz") > 1:
        raise PpomuxError("--skill or --unity writes an .onnx file: give only one of them, and no .npz")
    path = checkpoint.locate(options.run)
    saved = checkpoint.load(path)
    agent = loading.load_agent(saved, path, options.algorithm)
    metadata = {
        **{name: saved["args"].get(name, ()) for name in EXPORTED_FLAGS},
        **{key: saved[key] for key in ("step", "observation_space", "action_space")},
        **{key: value for key, value in saved["description"].items() if key != wiring.KEY},
    }
    if options.skill:
        kept = ("env_id", "step", "cycle_seconds", "joint_order")
        data = to_skill(agent, _task(saved), {key: value for key, value in metadata.items() if key in kept})
    elif options.unity:
        data = to_unity(agent, checkpoint.spaces(saved)[0], saved["description"])
    else:
        data = (to_onnx if options.out.suffix == ".onnx" else to_npz)(agent, checkpoint.spaces(saved)[0], metadata)
    write_atomically(options.out, data)
    print(f"Wrote {options.out} from {loading.provenance(saved, path)}")


def _task(saved: checkpoint.Checkpoint) -> Task:
    env_id = saved["args"]["env_id"]
    find_spec(env_id)
    if not (task_class := robot_task(env_id)):
        raise PpomuxError(f"--skill is for robot tasks, and {env_id} is not one")
    task = make_task(task_class, 1, parse_pairs(saved["args"]["env_kwargs"], "--env-kwargs"))
    checkpoint.check_spaces(saved, env_id, task.observation_space, task.action_space)
    return task
