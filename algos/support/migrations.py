"""Brings an older checkpoint to today's format, in memory, so that it acts and trains as it did."""

import dataclasses
import hashlib
import json
import re
from pathlib import Path
from typing import Any

from ppomux.algos.support import wiring
from ppomux.envs.values import plain

_FORMAT_1_FILES = {  # the SHA-256 of the two algorithm files that were released with it
    "922f01df5aba981abaea3bfe4f3742e6f6c73fc97867d20b86e7718b133d13f8",
    "fe674ec2cd77a3846f033477fb9d2f6d4340a5bf88cd7e94ee8f95c93e690016",
}


def from_format_1(saved: dict[str, Any], path: Path) -> dict[str, Any]:
    saved |= {key: plain(saved[key], key) for key in ("args", "description", "best_return", "recent_episodes")}
    args = saved["args"]
    args["env_kwargs"] = _env_kwargs(args.get("env_kwargs", ()))
    args |= {"desired_kl": None, "critic_norm": False, "bounds_coef": 0.0}
    saved["description"][wiring.KEY] = dataclasses.asdict(wiring.FORMAT_1)
    return saved | {"origin": _origin(saved["algorithm"], path), "signature": None}


def _env_kwargs(items: tuple[str, ...]) -> tuple[str, ...]:
    """Spell the items so that they keep their values. Whatever was not JSON was text, such as `1,2`."""
    spelled = []
    for item in items:
        key, equals, value = item.partition("=")
        if equals and key.isidentifier() and not re.fullmatch(r"True|False|None|[-+]?(\.[0-9]+|[0-9]+\.)", value):
            try:
                item = f"{key}={json.loads(value)!r}"
            except ValueError:
                item = f"{key}={value!r}"
        spelled.append(item)
    return tuple(spelled)


def _origin(algorithm: str, path: Path) -> dict[str, Any]:
    """Format 1 does not say which file trained it, but its run folder has that file's text."""
    folder = path.parent.parent if path.parent.name == "checkpoints" else path.parent
    for file in sorted(folder.glob("source/*.py")):
        text = file.read_bytes().replace(b"\r\n", b"\n")
        digest = hashlib.sha256(text).hexdigest()
        if b"with Run(" in text and digest not in _FORMAT_1_FILES:
            return {"file": file.name, "sha256": digest, "stock": False}
    return {"file": f"{algorithm}.py", "sha256": None, "stock": algorithm in ("ppo_continuous", "ppo_hybrid")}
