"""Conversations, their messages, and streamed replies."""

from ._client import Client
from ._reply import Reply
from ._tool import Tool
from ._turn import Agent, Attachment, Request, Turn

__all__ = ["Client", "Reply", "Tool", "Turn", "Attachment", "Request", "Agent"]
