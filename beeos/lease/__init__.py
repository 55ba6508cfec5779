"""Registering with Cloud and holding the lease."""

from ..wire._answers import Lease
from ._client import Client

__all__ = ["Client", "Lease"]
