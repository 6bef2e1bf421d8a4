"""The checkpoint format: plain values and tensors, so that loading never runs code. docs/runs.md lists its keys."""

import io
import os
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path, PosixPath
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from ppomux.algos.support import migrations, ranks
from ppomux.algos.support.agent import Agent
from ppomux.envs.batches import one_line
from ppomux.envs.spaces_json import space_from_json
from ppomux.envs.values import plain
from ppomux.net.errors import PpomuxError

FORMAT_VERSION = 2
_KEYS = "algorithm args step agent optimizer observation_space action_space description best_return recent_episodes"
Checkpoint = dict[str, Any]
# Format 1 let NumPy's values and paths in. These build only data.
_DATA_TYPES: list[Any] = [
    *(example.__reduce__()[0] for example in (np.float64(), np.empty(0))),
    *(np.ndarray, np.dtype, PosixPath),
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"},
]


def serialize(contents: Checkpoint) -> bytes:
    if not finite(contents["agent"]) or not finite(contents["optimizer"]):
        raise PpomuxError("the weights are no longer finite, so they were not saved")
    contents["optimizer"]["param_groups"] = plain(contents["optimizer"]["param_groups"], "the optimiser")
    buffer = io.BytesIO()
    torch.save({"format": "ppomux", "format_version": FORMAT_VERSION, **contents}, buffer)
    return buffer.getvalue()


def finite(state: Any) -> bool:
    if isinstance(state, dict):
        return all(map(finite, state.values()))
    return not isinstance(state, torch.Tensor) or bool(state.isfinite().all())


def locate(run_or_file: str | os.PathLike) -> Path:
    """A checkpoint file itself, or a run folder's best."""
    path = Path(run_or_file).expanduser()
    return path / "best.pt" if (path / "best.pt").exists() else latest(path)


def latest(run_or_file: str | os.PathLike) -> Path:
    """A checkpoint file itself, or a run folder's last."""
    path = Path(run_or_file).expanduser()
    return path if path.is_file() or (path.suffix == ".pt" and not path.is_dir()) else path / "last.pt"


def load(path: Path) -> Checkpoint:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise PpomuxError(f"cannot read the checkpoint {path}: {error.strerror}") from None
    if data and not b"PK\3\4".startswith(data[:4]):
        raise PpomuxError(f"{path} is not a ppomux checkpoint")
    try:
        intact = zipfile.ZipFile(io.BytesIO(data)).testzip() is None  # torch itself does not read the checksums
    except Exception:
        intact = False
    if not intact:
        raise PpomuxError(f"{path} is truncated or damaged")
    try:
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(_DATA_TYPES):
            contents = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception:
        contents = None
    if not isinstance(contents, dict) or contents.get("format") != "ppomux":
        raise PpomuxError(f"{path} is not a ppomux checkpoint")
    if (version := contents.get("format_version")) not in (1, FORMAT_VERSION):
        raise PpomuxError(f"{path} has format version {version}, and this ppomux reads 1 and 2: upgrade it")
    if missing := [key for key in (_KEYS + " origin signature" * (version > 1)).split() if key not in contents]:
        raise PpomuxError(f"{path} is damaged: it has no {missing[0]}")
    return migrations.from_format_1(contents, path) if version == 1 else contents


def load_on_all_ranks(path: Path) -> Checkpoint:
    """Rank 0 reads the file and passes it on, so other hosts need no copy."""
    result: Checkpoint | PpomuxError | None = None
    if ranks.rank() == 0:
        try:
            result = load(path)
        except PpomuxError as error:
            result = error
    result = ranks.gather(result)[0]
    if isinstance(result, PpomuxError):
        raise result
    assert result is not None
    return result


def spaces(saved: Checkpoint) -> tuple[gym.Space, gym.Space]:
    return space_from_json(saved["observation_space"]), space_from_json(saved["action_space"])


def check_spaces(saved: Checkpoint, env_id: str, observation_space: gym.Space, action_space: gym.Space) -> None:
    for kind, theirs, ours in zip(
        ("observations", "actions"), spaces(saved), (observation_space, action_space), strict=True
    ):
        if theirs != ours:
            raise PpomuxError(
                f"the checkpoint is from {saved['args']['env_id']}, with {kind} {one_line(theirs)}, "
                f"but {env_id} has {one_line(ours)}"
            )


def restore_weights(agent: Agent, saved: Checkpoint, but: Sequence[str] = ()) -> None:
    """Load all weights, except those with a word of `but` in their name."""
    ours = agent.state_dict()
    theirs = {name: tensor for name, tensor in saved["agent"].items() if not any(word in name for word in but)}
    if saved["format_version"] == 1:  # it has no inputs for the critic alone, and so nothing that scales them
        but = [*but, "critic_normalizer"]
    theirs |= {name: tensor for name, tensor in ours.items() if any(word in name for word in but)}
    for name in ours | theirs:
        there, here = (tuple(state[name].shape) if name in state else "absent" for state in (theirs, ours))
        if there != here:
            hidden = " ".join(map(str, saved["args"].get("hidden", ())))
            raise PpomuxError(
                f"the checkpoint's network (--hidden {hidden}) has another shape: "
                f"{name} is {there} there and {here} here"
            )
    agent.load_state_dict(theirs)


def another_network(path: Path, saved: Checkpoint) -> PpomuxError:
    return PpomuxError(
        f"the network that trained {path} has the shape of this one, but computes something else. Name the "
        f"{saved['origin']['file']} of that time with --algorithm FILE.py (the run folder's source/ has a copy)"
    )
