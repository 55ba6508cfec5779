"""`--acp`: an agent that speaks version 1 of the Agent Client Protocol, as a BeeOS agent."""

from ._bridge import serve
from ._guards import confined
from ._talk import Tools

__all__ = ["Tools", "confined", "serve"]
