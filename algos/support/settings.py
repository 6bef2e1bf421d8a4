"""Where a run's flags come from. Each layer overrides the one before:

the algorithm's defaults, the env's tuned ones or an earlier run's, a config file, and what the user gives directly.
"""

import difflib
import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from ppomux.algos.support import checkpoint, flags, origin, ranks
from ppomux.algos.support.console import warn_once
from ppomux.algos.support.folder import folder_of_job
from ppomux.algos.support.options import RunArgs
from ppomux.envs.registry import env_name, tuned_defaults
from ppomux.net.address import parse_addresses
from ppomux.net.errors import PpomuxError

A = TypeVar("A", bound=RunArgs)
MAX_CONFIG_BYTES = 1 << 20
_OF_THE_NETWORK = ("hidden", "norm_obs", "critic_norm", "memory")  # what --init-from inherits
_OF_THE_ENV = ("env_kwargs", "wrappers", "env_index", "action_repeat", "envs_per_server", "step_timeout")  # if the same


def resolve(args_class: type[A], given: Mapping[str, Any]) -> A:
    """The checked flags of a run, from those that the user gave."""
    given = _known(args_class, given, "")
    if given.get("config"):
        given = _layered(args_class, _read_config(args_class, Path(given["config"])), given)
    # When torchrun restarts a job it repeats the first command line, which must now mean: go on.
    folder = given.get("resume") or given.get("run_dir")
    if restarted := ranks.gather(folder_of_job(folder) if ranks.rank() == 0 else None)[0]:
        given |= {"resume": restarted, "init_from": None, "run_dir": None}
    args = from_values(args_class, _layered(args_class, _defaults(args_class, given), given))
    if "physics" not in given and (args.server != "fast" or args.connect):
        args.physics = "exact"  # which every server has
    vars(args)["given"] = frozenset(given)
    if args.resume and args.run_dir and Path(args.run_dir).resolve() != Path(args.resume).resolve():
        raise PpomuxError("--resume continues in the run's own folder: for a new folder use --init-from")
    flags.check(args)
    if args.connect is not None:
        parse_addresses(args.connect)
    flags.parse_size(args.memory_limit)
    args.env_options()
    return args


def shown_defaults(args_class: type[A], early: Mapping[str, Any]) -> A:
    """What `--help` shows, given the few flags that choose the other flags' defaults."""
    given = _known(args_class, early, "")
    if given.get("config"):
        given = _layered(args_class, _read_config(args_class, Path(given["config"])), given)
    return from_values(args_class, _layered(args_class, _defaults(args_class, given), given))


def from_values(args_class: type[A], values: Mapping[str, Any]) -> A:
    """Build arguments from a dict. Flags that it lacks get their defaults; those the class lacks are skipped."""
    return args_class(**_layered(args_class, values, {}))


def tuned_for(args_class: type[RunArgs], env_id: str) -> dict[str, Any]:
    tuned = tuned_defaults(env_id)
    if args_class.tuned is None:
        return tuned
    return {name: value for name, value in tuned.items() if name in (*args_class.tuned, *_OF_THE_ENV, "physics")}


def _defaults(args_class: type[RunArgs], given: Mapping[str, Any]) -> dict[str, Any]:
    if resume := given.get("resume"):
        saved = _saved_args(checkpoint.latest(resume), args_class)
        if env_name(given.get("env_id", saved["env_id"])) != env_name(saved["env_id"]):
            raise PpomuxError(f"{resume} is a run of {saved['env_id']}, not of {given['env_id']}")
        return saved | {"run_dir": None, "init_from": None, "config": None}
    start = given.get("init_from")
    saved = _saved_args(checkpoint.locate(start), args_class, only_weights=True) if start else {}
    env_id = given.get("env_id") or saved.get("env_id", args_class.env_id)
    inherited = [*_OF_THE_NETWORK, *(_OF_THE_ENV if env_name(env_id) == env_name(saved.get("env_id", "")) else ())]
    tuned = tuned_for(args_class, env_id)
    for name in tuned.keys() - flags.declared(args_class).keys():
        warn_once(f"{env_id} has a default for {name}, which {args_class.algorithm} has no flag for")
    return tuned | {name: saved[name] for name in inherited if name in saved} | {"env_id": env_id}


def _saved_args(path: Path, args_class: type[RunArgs], *, only_weights: bool = False) -> dict[str, Any]:
    saved = checkpoint.load_on_all_ranks(path)
    theirs, ours = saved["algorithm"], args_class.algorithm
    if theirs != ours and not (only_weights and origin.agent_of(theirs) == origin.agent_of(ours)):
        raise origin.other_algorithm(path, saved, f"algos/{args_class.algorithm}.py")
    return saved["args"]


def _layered(args_class: type[RunArgs], below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    kinds = flags.declared(args_class)
    values = {name: flags.convert(name, value, kinds[name]) for name, value in below.items() if name in kinds}
    for name, value in above.items():
        if flags.Pairs in flags.marks(kinds[name]):
            value = (*(item for item in values.get(name, ()) if item not in value), *value)
        values[name] = value
    return values


def _known(args_class: type[RunArgs], given: Mapping[str, Any], where: str) -> dict[str, Any]:
    kinds, values = flags.declared(args_class), {}
    for key, value in given.items():
        if (name := key.replace("-", "_")) not in kinds:
            close = difflib.get_close_matches(name, kinds, 1)
            raise PpomuxError(f"unknown flag {key!r}{where}" + (f": did you mean {close[0]}?" if close else ""))
        if name in values:
            raise PpomuxError(f"{name} is given twice{where}")
        values[name] = flags.convert(name, value, kinds[name])
    return values


def _read_config(args_class: type[RunArgs], path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
        if len(data) > MAX_CONFIG_BYTES:
            raise ValueError("it is larger than 1 MiB")
        values = (json if path.suffix.lower() == ".json" else tomllib).loads(data.decode("utf-8-sig"))
        if not values or not isinstance(values, dict):
            raise ValueError("it holds no flags by name")
    except UnicodeError:
        raise PpomuxError(f"cannot use the config {path}: save it as UTF-8") from None
    except (OSError, RecursionError, ValueError) as error:
        raise PpomuxError(f"cannot use the config {path}: {getattr(error, 'strerror', error)}") from None
    if {"run_dir", "resume", "keep_checkpoints"} <= values.keys():  # a run wrote it: repeat that run in a new folder
        values |= {"run_dir": None, "resume": None, "config": None}
    if values.pop("config", None):
        raise PpomuxError(f"cannot use the config {path}: it names another config")
    return _known(args_class, values, f" in {path}")
