"""Keeps the SDK's inner calls out of its public classes.

A public class, the face, has only what users may call. It holds a core object that does the work.
Other parts of the SDK get that with `core_of`, and so need nobody's underscored attributes.
"""

from __future__ import annotations

from typing import Generic, TypeVar

Core = TypeVar("Core", covariant=True)


class Face(Generic[Core]):
    _core: Core


def core_of(face: Face[Core]) -> Core:
    return face._core
