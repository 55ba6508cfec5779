"""Taking deliveries, and reporting on their operations."""

from ._client import Client
from ._consumer import Consumer, Context

__all__ = ["Client", "Consumer", "Context"]
