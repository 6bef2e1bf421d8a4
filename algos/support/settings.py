"""Where a run's flags come from. Each of these overrides the ones before it:

the algorithm's defaults, the env's tuned ones, an earlier run's, a config file, and what the user gives directly.
"""

import dataclasses
import json
import textwrap
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from ppomux.algos.support import agent, checkpoint, flags, folder, ranks
from ppomux.algos.support.log import warn_once
from ppomux.algos.support.options import RunArgs
from ppomux.envs import recipe
from ppomux.envs.literals import parse_size
from ppomux.envs.registry import env_name, tuned_defaults
from ppomux.envs.values import plain
from ppomux.net.address import parse_addresses
from ppomux.net.errors import PpomuxError

A = TypeVar("A", bound=RunArgs)
Layers = dict[str, Mapping[str, Any]]  # flags by their source, the weakest first
MAX_CONFIG_BYTES = 1 << 20
TUNED, GIVEN = "tuned for the env", "given"
# Flags that the weights depend on.
NETWORK = ("hidden", "memory", "norm_obs", "critic_norm", "scale_actions", "agent_ids")
# Flags that say where and how a run is kept and watched, and change nothing that it learns.
HOUSEKEEPING = (
    *("exp_name", "run_dir", "resume", "config", "checkpoint_interval", "keep_checkpoints", "eval_interval", "animate"),
    *("track", "wandb_project_name", "wandb_entity", "device", "cpus", "threads", "memory_limit"),
    *("connect", "envs_per_server", "env_index", "step_timeout", "server_memory_limit"),
)


def resolve(args_class: type[A], given: Mapping[str, Any]) -> A:
    """The checked flags of a run, from those that the user gave."""
    above: Layers = {GIVEN: (given := flags.converted(args_class, given))}
    if config := given.get("config"):
        above = {config: _read_config(args_class, Path(config))} | above
    chosen, _ = merge(args_class, above)
    if chosen.get("resume") and chosen.get("init_from"):
        raise PpomuxError("--init-from starts a new run and --resume continues one: give only one")
    if (resume := chosen.get("resume")) and Path(chosen.get("run_dir") or resume).resolve() != Path(resume).resolve():
        raise PpomuxError("--resume continues in the run's own folder: for a new folder use --init-from")
    if resume and folder.never_started(Path(resume)):
        first = _read_config(args_class, Path(resume, "args.json"))
        return resolve(args_class, first | chosen | {"resume": None, "run_dir": resume, "config": None})
    # When torchrun restarts a job it repeats the first command line, which must now mean: go on.
    if restarted := ranks.gather(folder.of_this_job(resume or chosen.get("run_dir")) if not ranks.rank() else None)[0]:
        above["torchrun's restart"] = {"resume": restarted}
        chosen["resume"] = restarted

    values, sources = merge(args_class, _below(args_class, chosen) | above)
    args = args_class(**values)
    vars(args)["sources"] = sources
    if "physics" not in chosen and (args.server != "fast" or (args.connect and sources.get("physics") == TUNED)):
        args.physics = "exact"  # which every server has
    _check(args)
    return args


def given_to(args: RunArgs) -> dict[str, Any]:
    """The flags that were chosen in an `Args` built by hand: those named, and those set to other values afterwards."""
    default = type(args)()
    values = {name: getattr(args, name) for name in flags.declared(type(args))}
    return {n: v for n, v in values.items() if n in args.named or repr(v) != repr(getattr(default, n))}


def from_values(args_class: type[A], values: Mapping[str, Any]) -> A:
    """Build arguments from a dict. Flags that it lacks get their defaults; those the class lacks are skipped."""
    return args_class(**merge(args_class, {GIVEN: values})[0])


def merge(options_class: type, layers: Layers) -> tuple[dict[str, Any], dict[str, str]]:
    """Each flag's value, and the name of the layer that had the last word on it."""
    kinds, values, sources = flags.declared(options_class), dict[str, Any](), {}
    for source, layer in layers.items():
        for name, value in flags.converted(options_class, {n: v for n, v in layer.items() if n in kinds}).items():
            if name in recipe.PAIRS:
                value = (*(item for item in values.get(name, ()) if item not in value), *value)
            values[name], sources[name] = value, source
    return values, sources


def keeps_noise(args: RunArgs) -> bool:
    """Whether a run began with the action noise of --init-from, rather than that of --init-log-std."""
    return bool(args.init_from) and (args.sources or {}).get("init_log_std", TUNED) == TUNED


def to_store(args: RunArgs) -> dict[str, Any]:
    """The flags as plain values. As a config they repeat the run, so a flag that was not in force is None."""
    unused = {"init_log_std": None} if keeps_noise(args) and hasattr(args, "init_log_std") else {}
    return {name: plain(getattr(args, name), name) for name in flags.declared(type(args))} | unused


def describe(args: RunArgs) -> str:
    """The flags that differ from the algorithm file's defaults, by where their values came from."""
    default, lines = type(args)(), dict[str, list[str]]()
    for name in flags.declared(type(args)):
        if (value := getattr(args, name)) != getattr(default, name):
            shown = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
            shown = shown if len(shown) <= 80 else f"{shown[:77]}..."
            lines.setdefault((args.sources or {}).get(name, GIVEN), []).append(f"{name}={shown}")
    how: dict[str, Any] = {"initial_indent": "  ", "subsequent_indent": "    ", "break_on_hyphens": False}
    wrapped = [textwrap.fill(f"{source}:  {'  '.join(items)}", 118, **how) for source, items in lines.items()]
    return "\n".join(
        [f"Training {args.env_id} with the defaults of {args.algorithm}{', except' * any(lines)}", *wrapped]
    )


def _below(args_class: type[RunArgs], chosen: Mapping[str, Any]) -> Layers:
    """The layers between the algorithm's defaults and what the user has chosen."""
    if not (earlier := checkpoint.to_start_from(chosen.get("resume"), chosen.get("init_from"))):
        return {TUNED: _tuned(args_class, chosen.get("env_id") or args_class.env_id)}
    saved, theirs, ours = earlier["args"], earlier["algorithm"], args_class.algorithm
    if theirs != ours and (chosen.get("resume") or agent.owner(theirs) != agent.owner(ours)):
        raise agent.other_algorithm(earlier, f"algos/{ours}.py")
    inherited = recipe.inherit(saved, chosen)
    same_env = env_name(inherited["env_id"]) == env_name(saved["env_id"])
    if resume := chosen.get("resume"):
        if not same_env:
            raise PpomuxError(f"{resume} is a run of {saved['env_id']}, not of {chosen['env_id']}")
        return {"the resumed run": saved | {"run_dir": None, "config": None}}
    tuned = _tuned(args_class, inherited["env_id"])
    # The critic has learned returns for one γ, which stays unless another env is tuned for another.
    learned = [*NETWORK, "gamma"] if same_env or "gamma" not in tuned else NETWORK
    return {TUNED: tuned, "the run of --init-from": inherited | {n: saved[n] for n in learned if n in saved}}


def _tuned(args_class: type[RunArgs], env_id: str) -> dict[str, Any]:
    tuned = tuned_defaults(env_id)
    if args_class.tuned is not None:
        return {n: value for n, value in tuned.items() if n in (*args_class.tuned, *recipe.SETTINGS, "scale_actions")}
    for name in tuned.keys() - flags.declared(args_class).keys():
        if (name, tuned[name]) not in checkpoint.ADDED_FLAGS.items():  # that is how it learns anyway
            warn_once(f"{env_id} has a default for {name}, which {args_class.algorithm} has no flag for")
    return tuned


def _check(args: RunArgs) -> None:
    """Refuse what no single flag's type can, before anything is started."""
    rows = args.num_envs * args.num_steps
    for name, kind in flags.declared(type(args)).items():
        if kind == flags.Minibatches and (count := getattr(args, name)) > rows:
            raise PpomuxError(
                f"{flags.flag(name)} {count} is more than a rollout's {rows} steps (--num-envs × --num-steps)"
            )
    if args.stop_at_return is not None and not args.eval_interval:
        raise PpomuxError("--stop-at-return needs evaluations, but --eval-interval is 0")
    if args.self_play and args.agents:
        raise PpomuxError("--self-play takes every side in turn, so it cannot have --agents")
    if args.eval_opponent and not (args.self_play or args.opponent):
        raise PpomuxError("--eval-opponent is for a run with --self-play or --opponent")
    if args.connect is not None:
        if (args.sources or {}).get("env_index") == GIVEN and args.env_index:
            raise PpomuxError("the servers of --connect number their own envs: give --env-index to ppomux serve")
        parse_addresses(args.connect)
    parse_size(args.memory_limit)
    args.env_options()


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
        added = {name: value for name, value in checkpoint.ADDED_FLAGS.items() if name in flags.declared(args_class)}
        values = added | checkpoint.with_todays_names(values) | {"run_dir": None, "resume": None, "config": None}
    if values.pop("config", None):
        raise PpomuxError(f"cannot use the config {path}: it names another config")
    if unknown := {key.replace("-", "_") for key in values} - flags.declared(args_class).keys():
        for name in agent.STOCK:
            if unknown <= {field.name for field in dataclasses.fields(agent.load_algorithm(name).Args)}:
                wanted = ", ".join(sorted(unknown))
                raise PpomuxError(f"{path} is for algos/{name}.py: {args_class.algorithm} has no flag {wanted}")
    return flags.converted(args_class, values, f" in {path}")
