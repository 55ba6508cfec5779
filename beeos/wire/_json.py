"""JSON as it crosses the wire: compact UTF-8, bounded, and checked on the way in.

Also its clipped and its canonical form, and the timestamps that it holds.
"""

from __future__ import annotations

import hashlib
import json
import math
import re
from datetime import datetime, timezone
from decimal import Decimal
from json.encoder import encode_basestring
from typing import Any, Iterable, TypeVar

from ..errors import ConfigError, LimitError, ProtocolError

MAX_DEPTH = 200
WRAPPED_DEPTH = MAX_DEPTH + 10  # of a record or a frame that holds JSON of the greatest depth

_T = TypeVar("_T")
_compact = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
_STRING_OR_BRACKET = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[\[\]{}]', re.DOTALL)
_NUL_ESCAPE = re.compile(r"(\\\\)|\\u0000")  # or an escaped backslash, which could fake one
_TOO_DEEP = f"JSON is nested more than {MAX_DEPTH} levels deep"


def utf8(text: str) -> bytes:
    """Encode text, with U+FFFD for each lone surrogate."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


def storable(text: str) -> bytes:
    """Text as Cloud can keep it: its database refuses U+0000, which becomes U+FFFD too."""
    return utf8(text.replace("\0", "\ufffd"))


def encode(value: object, depth: int = MAX_DEPTH) -> bytes:
    """JSON whose every key and text is `storable`."""
    text = json_text(value, depth)
    if "\\u0000" in text:
        text = _NUL_ESCAPE.sub(lambda found: found[1] or "\0", text)
    return storable(text)


def json_text(value: object, depth: int = MAX_DEPTH) -> str:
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
    return text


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


# Cutting text and JSON down to a limit. What is cut ends in a mark that says so.


MARK = "… (clipped)"


def text_size(text: str) -> int:
    """The bytes that text takes between the quotes of a JSON string."""
    return len(encode(text)) - 2


def clip_text(text: str, limit: int) -> str:
    """The text if its `text_size` is within the limit, or else as much as fits with the mark."""
    data = encode(text[: limit + 1])[1:-1]
    if len(data) <= limit:
        return text
    for end in range(limit - text_size(MARK), 0, -1):
        try:
            return str(json.loads(f'"{data[:end].decode()}"')) + MARK
        except ValueError:  # the cut is inside a character or an escape
            continue
    return MARK


def clip_json(value: Any, limit: int) -> Any:
    """JSON that is over the limit becomes the start of its text."""
    if isinstance(value, str):
        return clip_text(value, limit)
    data = encode(value)
    return value if len(data) <= limit else clip_text(data.decode(), limit)


def clip_depth(value: Any, depth: int) -> Any:
    """A copy with the mark in place of each list or object that lies deeper than this."""
    if not isinstance(value, (dict, list, tuple)):
        return value
    if depth == 0:
        return MARK
    if isinstance(value, dict):
        return {name: clip_depth(item, depth - 1) for name, item in value.items()}
    return [clip_depth(item, depth - 1) for item in value]


def decode_clipped(data: bytes | str, depth: int, *, exact: bool = False) -> Any:
    """Decode what others wrote, where one item that is too deep must not spoil the rest."""
    value = decode_batch(data, exact=exact)
    try:
        check_depth(value, depth)
    except LimitError:
        return clip_depth(value, depth)
    return value


# RFC 8785 canonical JSON, and the hashes made over it.


def canonical_json(value: object) -> bytes:
    """The RFC 8785 form of a value. Refuses what has none, and integers a double would change."""
    return _bytes(value, rounding=False)


def domain_hash(domain: str, value: object) -> str:
    # Cloud hashes numbers as doubles, so a large integer in its data is rounded here too.
    return hashlib.sha256(domain.encode() + b"\n" + _bytes(value, rounding=True)).hexdigest()


def _bytes(value: object, rounding: bool) -> bytes:
    try:
        return _text(value, rounding, MAX_DEPTH).encode()
    except UnicodeEncodeError:
        raise ConfigError("canonical JSON cannot hold a lone surrogate") from None
    except OverflowError:
        raise ConfigError("canonical JSON cannot hold a number beyond a double") from None


def _text(value: object, rounding: bool, room: int) -> str:
    if isinstance(value, str):
        return encode_basestring(value)
    if isinstance(value, (dict, list, tuple)):
        if not room:
            raise LimitError(f"JSON is nested more than {MAX_DEPTH} levels deep")
        if not isinstance(value, dict):
            return "[" + ",".join([_text(item, rounding, room - 1) for item in value]) + "]"
        members = [
            f"{encode_basestring(name)}:{_text(value[name], rounding, room - 1)}"
            for name in sorted(value, key=_code_units)
        ]
        return "{" + ",".join(members) + "}"
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        text = _number(float(value))
        if not rounding and float(value) != value and text != str(value):
            raise ConfigError("canonical JSON would round this integer; send it as a string")
        return text
    if isinstance(value, float):
        return _number(float(value))
    raise ConfigError(f"canonical JSON cannot hold a {type(value).__name__}")


def _code_units(name: object) -> bytes:
    if not isinstance(name, str):
        raise ConfigError("canonical JSON needs text for the keys of an object")
    return name.encode("utf-16-be")


def _number(value: float) -> str:
    """ECMAScript's Number::toString. Python's repr has the same digits in another layout."""
    if not math.isfinite(value):
        raise ConfigError("canonical JSON cannot hold NaN or an infinity")
    if value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    if 1e-6 <= abs(value) < 1e21:
        return format(Decimal(repr(value)), "f")
    digits, exponent = repr(value).split("e")
    return f"{digits}e{int(exponent):+d}"


# RFC 3339 timestamps, to and from Unix seconds.


_RFC3339 = re.compile(r"(\d{4}-\d\d-\d\d)[Tt ](\d\d:\d\d:\d\d)(\.\d+)?(?:[Zz]|([+-]\d\d:\d\d))")


def format_time(seconds: float) -> str:
    moment = datetime.fromtimestamp(seconds, timezone.utc)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def parse_time(text: object) -> float:
    """One of Cloud's timestamps, such as a row's `created_at`, as Unix seconds."""
    # Before 3.11, fromisoformat takes neither "Z" nor nine fractional digits.
    found = _RFC3339.fullmatch(str(text))
    if found:
        day, clock, fraction, zone = found.groups()
        try:
            whole = datetime.fromisoformat(f"{day}T{clock}{zone or '+00:00'}")
            return whole.timestamp() + float(fraction or 0)
        except ValueError:
            pass
    raise ProtocolError(f"{str(text)[:40]!r} is not an RFC 3339 timestamp")


def unix_seconds(expiry: float) -> float:
    """A token's expiry, which comes in seconds or in milliseconds."""
    return expiry / 1000 if expiry >= 10**12 else expiry
