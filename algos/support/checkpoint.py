"""The checkpoint format, and the migrations from older ones. docs/runs.md lists its keys.

A checkpoint holds plain values and tensors, so that loading one never runs code.
"""

import hashlib
import io
import json
import os
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path, PosixPath
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from ppomux.algos.support import ranks, wiring
from ppomux.envs.batches import difference
from ppomux.envs.catalog import BUILT_IN
from ppomux.envs.spaces_json import space_from_json
from ppomux.envs.values import plain
from ppomux.net.errors import PpomuxError

FORMAT_VERSION = 3
Checkpoint = dict[str, Any]  # once loaded, it also has the `path` that it came from
# Flags that earlier releases and copies of their files lack, each with the value at which those learn.
ADDED_FLAGS = {"bounds_coef": 0.0, "optimizer": "adam", "noise_fade": 0.0}
_KEYS = "algorithm args step agent optimizer observation_space action_space description best_return recent_episodes"
# Format 1 let NumPy's values and paths in. These build only data.
_DATA_TYPES: list[Any] = [
    *(example.__reduce__()[0] for example in (np.float64(), np.empty(0))),
    *(np.ndarray, np.dtype, PosixPath),
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"},
]
_FORMAT_1_FILES = {  # the SHA-256 of the two algorithm files that were released with it
    "922f01df5aba981abaea3bfe4f3742e6f6c73fc97867d20b86e7718b133d13f8",
    "fe674ec2cd77a3846f033477fb9d2f6d4340a5bf88cd7e94ee8f95c93e690016",
}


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


def load(path: Path) -> Checkpoint:
    """Read a file, and bring it to today's format in memory."""
    try:
        data = io.BytesIO(path.read_bytes())
    except OSError as error:
        raise PpomuxError(f"cannot read the checkpoint {path}: {error.strerror}") from None
    try:
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(_DATA_TYPES):
            if zipfile.ZipFile(data).testzip():  # torch itself does not read the checksums
                raise ValueError
            data.seek(0)
            saved = torch.load(data, map_location="cpu", weights_only=True)
        version = saved["format_version"] if saved["format"] == "ppomux" else None
    except Exception:
        raise PpomuxError(f"{path} is not a ppomux checkpoint, or is truncated or damaged") from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise PpomuxError(f"{path} has format version {version}, and this ppomux reads up to {FORMAT_VERSION}")
    if missing := [key for key in (_KEYS + " origin signature" * (version != 1)).split() if key not in saved]:
        raise PpomuxError(f"{path} is damaged: it has no {missing[0]}")
    saved["path"] = path
    for migrate in (_from_format_1, _from_format_2)[int(version or 0) - 1 :]:
        migrate(saved)
    saved["args"] = ADDED_FLAGS | saved["args"]
    return saved


def last_of(run_or_file: str | os.PathLike) -> Path:
    path = Path(run_or_file).expanduser()
    return path if path.is_file() or (path.suffix == ".pt" and not path.is_dir()) else path / "last.pt"


def choose(run_or_file: str | os.PathLike) -> Checkpoint:
    """A checkpoint file itself. Of a run folder its last, unless that knows best.pt to be clearly better."""
    path, best = last_of(run_or_file), Path(run_or_file).expanduser() / "best.pt"
    if not best.is_file():
        return load(path)
    if not path.exists():
        return load(best)
    last = load(path)
    if (record := last.get("best")) and record["ahead"]:
        earlier = load(best)
        if record["step"] in (None, earlier["step"]):  # otherwise last.pt has been rolled back to another history
            return earlier | {"last_step": last["step"]}
    return last


def to_start_from(resume: str | None, init_from: str | None) -> Checkpoint:
    """What a run goes on from, or {}. Rank 0 reads it and passes it on, so other hosts need no copy."""
    result: Checkpoint | PpomuxError = {}
    try:
        if ranks.rank() == 0:
            result = load(last_of(resume)) if resume else choose(init_from) if init_from else {}
    except PpomuxError as error:
        result = error
    if isinstance(result := ranks.gather(result)[0], PpomuxError):
        raise result
    return result


def describe(saved: Checkpoint) -> str:
    """Which weights these are."""
    text, last = f"{saved['path']}, step {saved['step']:,}", saved.get("last_step", saved["step"])
    return text if last == saved["step"] else f"{text} (it evaluated better than last.pt, at step {last:,})"


def knows_env(saved: Checkpoint) -> bool:
    """Whether it holds all of its env's arguments. A server of --connect may have kept its own to itself."""
    return bool(saved) and (not saved["args"].get("connect") or "served" in saved["description"])


def spaces(saved: Mapping[str, Any]) -> tuple[gym.Space, gym.Space]:
    return space_from_json(saved["observation_space"]), space_from_json(saved["action_space"])


def check_spaces(saved: Checkpoint, env_id: str, observation_space: gym.Space, action_space: gym.Space) -> None:
    for kind, theirs, ours in zip(
        ("observations", "actions"), spaces(saved), (observation_space, action_space), strict=True
    ):
        if words := difference(theirs, ours):
            raise PpomuxError(
                f"the checkpoint is from {saved['args']['env_id']}, with {kind} {words[0]}, but {env_id} has {words[1]}"
            )


def with_todays_names(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Stored flags may name modules of ours that have moved: the top-level `envs`, and the OpenSim wrapper."""
    flags = dict(flags)
    if (old := re.fullmatch(r"(?:ppomux\.)?envs(?:\.[\w.]+)?:(.+)", str(flags.get("env_id")))) and old[1] in BUILT_IN:
        flags["env_id"] = old[1]
    if isinstance(flags.get("wrappers"), list | tuple):
        moved = r"^(?:ppomux\.)?envs\.(?=opensim_stride[:.])"
        flags["wrappers"] = tuple(re.sub(moved, "ppomux.envs.games.", str(text)) for text in flags["wrappers"])
    return flags


def _from_format_2(saved: Checkpoint) -> None:
    joined = saved["description"][wiring.KEY] = wiring.BEFORE_FORMAT_3 | saved["description"].get(wiring.KEY, {})
    saved["args"] = with_todays_names(saved["args"]) | {name: joined[name] for name in ("scale_actions", "critic_norm")}
    saved["best"] = {"step": None, "ahead": True}  # such a folder always meant its best.pt


def _from_format_1(saved: Checkpoint) -> None:
    saved |= {key: plain(saved[key], key) for key in ("args", "description", "best_return", "recent_episodes")}
    saved["args"]["env_kwargs"] = tuple(map(_format_1_item, saved["args"].get("env_kwargs", ())))
    saved["args"] |= {"desired_kl": None}
    saved["description"][wiring.KEY] = dict(vars(wiring.FORMAT_1))
    saved |= {"origin": _format_1_origin(saved["algorithm"], saved["path"]), "signature": None}


def _format_1_item(item: str) -> str:
    """Spell a KEY=VALUE item so that it keeps its value. Whatever was not JSON was text, such as `1,2`."""
    key, equals, value = item.partition("=")
    if not equals or not key.isidentifier() or re.fullmatch(r"True|False|None|[-+]?(\.[0-9]+|[0-9]+\.)", value):
        return item
    try:
        return f"{key}={json.loads(value)!r}"
    except ValueError:
        return f"{key}={value!r}"


def _format_1_origin(algorithm: str, path: Path) -> dict[str, Any]:
    """Format 1 does not say which file trained it, but its run folder has that file's text."""
    folder = path.parent.parent if path.parent.name == "checkpoints" else path.parent
    for file in sorted(folder.glob("source/*.py")):
        text = file.read_bytes().replace(b"\r\n", b"\n")
        digest = hashlib.sha256(text).hexdigest()
        if b"with Run(" in text and digest not in _FORMAT_1_FILES:
            return {"file": file.name, "sha256": digest, "stock": False}
    return {"file": f"{algorithm}.py", "sha256": None, "stock": algorithm in ("ppo_continuous", "ppo_hybrid")}
