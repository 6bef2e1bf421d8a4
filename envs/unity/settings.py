"""Unity-v0's `--env-kwargs`."""

import os
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ppomux.envs.values import plain
from ppomux.net.errors import PpomuxError

ENV_ID = "Unity-v0"


class Settings(msgspec.Struct, forbid_unknown_fields=True):
    path: str | None = None  # of a build; without one, the editor plays
    behavior: str | None = None
    time_scale: Annotated[float, msgspec.Meta(ge=1, le=100)] = 20.0  # Unity would raise a smaller one to 1
    parameters: dict[Annotated[str, msgspec.Meta(pattern="^[ -~]+$")], float] = {}
    side_channels: str | list[str] = []
    graphics: bool | None = None  # if None: only for a game that has a camera
    areas: Annotated[int, msgspec.Meta(ge=1, le=10_000)] | None = None  # for a TrainingAreaReplicator
    args: str | list[str] = []  # for the build's command line
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)] = 5004  # the port that the editor dials


def read(kwargs: dict[str, Any]) -> Settings:
    try:
        settings = msgspec.convert(plain(kwargs, "env_kwargs"), Settings)
    except msgspec.ValidationError as error:
        wrong = str(error).replace("`", "").replace("$.", "")
        raise PpomuxError(
            f"bad --env-kwargs: {wrong} (Unity-v0 takes {', '.join(Settings.__struct_fields__)})"
        ) from None
    if settings.path is not None:
        path = Path(settings.path).expanduser().absolute()
        if path.suffix == ".app":  # a macOS build is a folder
            path = next(path.glob("Contents/MacOS/*"), path)
        if not path.is_file():
            raise PpomuxError(f"there is no game at {path}: path must name a build's executable, such as Game.x86_64")
        if not os.access(path, os.X_OK):
            raise PpomuxError(f"{path} may not be run: try chmod +x on it")
        settings.path = str(path)
    return settings
