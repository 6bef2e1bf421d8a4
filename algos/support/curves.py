"""A run's curves: TensorBoard event files, and their mirror in Weights & Biases."""

import logging
import os
import time
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from ppomux.algos.support.options import RunArgs
from ppomux.net.errors import PpomuxError, optional


class CurveWriter:
    """Writes in the caller's thread, unlike `SummaryWriter`: a full disk is a plain error, a kill loses nothing."""

    def __init__(self, folder: Path, step: int, args: RunArgs, flags: dict[str, Any]) -> None:
        self._wandb = _start_wandb(folder, args, flags) if args.track else None
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._records = RecordWriter(self._path.open("xb", buffering=0))
        self._write(file_version="brain.Event:2")
        # Tells readers to drop what an earlier, killed attempt logged after the checkpoint that we resume.
        self._write(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def add(self, step: int, scalars: dict[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write(step=step, summary=Summary(value=values))
        if self._wandb:
            self._wandb.log(scalars | {"global_step": step})

    def __enter__(self) -> "CurveWriter":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._records.close()
        if self._wandb:
            self._wandb.finish(exit_code=int(failure is not None))

    def _write(self, **fields: Any) -> None:
        try:
            self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        except OSError as error:
            raise PpomuxError(f"cannot write {self._path}: {error.strerror}") from None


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


class Point(NamedTuple):
    step: int
    value: float
    time: float


def read_curves(folder: Path) -> dict[str, list[Point]]:
    """Every scalar of a run, by tag, through all its resumptions."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator  # slow to import

    if not folder.is_dir():
        return {}
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it warns of every resumption
    events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
    curves = {
        tag: [Point(e.step, e.value, e.wall_time) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }
    return {tag: points for tag, points in curves.items() if points}
