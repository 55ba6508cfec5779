"""`--acp`: an agent that speaks version 1 of the Agent Client Protocol, as a BeeOS agent."""

from ._bridge import Options, serve
from ._guards import confined
from ._talk import Tools

__all__ = ["Options", "Tools", "confined", "serve"]
