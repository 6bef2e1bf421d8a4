"""Flags are the fields of a dataclass. This has their types, and reads them from a command line or from Python."""

import ast
import dataclasses
import decimal
import difflib
import inspect
import os
import sys
import textwrap
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
import tyro
from msgspec import Meta
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from ppomux.envs.recipe import PAIRS
from ppomux.envs.registry import id_of
from ppomux.envs.values import plain
from ppomux.net.errors import PpomuxError

_MOST = sys.float_info.max
Count = Annotated[int, Meta(ge=1, description="a whole number of at least 1")]
Natural = Annotated[int, Meta(ge=0, description="a whole number of 0 or more")]
Minibatches = Annotated[Count, "at most a rollout's steps"]
Finite = Annotated[float, Meta(ge=-_MOST, le=_MOST, description="a finite number")]
Positive = Annotated[float, Meta(gt=0, le=_MOST, description="a number above 0")]
NonNegative = Annotated[float, Meta(ge=0, le=_MOST, description="a number of 0 or more")]
Fraction = Annotated[float, Meta(ge=0, le=1, description="from 0 to 1")]
_PATH = "a path, in which ~ is the home folder"  # a shell leaves that alone after --flag=
PathText = Annotated[str, _PATH]
FilePath = Annotated[Path, _PATH]

_REPEATABLE = (*PAIRS, "wrappers")
_HELP = {"-h", "--help"}
_registry = ConstructorRegistry()


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def declared(options_class: type) -> dict[str, Any]:
    """Each flag's type."""
    hints = typing.get_type_hints(options_class, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(options_class)}


def converted(options_class: type, values: Mapping[str, Any], where: str = "") -> dict[str, Any]:
    """Check the names and the values, and give each value its flag's type. None, where it is no value, is left out."""
    kinds, result = declared(options_class), {}
    for key, value in values.items():
        if (name := key.replace("-", "_")) not in kinds:
            close = difflib.get_close_matches(name, kinds, 1, cutoff=0.8)
            raise PpomuxError(f"unknown flag {key!r}{where}" + (f": did you mean {close[0]}?" if close else ""))
        if name in result:
            raise PpomuxError(f"{name} is given twice{where}")
        if value is not None or type(None) in _parts(kinds[name]):
            result[name] = _convert(name, value, kinds[name])
    return result


def _convert(name: str, value: Any, kind: Any) -> Any:
    """It takes 1e6 for a whole number, a list or one value for a tuple, and NumPy's numbers for Python's."""
    value, parts = plain(id_of(value) if name == "env_id" else value, flag(name)), list(_parts(kind))
    if name in PAIRS and isinstance(value, Mapping):
        value = [f"{key}={item!r}" for key, item in value.items()]
    if Ellipsis in parts and not isinstance(value, list | tuple | None):
        value = [value]
    if _PATH in parts and isinstance(value, str | list | tuple):
        value = os.path.expanduser(value) if isinstance(value, str) else list(map(os.path.expanduser, value))
    try:
        return msgspec.convert(value, kind, strict=False, dec_hook=lambda kind, value: kind(value))
    except msgspec.ValidationError as error:
        if rule := next((part.description for part in parts if isinstance(part, Meta)), None):
            raise PpomuxError(f"{flag(name)} must be {rule}, got {value!r:.80}") from None
        raise PpomuxError(f"bad {flag(name)} {value!r:.80}: {str(error).replace('`', '')}") from None


def _parts(kind: Any) -> Iterator[Any]:
    """A type, and every type and annotation within it."""
    yield kind
    for inner in typing.get_args(kind):
        yield from _parts(inner)


def read(options_class: type, argv: Sequence[str], prog: str, resolve: Callable[[dict], Any]) -> Any:
    """`resolve` makes the options from only those flags that were typed. `--help` shows its values as the defaults."""
    kinds = declared(options_class)
    repeated: dict[str, Any] = {name: [] for name in _REPEATABLE if name in kinds}
    kinds |= dict.fromkeys(repeated, tyro.conf.UseAppendAction[list[list[str]]])
    words = [word for word in argv if word not in _HELP]
    typed = tyro.cli(_all_optional(kinds), args=words, default=repeated, prog=prog or None, registry=_registry)
    for name in repeated:
        if lists := typed.pop(name):
            typed[name] = [item for items in lists for item in items]
    options = resolve(converted(options_class, typed))
    if _HELP.intersection(argv):
        _exit_with_help(options, prog)
    return options


def _all_optional(kinds: dict[str, Any]) -> Any:
    return typing.TypedDict("Flags", kinds, total=False)  # type: ignore[operator]


def _exit_with_help(options: Any, prog: str) -> None:
    kinds = declared(type(options))
    groups: dict[str, dict[str, Any]] = {}
    for name, (heading, text) in _documented(type(options)).items():
        value = getattr(options, name)
        shown = " ".join(map(str, value)) or "none" if isinstance(value, tuple) else value
        about = tyro.conf.arg(help=text, help_behavior_hint=f"(default: {shown})")
        groups.setdefault(heading, {})[name] = Annotated[kinds[name], about]
    layout = {heading: _all_optional(flags) for heading, flags in groups.items()}
    how: dict[str, Any] = {"description": type(options).__doc__, "config": [tyro.conf.OmitArgPrefixes]}
    tyro.cli(_all_optional(layout), args=["--help"], prog=prog or None, **how)


def _documented(options_class: type) -> dict[str, tuple[str, str]]:
    """Each flag's heading, which is the last `# --- heading` above it, and its docstring. A subclass's come first."""
    found: dict[str, tuple[str, str]] = {}
    for base in filter(dataclasses.is_dataclass, options_class.__mro__):
        source = textwrap.dedent(inspect.getsource(base))
        body = typing.cast(ast.ClassDef, ast.parse(source).body[0]).body
        for node, after in zip(body, [*body[1:], None], strict=True):
            if isinstance(node, ast.AnnAssign):
                _, marked, heading = "\n".join(source.splitlines()[: node.lineno]).rpartition("# --- ")
                text = ast.literal_eval(after.value) if isinstance(after, ast.Expr) else ""
                found.setdefault(ast.unparse(node.target), (heading.splitlines()[0] if marked else "main", text))
    return {name: entry for name, entry in found.items() if name in declared(options_class)}


@_registry.primitive_rule
def _whole_numbers(kind: PrimitiveTypeInfo) -> PrimitiveConstructorSpec | None:
    def parse(words: list[str]) -> int:
        if not float(words[0]).is_integer():
            raise ValueError(f"{words[0]} is not a whole number")
        return int(decimal.Decimal(words[0]))  # which takes 1e6 too

    spec = PrimitiveConstructorSpec(1, "INT", parse, lambda value: isinstance(value, int), lambda value: [str(value)])
    return spec if kind.type is int else None
