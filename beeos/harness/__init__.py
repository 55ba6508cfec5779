"""The harness, which joins the clients, and what its handlers receive."""

from ._call import Call, Prompt, Request
from ._harness import Harness

__all__ = ["Call", "Harness", "Prompt", "Request"]
