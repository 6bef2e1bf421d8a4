"""`ppomux export`"""

import sys
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import tyro

from ppomux.algos.support import checkpoint, wiring
from ppomux.algos.support.agent import load_agent
from ppomux.algos.support.flags import FilePath, PathText
from ppomux.algos.support.folder import check_output, write_output
from ppomux.algos.support.spaces import probes
from ppomux.envs.catalog import SOCCER
from ppomux.envs.factory import make_task
from ppomux.envs.literals import parse_pairs
from ppomux.envs.recipe import SETTINGS
from ppomux.envs.registry import find_spec, robot_task
from ppomux.envs.robocup.task import Task
from ppomux.exports.arrays import to_npz
from ppomux.exports.graph import to_onnx
from ppomux.exports.skill import to_skill
from ppomux.exports.soccer import to_player
from ppomux.exports.unity import to_unity
from ppomux.net.errors import PpomuxError


@dataclass
class Options:
    """Write a policy as one self-contained file that takes raw observations and gives legal actions."""

    run: tyro.conf.Positional[PathText] = ""
    """a checkpoint, or a run folder"""
    out: FilePath = Path("policy.onnx")
    """an .onnx file, or an .npz file of plain layers for agents that have only NumPy"""
    skill: bool = False
    """put a robot task's controller into the .onnx file too: it then takes sensors, and gives motor commands.
    For T1Soccer-v0 it takes percepts, and gives the skills' commands"""
    unity: bool = False
    """write the .onnx file with the inputs and outputs that ML-Agents 3.0 or later expects in Unity"""
    algorithm: PathText | None = None
    """the file that trained the run, if that was not a stock one"""


def main(options: Options) -> None:
    if options.out.suffix not in (".onnx", ".npz"):
        raise PpomuxError(f"--out must end in .onnx or .npz, got {options.out}")
    if options.skill + options.unity + (options.out.suffix == ".npz") > 1:
        raise PpomuxError("--skill or --unity writes an .onnx file: give only one of them, and no .npz")
    if not options.run:
        raise PpomuxError("name a run or a checkpoint")
    check_output(options.out, options.out.suffix)
    saved = checkpoint.choose(options.run)
    agent, space, description = load_agent(saved, options.algorithm), checkpoint.spaces(saved)[0], saved["description"]
    metadata = {
        name: saved["args"][name] for name in ("env_id", *SETTINGS) if name in saved["args"] and name != "connect"
    }
    metadata["step"] = saved["step"]
    if options.skill and saved["args"]["env_id"] == SOCCER:
        data = to_player(agent, gym.spaces.flatdim(space), metadata)
    elif options.skill:
        data = to_skill(agent, _task(saved), description, metadata)
    elif options.unity:
        data = to_unity(agent, space, description)
    else:
        metadata |= {key: saved[key] for key in ("observation_space", "action_space")}
        metadata |= {
            key: value for key, value in description.items() if key not in (wiring.KEY, "fingerprint", "served")
        }
        if appended := wiring.Wiring.of(description).objectives:
            metadata["objectives_in_obs"] = 0 if "objective" in agent.inputs(probes(space), {}) else appended
        if wiring.Wiring.of(description).agents:
            metadata["agents_in_obs"] = description["lineup"]["agents"]
        metadata |= {"self_play": True} if saved["args"].get("self_play") else {}
        data = (to_onnx if options.out.suffix == ".onnx" else to_npz)(agent, space, metadata)
    write_output(options.out, data)
    print(
        f"Wrote {options.out} from {checkpoint.describe(saved)}" + ", for ML-Agents 3.0 or later" * options.unity,
        file=sys.stdout if options.out.is_file() else sys.stderr,
    )


def _task(saved: checkpoint.Checkpoint) -> Task:
    env_id = saved["args"]["env_id"]
    find_spec(env_id)
    if not (task_class := robot_task(env_id)):
        raise PpomuxError(f"--skill is for robot tasks, and {env_id} is not one")
    task = make_task(task_class, 1, parse_pairs(saved["args"]["env_kwargs"], "--env-kwargs"))
    checkpoint.check_spaces(saved, env_id, task.observation_space, task.action_space)
    return task
