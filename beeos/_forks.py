"""What a forked child must not keep: our locks and our signal handlers."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Callable, Iterator

_cleanups: list[Callable[[], object]] = []


@contextlib.contextmanager
def undone_in_children(cleanup: Callable[[], object]) -> Iterator[None]:
    """Call `cleanup` once in each process: here on leaving, and in a child right after its fork."""
    _register()
    _cleanups.append(cleanup)
    try:
        yield
    finally:
        if cleanup in _cleanups:
            _cleanups.remove(cleanup)
            cleanup()


@functools.lru_cache(maxsize=None)
def _register() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_clean_up)


def _clean_up() -> None:
    while _cleanups:
        _cleanups.pop()()
