"""`ppomux export`"""

from dataclasses import dataclass
from pathlib import Path

import tyro

from ppomux.algos.support import checkpoint, loading, wiring
from ppomux.algos.support.files import write_atomically
from ppomux.algos.support.flags import FilePath, PathText
from ppomux.exports.arrays import to_npz
from ppomux.exports.graph import to_onnx
from ppomux.net.errors import PpomuxError


@dataclass
class Options:
    """Write a policy as one self-contained file that takes raw observations and gives legal actions."""

    run: tyro.conf.Positional[PathText]
    """a checkpoint, or a run folder (its best.pt, or else its last.pt)"""
    out: FilePath = Path("policy.onnx")
    """an .onnx file, or an .npz file of plain layers for agents that have only NumPy"""
    algorithm: PathText | None = None
    """the file that trained the run, if that was not a stock one"""


def main(options: Options) -> None:
    if options.out.suffix not in (".onnx", ".npz"):
        raise PpomuxError(f"--out must end in .onnx or .npz, got {options.out}")
    path = checkpoint.locate(options.run)
    saved = checkpoint.load(path)
    agent = loading.load_agent(saved, path, options.algorithm)
    metadata = {
        "env_id": saved["args"]["env_id"],
        "action_repeat": saved["args"]["action_repeat"],
        **{key: saved[key] for key in ("step", "observation_space", "action_space")},
        **{key: value for key, value in saved["description"].items() if key != wiring.KEY},
    }
    convert = to_onnx if options.out.suffix == ".onnx" else to_npz
    write_atomically(options.out, convert(agent, checkpoint.spaces(saved)[0], metadata))
    print(f"Wrote {options.out} from {loading.provenance(saved, path)}")
