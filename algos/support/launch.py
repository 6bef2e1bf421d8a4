"""From a command line to an algorithm's `main`."""

import argparse
import dataclasses
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tyro

from ppomux.algos.support import checkpoint, ranks
from ppomux.algos.support.failure import plain_errors
from ppomux.algos.support.folder import folder_of_job
from ppomux.algos.support.options import RunArgs, check
from ppomux.algos.support.stopping import Stop
from ppomux.envs.registry import env_name, tuned_defaults
from ppomux.net.errors import PpomuxError

A = TypeVar("A", bound=RunArgs)


def launch(args_class: type[A], main: Callable[[A], None], argv: Sequence[str] | None = None, prog: str = "") -> None:
    with plain_errors():
        try:
            ranks.join()
            main(parse(args_class, sys.argv[1:] if argv is None else argv, prog))
        except Stop as stop:  # before there was anything to save
            print(stop)
        finally:
            ranks.leave()


def parse(args_class: type[A], argv: Sequence[str], prog: str = "") -> A:
    """Flags override a resumed run's saved values or the env's tuned defaults, which override the class's own."""
    scout = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("env-id", "resume", "init-from", "run-dir"):
        scout.add_argument(*{f"--{flag}", f"--{flag.replace('-', '_')}"}, nargs="?")
    early, _ = scout.parse_known_args(argv)
    # When torchrun restarts a job it repeats the first command line, which must now mean: go on.
    restarted = ranks.gather(folder_of_job(early.resume or early.run_dir) if ranks.rank() == 0 else None)[0]

    defaults: dict[str, Any] = {"env_id": early.env_id or args_class.env_id}
    if resume := restarted or early.resume:
        saved = _saved_args(checkpoint.latest(resume), args_class)
        if early.env_id and env_name(early.env_id) != env_name(saved["env_id"]):
            raise PpomuxError(f"{resume} is a run of {saved['env_id']}, not of {early.env_id}")
        defaults = saved | {"run_dir": None, "init_from": None}
    elif early.init_from:
        saved = _saved_args(checkpoint.locate(early.init_from), args_class)
        env_id = early.env_id or saved["env_id"]
        inherited = ["hidden", *(["env_kwargs", "action_repeat"] if env_id == saved["env_id"] else [])]
        defaults = tuned_defaults(env_id) | {name: saved[name] for name in inherited} | {"env_id": env_id}
    else:
        defaults |= tuned_defaults(defaults["env_id"])

    args = tyro.cli(args_class, args=list(argv), default=from_values(args_class, defaults), prog=prog or None)
    if restarted:
        args = dataclasses.replace(args, resume=restarted, init_from=None, run_dir=None)
    if args.resume and args.run_dir and Path(args.run_dir).resolve() != Path(args.resume).resolve():
        raise PpomuxError("--resume continues in the run's own folder: for a new folder use --init-from")
    check(args)
    return args


def from_values(args_class: type[A], values: dict[str, Any]) -> A:
    """Build arguments from a dict. Flags that it lacks get their defaults; those the class lacks are skipped."""
    known: dict[str, Any] = {}
    for field in dataclasses.fields(args_class):
        if field.name in values:
            value = values[field.name]
            lone = isinstance(field.default, tuple) and isinstance(value, int | float)  # as in ent_coef=0.01
            known[field.name] = (value,) if lone else value
    return args_class(**known)


def _saved_args(path: Path, args_class: type[RunArgs]) -> dict[str, Any]:
    saved = checkpoint.load_on_all_ranks(path)
    if saved["algorithm"] != args_class.algorithm:
        raise PpomuxError(f"{path} was trained by algos/{saved['algorithm']}.py, not algos/{args_class.algorithm}.py")
    return saved["args"]
