"""What TensorBoard shows of a run, and its mirror in Weights & Biases."""

import io
import os
import shlex
import sys
import textwrap
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from ppomux.algos.support import settings
from ppomux.algos.support.folder import SETUP_EVENTS, write_atomically
from ppomux.algos.support.options import RunArgs
from ppomux.net.errors import PpomuxError, optional

FIRST_PAGE = {
    "Is it learning?": {
        "Return, with the middle 80% of episodes": [
            "Margin",
            ["charts/return_last_100", "charts/return_10th_percentile", "charts/return_90th_percentile"],
        ],
        "Evaluation, from worst to best episode": [
            "Margin",
            ["eval/episodic_return", "eval/episodic_min_return", "eval/episodic_max_return"],
        ],
        "Self-play's rating": ["Multiline", ["^self_play/rating$"]],
        "Win rate against fixed opponents": ["Multiline", ["^(eval|opponents)/.*/win_rate$"]],
    },
    "Is it healthy?": {  # within a part, TensorBoard puts charts with margins last
        "Reward terms, per step": ["Multiline", ["^rewards/", "^charts/reward_per_step$"]],
        "KL divergence of an update, and its target": ["Multiline", ["^losses/(approx|desired|target)_kl$"]],
        "Action noise, or the entropy of choices": ["Multiline", ["^policy/noise$", "^losses/discrete_entropy$"]],
        "Explained variance": ["Multiline", ["^losses/explained_variance$"]],
        "Seconds per iteration": ["Multiline", ["^time/(collecting|waiting|updating)$"]],
    },
}


class Board:
    """Writes in the caller's thread, unlike `SummaryWriter`: a full disk is a plain error, a kill loses nothing."""

    def __init__(self, folder: Path, step: int, args: RunArgs) -> None:
        flags = {"algorithm": args.algorithm} | settings.to_store(args)
        self._wandb = _start_wandb(folder, args, flags) if args.track else None
        _write_setup(folder, flags)
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._records = RecordWriter(self._path.open("xb", buffering=0))
        self._write(file_version="brain.Event:2")
        # Tells readers to drop what an earlier, killed attempt logged after the checkpoint that we resume.
        self._write(step=step + 1, session_log=SessionLog(status=SessionLog.START))
        every_flag = "\n".join(f"{name} = {value!r}" for name, value in flags.items())
        for tag, text in (
            ("command", f"{shlex.join(sys.orig_argv)}\n\n{settings.describe(args)}"),
            ("flags", every_flag),
        ):
            text = text.encode(errors="backslashreplace").decode()
            self._write(
                step=step + 1, summary=summary.text(tag, textwrap.indent(text, "    "))
            )  # as code, not Markdown
            if self._wandb:
                self._wandb.summary[tag] = text

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write(step=step, summary=Summary(value=values))
        self._mirror(step, scalars)

    def add_histograms(self, step: int, samples: Mapping[str, np.ndarray]) -> None:
        for tag, values in samples.items():
            self._write(step=step, summary=summary.histogram(tag, values, bins=40))
        if self._wandb:
            self._mirror(step, {tag: optional("wandb", "track").Histogram(values) for tag, values in samples.items()})

    def add_animation(self, step: int, tag: str, gif: bytes, size: tuple[int, int]) -> None:
        image = Summary.Image(width=size[0], height=size[1], colorspace=3, encoded_image_string=gif)
        self._write(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=image)]))
        if self._wandb:
            self._mirror(step, {tag: optional("wandb", "track").Video(io.BytesIO(gif), format="gif")})

    def __enter__(self) -> "Board":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._records.close()
        if self._wandb:
            self._wandb.finish(exit_code=int(failure is not None))

    def _mirror(self, step: int, values: Mapping[str, Any]) -> None:
        if self._wandb:
            self._wandb.log({**values, "global_step": step})

    def _write(self, **fields: Any) -> None:
        try:
            self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        except OSError as error:
            raise PpomuxError(f"cannot write {self._path}: {error.strerror}") from None


def _write_setup(folder: Path, flags: Mapping[str, Any]) -> None:
    """TensorBoard keeps a run's first HParams, so they have a file of their own, which a resumption replaces."""
    cells = {name: _cell(value) for name, value in flags.items() if name not in settings.HOUSEKEEPING}
    records = RecordWriter(file := io.BytesIO())
    parts = summary.custom_scalars(FIRST_PAGE), hparams_pb(cells, trial_id=str(folder))
    for event in (Event(file_version="brain.Event:2"), *(Event(summary=part) for part in parts)):
        event.wall_time = time.time()
        records.write(event.SerializeToString())
    write_atomically(folder / SETUP_EVENTS, file.getvalue())


def _cell(value: Any) -> bool | float | str:
    if isinstance(value, bool | int | float):
        return value
    text = " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return text.encode(errors="backslashreplace").decode()


def _start_wandb(folder: Path, args: RunArgs, flags: dict[str, Any]) -> Any:
    wandb = optional("wandb", "track")
    if not (id_file := folder / "wandb-id").exists():  # a resumed run goes on under the same id
        id_file.write_text(uuid.uuid4().hex)
    try:
        run = wandb.init(
            project=args.wandb_project_name,
            entity=args.wandb_entity,
            name=folder.name,
            id=id_file.read_text(),
            resume="allow" if args.resume else None,
            dir=folder,
            config=flags,
        )
    except wandb.Error as error:
        raise PpomuxError(f"Weights & Biases: {str(error).splitlines()[0]}") from None
    run.define_metric("*", step_metric="global_step")
    return run
