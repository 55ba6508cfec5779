"""Conversations, their messages, and streamed replies."""

from ._client import Client
from ._reply import Reply

__all__ = ["Client", "Reply"]
