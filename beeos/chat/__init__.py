"""Conversations, their messages, and streamed replies."""

from ._attachment import Attachment
from ._client import Client
from ._reply import Reply
from ._request import Request
from ._tool import Tool
from ._turn import Turn

__all__ = ["Client", "Reply", "Tool", "Turn", "Attachment", "Request"]
