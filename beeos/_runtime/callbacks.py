"""Checking the functions that users hand us."""

from __future__ import annotations

import functools
import inspect
from typing import TypeVar

from ..errors import ConfigError

_F = TypeVar("_F")
_ADVICE = "is a blocking function, and cannot be async; only the handlers of a Harness can"


def blocking(function: _F, what: str = "a callback") -> _F:
    """Refuse an async function, which would never be awaited."""
    inner: object = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    if inner is None:
        return function
    for each in (inner, type(inner).__call__):  # a function, or an object that can be called
        if inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each):
            raise ConfigError(f"{what} {_ADVICE}")
    return function


def check_result(result: _F) -> _F:
    """Some functions show that they are async only by what they return."""
    if inspect.iscoroutine(result):
        result.close()
        raise ConfigError(f"a callback {_ADVICE}")
    return result
