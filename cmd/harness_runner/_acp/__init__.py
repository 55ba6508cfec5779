"""`--acp`: an agent that speaks version 1 of the Agent Client Protocol, as a BeeOS agent."""

from ._bridge import serve

__all__ = ["serve"]
