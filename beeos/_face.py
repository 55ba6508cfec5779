"""A public class is a thin face. Its core has ordinary names, and the SDK's parts call that."""

from __future__ import annotations

from typing import Generic, TypeVar

Core = TypeVar("Core", covariant=True)


class Face(Generic[Core]):
    _core: Core


def core_of(face: Face[Core]) -> Core:
    return face._core
