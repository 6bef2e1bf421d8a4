"""The types that flags are declared with. Each carries its own check, as in `num_envs: Count`."""

import dataclasses
import math
import os
import re
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ppomux.envs.values import plain
from ppomux.net.errors import PpomuxError


@dataclass(frozen=True)
class Rule:
    """Put into `Annotated`, it must hold for the flag's value, or for each of its values."""

    wording: str
    holds: Callable[[Any], bool]


@dataclass(frozen=True)
class Relation:
    """Like a `Rule`, but against the other flags. It gives what is wrong, or None."""

    objection: Callable[[Any, Any], str | None]


class Location:
    """Marks a path, in which `~` is the home folder. A shell leaves that alone after `--flag=`."""


class Pairs:
    """Marks KEY=VALUE items, which Python and config files may give as a dict, and which add to earlier ones."""


def _fits_a_rollout(count: int, args: Any) -> str | None:
    rows = args.num_envs * args.num_steps
    return f"{count} is more than a rollout's {rows} steps (--num-envs × --num-steps)" if count > rows else None


Count = Annotated[int, Rule("at least 1", lambda value: value >= 1)]
Natural = Annotated[int, Rule("0 or more", lambda value: value >= 0)]
Minibatches = Annotated[Count, Relation(_fits_a_rollout)]
Finite = Annotated[float, Rule("a finite number", math.isfinite)]
Positive = Annotated[float, Rule("above 0", lambda value: 0 < value < math.inf)]
NonNegative = Annotated[float, Rule("0 or more", lambda value: 0 <= value < math.inf)]
Fraction = Annotated[float, Rule("from 0 to 1", lambda value: 0 <= value <= 1)]
PathText = Annotated[str, Location]
FilePath = Annotated[Path, Location]
PairList = Annotated[tuple[str, ...], Pairs]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def declared(options_class: type) -> dict[str, Any]:
    """Each flag's type."""
    hints = typing.get_type_hints(options_class, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(options_class)}


def marks(kind: Any) -> Iterator[Any]:
    """All that `Annotated` adds, anywhere within a type."""
    yield from getattr(kind, "__metadata__", ())
    for inner in [kind.__origin__] if hasattr(kind, "__metadata__") else typing.get_args(kind):
        yield from marks(inner)


def takes_several(kind: Any) -> bool:
    return typing.get_origin(kind.__origin__ if hasattr(kind, "__metadata__") else kind) is tuple


def convert(name: str, value: Any, kind: Any) -> Any:
    """The value as its flag's type: 1e6 for a whole number, a list or one value for a tuple, NumPy's for Python's."""
    value = plain(value, flag(name))
    if Pairs in marks(kind) and isinstance(value, Mapping):
        value = [f"{key}={item!r}" for key, item in value.items()]
    if takes_several(kind) and not isinstance(value, list | tuple):
        value = [value]
    if Location in marks(kind) and isinstance(value, str | list | tuple):
        value = os.path.expanduser(value) if isinstance(value, str) else list(map(os.path.expanduser, value))
    try:
        return msgspec.convert(value, kind, strict=False, dec_hook=lambda kind, value: kind(value))
    except msgspec.ValidationError as error:
        raise PpomuxError(f"bad {flag(name)} {value!r:.80}: {str(error).replace('`', '')}") from None


def check(options: Any, *, relations: bool = True) -> None:
    """Give every flag its declared type, and refuse those that break their rules."""
    kinds = declared(type(options))
    for name, kind in kinds.items():
        setattr(options, name, value := convert(name, getattr(options, name), kind))
        for rule in marks(kind):
            for item in value if isinstance(value, tuple) else [value]:
                if isinstance(rule, Rule) and item is not None and not rule.holds(item):
                    raise PpomuxError(f"{flag(name)} must be {rule.wording}, got {item}")
    for name, kind in kinds.items() if relations else ():
        for relation in marks(kind):
            if isinstance(relation, Relation) and (wrong := relation.objection(getattr(options, name), options)):
                raise PpomuxError(f"{flag(name)} {wrong}")


def parse_size(text: str | None) -> int | None:
    """Bytes, from a size such as 8G, 1.5GiB or 500M."""
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]*\.?[0-9]+) ?([KMGT])(?:I?B)?", text.strip().upper())
    if not match or not float(match[1]):
        raise PpomuxError(f"bad size {text!r}: expected a number and a unit, such as 8G or 500M")
    return int(float(match[1]) * 1024 ** (1 + "KMGT".index(match[2])))
