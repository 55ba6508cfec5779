"""The objects that tools take and give, as the plain values that JSON has."""

from __future__ import annotations

import dataclasses
import datetime
import enum
import math
from collections import deque
from collections.abc import Mapping, Set
from decimal import Decimal
from typing import Any

from ..wire._clip import MARK


def plain(value: Any, depth: int, within: tuple[int, ...] = ()) -> Any:
    """A copy of at most `depth` levels. `within` has the ids of the objects that hold this one."""
    if id(value) in within:
        return MARK
    within = (*within, id(value))
    value = _opened(value)
    if not isinstance(value, (Mapping, Set, list, tuple, deque)):
        return _scalar(value)
    if len(within) > depth:
        return MARK
    if isinstance(value, Mapping):
        return {_key(key): plain(item, depth, within) for key, item in value.items()}
    items = [plain(item, depth, within) for item in value]
    return sorted(items, key=str) if isinstance(value, Set) else items


def _opened(value: Any) -> Any:
    """What an enum, a model or a dataclass holds. Models are known by their methods."""
    kind = type(value)
    if isinstance(value, enum.Enum):
        return _opened(value.value)
    if hasattr(kind, "model_dump"):  # pydantic 2
        return value.model_dump()
    if hasattr(kind, "__fields__") and hasattr(kind, "dict"):  # pydantic 1
        return value.dict()
    if dataclasses.is_dataclass(kind):
        # A field is often kept out of the repr because it is a secret.
        names = [field.name for field in dataclasses.fields(value) if field.repr]
        return {name: getattr(value, name, None) for name in names}
    return value


def _scalar(value: Any) -> Any:
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    is_number = (isinstance(value, float) and math.isfinite(value)) or (
        isinstance(value, Decimal) and value.is_finite()
    )
    return value if is_number or value is None or isinstance(value, (str, int)) else str(value)


def _key(key: Any) -> Any:
    key = _scalar(_opened(key))
    return str(key) if isinstance(key, Decimal) else key
