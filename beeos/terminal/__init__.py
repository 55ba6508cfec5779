"""The terminal bridge, and serving a command on it."""

from ._client import Client
from ._shell import Shell

__all__ = ["Client", "Shell"]
