"""RFC 8785 canonical JSON, and the hashes made over it."""

from __future__ import annotations

import hashlib
import math
from decimal import Decimal
from json.encoder import encode_basestring

from ..errors import ConfigError, LimitError
from ._json import MAX_DEPTH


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
