"""JSON as it crosses the wire: compact UTF-8, bounded in depth, checked on the way in."""

from __future__ import annotations

import json
import re
from decimal import Decimal
from typing import Any, Iterable, TypeVar

from ..errors import ConfigError, LimitError, ProtocolError

MAX_DEPTH = 200
WRAPPED_DEPTH = MAX_DEPTH + 10  # of a record or a frame that holds JSON of the greatest depth

_T = TypeVar("_T")
_compact = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
_STRING_OR_BRACKET = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[\[\]{}]', re.DOTALL)
_TOO_DEEP = f"JSON is nested more than {MAX_DEPTH} levels deep"


def utf8(text: str) -> bytes:
    """Encode text, with U+FFFD for each lone surrogate."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


def encode(value: object, depth: int = MAX_DEPTH) -> bytes:
    try:
        try:
            text = _compact(value)
        except TypeError:
            text = _with_decimals(value)
    except RecursionError:
        raise LimitError(_TOO_DEEP) from None
    except (TypeError, ValueError) as error:
        raise ConfigError(f"not JSON: {error}") from None
    if text.count("[") + text.count("{") > depth:
        check_depth(value, depth)
    return utf8(text)


def decode(data: bytes | str, *, exact: bool = False) -> Any:
    """With `exact`, fractions are Decimals, which `encode` writes back digit for digit."""
    value = decode_batch(data, exact=exact)
    check_depth(value)
    return value


def decode_batch(data: bytes | str, *, exact: bool = False) -> Any:
    """Decode without letting one item spoil the rest. Call `check_depth` on each item."""
    text = data if isinstance(data, str) else data.decode("utf-8-sig", "replace")
    fraction = Decimal if exact else None
    try:
        try:
            return json.loads(text, parse_float=fraction)
        except (RecursionError, ValueError):  # too deep, or an integer too long for int()
            return json.loads(_pruned(text), parse_float=fraction, parse_int=_long_int)
    except (ValueError, ArithmeticError):
        raise ProtocolError("the answer is not JSON") from None


def copied(value: object) -> Any:
    """A copy of a user's JSON that later changes cannot reach. Raises if it is not JSON."""
    return decode(encode(value))


def check_depth(value: object, depth: int = MAX_DEPTH) -> None:
    level: list[Any] = [value]
    for _ in range(depth + 1):
        level = [item for item in level if isinstance(item, (dict, list, tuple))]
        if not level:
            return
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]
    raise LimitError(_TOO_DEEP)


def as_object(value: object) -> dict[str, Any]:
    """The value if it is an object, else an empty one."""
    return value if isinstance(value, dict) else {}


def first(source: dict[str, Any], *names: str) -> Any:
    """The first of these fields that is there and not null."""
    return next((source[name] for name in names if source.get(name) is not None), None)


def need(source: object, name: str, kind: type[_T]) -> _T:
    """A field that an answer must have."""
    value = as_object(source).get(name)
    if not isinstance(value, kind) or value == "":
        raise ProtocolError(f"the answer has no {kind.__name__} {name!r}")
    return value


def counter(source: object, name: str) -> str:
    """A counter, which comes as a number or a decimal string, as a decimal string."""
    text = str(as_object(source).get(name))
    if not (text.isascii() and text.isdigit() and len(text) <= 20):
        raise ProtocolError(f"the answer has no counter {name!r}")
    return text


def listed(names: Iterable[str]) -> list[str]:
    """A lone string is one name, not its letters."""
    return [names] if isinstance(names, str) else list(names)


def present(**fields: Any) -> dict[str, Any]:
    """An object of the fields that are not None."""
    return {name: value for name, value in fields.items() if value is not None}


def _with_decimals(value: object) -> str:
    """The slow way to encode, for a value with Decimals, which `json` refuses."""
    if isinstance(value, Decimal) and value.is_finite():
        return str(value)
    if isinstance(value, dict):
        # Encoding {key: 0} and cutting "{" and "0}" spells any kind of key as `json` does.
        members = [_compact({k: 0})[1:-2] + _with_decimals(v) for k, v in value.items()]
        return "{" + ",".join(members) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join([_with_decimals(item) for item in value]) + "]"
    return _compact(value)


def _long_int(text: str) -> int | Decimal:
    """`int` may refuse more than 640 digits, since it takes quadratic time over them."""
    return int(text) if len(text) < 640 else Decimal(text)


def _pruned(text: str) -> str:
    """Put null for what lies well past the depth limit. What is left still exceeds it."""
    kept, start, depth, cut = [], 0, 0, WRAPPED_DEPTH + 6
    for token in _STRING_OR_BRACKET.finditer(text):
        if token[0] in "[{":
            depth += 1
            if depth == cut:
                kept.append(text[start : token.start()] + "null")
                start = len(text)
        elif token[0] in "]}":
            if depth == cut:
                start = token.end()
            depth -= 1
    return "".join(kept) + text[start:]
