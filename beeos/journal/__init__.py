"""The journal, which keeps a handler from running twice. The harness writes it."""

from typing import TYPE_CHECKING

from .._runtime.lazy import on_first_use

__all__ = ["Entry", "unsettled"]

if TYPE_CHECKING:
    from ._store import Entry, unsettled
else:
    __getattr__, __dir__ = on_first_use(__name__, {"Entry": "._store", "unsettled": "._store"})
