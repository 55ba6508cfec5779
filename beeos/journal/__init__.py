"""The journal, which keeps a handler from running twice. The harness writes it."""

from ._store import Entry, unsettled

__all__ = ["Entry", "unsettled"]
