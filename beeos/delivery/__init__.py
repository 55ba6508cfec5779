"""Taking deliveries, and reporting on their operations."""

from ..wire._assumed import parse
from ._client import Client
from ._consumer import Consumer, Context

__all__ = ["Client", "Consumer", "Context", "parse"]
