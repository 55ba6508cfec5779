"""Taking deliveries, and reporting on their operations."""

from typing import TYPE_CHECKING

from .._runtime.lazy import on_first_use

__all__ = ["Client", "Consumer", "Context"]

if TYPE_CHECKING:
    from ._client import Client
    from ._consumer import Consumer, Context
else:
    __getattr__, __dir__ = on_first_use(
        __name__, {"Client": "._client", "Consumer": "._consumer", "Context": "._consumer"}
    )
