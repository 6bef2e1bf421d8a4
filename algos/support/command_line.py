"""Reads a command line into a dataclass of flags."""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from ppomux.algos.support.flags import declared, flag, marks

T = TypeVar("T")
_ADDING = ("env_kwargs", "reward_weights", "wrappers")  # given twice, they add up
_registry = ConstructorRegistry()


def _whole_number(words: list[str]) -> int:
    try:
        return int(words[0])
    except ValueError:
        if not float(words[0]).is_integer():
            raise ValueError(f"{words[0]} is not a whole number") from None
        return int(float(words[0]))


@_registry.primitive_rule
def _integers(kind: PrimitiveTypeInfo) -> PrimitiveConstructorSpec | None:
    """1e6 is a whole number too."""
    if kind.type is not int:
        return None
    return PrimitiveConstructorSpec(1, "INT", _whole_number, lambda value: isinstance(value, int), lambda v: [str(v)])


def scout(argv: Sequence[str], names: Sequence[str], **how: Any) -> tuple[dict[str, Any], list[str]]:
    """Pick a few flags out ahead of the rest. Return those that are there, and what remains."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in names:
        parser.add_argument(*{flag(name), f"--{name}"}, dest=name, **(how or {"nargs": "?"}))
    found, rest = parser.parse_known_args(argv)
    return {name: value for name, value in vars(found).items() if value is not None}, rest


def read(options_class: type[T], argv: Sequence[str], prog: str, default: T | None = None) -> T:
    names = [name for name in _ADDING if name in declared(options_class)]
    gathered, rest = scout(argv, names, nargs="*", action="extend")
    options: Any = tyro.cli(options_class, args=rest, default=default, prog=prog or None, registry=_registry)
    return dataclasses.replace(options, **{name: tuple(items) for name, items in gathered.items()})


def typed(options: Any, argv: Sequence[str]) -> dict[str, Any]:
    """The values of those flags that the command line has."""
    words = {word.partition("=")[0].replace("_", "-") for word in argv}
    found: dict[str, Any] = {}
    for name, kind in declared(type(options)).items():
        if tyro.conf.Positional in marks(kind):
            found |= {name: value} if (value := getattr(options, name)) else {}
        elif any(word in (flag(name), flag(f"no_{name}")) or word.startswith(f"{flag(name)}.") for word in words):
            found[name] = getattr(options, name)
    return found
