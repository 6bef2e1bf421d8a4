"""Values as people type them after a flag: Python's literals, in which JSON's spellings work too."""

import ast
import math
import re
import warnings
from collections.abc import Sequence
from typing import Any

from ppomux.net.errors import PpomuxError

_WORDS = {"true": True, "false": False, "null": None, "inf": math.inf, "infinity": math.inf, "nan": math.nan}
_NOT_A_LITERAL = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)


class _Words(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_WORDS[node.id.lower()]) if node.id.lower() in _WORDS else node


def _parse(text: str) -> ast.expr:
    with warnings.catch_warnings(action="ignore"):  # about the escapes in text that is no literal anyway
        return _Words().visit(ast.parse(text.strip(), mode="eval").body)


def parse_pairs(items: Sequence[str], flag: str) -> dict[str, Any]:
    """Each item is KEY=VALUE or a whole dict, and later ones win. A value that is no literal is text."""
    pairs: dict[str, Any] = {}
    for item in items:
        key, equals, value = (part.strip() for part in item.partition("="))
        try:
            if equals and key.isidentifier():
                pairs[key] = _value(value)
            else:
                pairs.update(**ast.literal_eval(_parse(item)))
        except _NOT_A_LITERAL:
            raise PpomuxError(
                f"bad {flag} {item[:80]!r}: expected KEY=VALUE items with spaces between them, or a JSON object. "
                "Put several numbers in brackets, as (1,2), and quote text that could be mistaken for them"
            ) from None
    return pairs


def _value(text: str) -> Any:
    opens = text.startswith(tuple("([{'\""))
    try:
        value = ast.literal_eval(_parse(text))
    except _NOT_A_LITERAL:
        if opens or re.search(r"[,;]\s*\w+=", text):  # a literal with a slip in it, or two pairs in one item
            raise ValueError from None
        return text
    if isinstance(value, tuple) and not opens:  # 0,5 may be a pair or a decimal
        raise ValueError
    return text if "#" in text and not opens else value  # Python would take the rest for a comment


def parse_call(text: str, flag: str) -> tuple[str, list[Any], dict[str, Any]]:
    """The name and the literal arguments of `NAME` or `NAME(1, key=2)`."""
    name, bracket, rest = text.partition("(")
    try:
        call = _parse(f"_({rest}" if bracket else "_()")
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
            raise ValueError
        keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
        return name.strip(), list(map(ast.literal_eval, call.args)), keywords
    except _NOT_A_LITERAL:
        raise PpomuxError(f"bad {flag} {text[:80]!r}: expected module:Name or 'module:Name(1, key=\"text\")'") from None


def parse_size(text: str | None) -> int | None:
    """Bytes, from a size such as 8G, 1.5GiB or 500M."""
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]*\.?[0-9]+) ?([KMGT])(?:I?B)?", text.strip().upper())
    if not match or not float(match[1]):
        raise PpomuxError(f"bad size {text!r}: expected a number and a unit, such as 8G or 500M")
    return int(float(match[1]) * 1024 ** (1 + "KMGT".index(match[2])))
