"""Conversations, their messages, and streamed replies."""

from typing import TYPE_CHECKING

from .._runtime.lazy import on_first_use

__all__ = ["Client", "Reply", "Tool", "Turn", "Attachment", "Request", "Agent"]

if TYPE_CHECKING:
    from ._agent import Agent
    from ._attachment import Attachment
    from ._client import Client
    from ._reply import Reply
    from ._request import Request
    from ._tool import Tool
    from ._turn import Turn
else:
    __getattr__, __dir__ = on_first_use(
        __name__,
        {
            "Agent": "._agent",
            "Attachment": "._attachment",
            "Client": "._client",
            "Reply": "._reply",
            "Request": "._request",
            "Tool": "._tool",
            "Turn": "._turn",
        },
    )
