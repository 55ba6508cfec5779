"""Conversations, their messages, and streamed replies."""

from ._client import Client
from ._reply import Reply
from ._request import Request

__all__ = ["Client", "Reply", "Request"]
