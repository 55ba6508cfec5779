"""The Agent Gateway: files, agents, agent-to-agent calls, events, tokens and automations."""

from .._net.http import Response
from ._client import Client
from ._files import OperationFiles

__all__ = ["Client", "OperationFiles", "Response"]
