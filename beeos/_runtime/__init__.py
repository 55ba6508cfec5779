"""What any threaded library needs: threads, scheduling and the host. It knows no Cloud.

Here is how the SDK keeps its inner calls out of its public classes. A public class that has an
inside to hide is a face: it has only what users may call, and holds a core that does the work.
Other parts get that with `core_of`, and so need nobody's underscored attributes.
"""

from __future__ import annotations

from typing import Generic, TypeVar

Core = TypeVar("Core", covariant=True)


class Face(Generic[Core]):
    _core: Core


def core_of(face: Face[Core]) -> Core:
    return face._core
