"""A local stand-in for BeeOS Cloud, for development and tests. It is not the real service.

It checks what it is sent with its own code, never with the SDK's.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._cloud import LocalCloud, Operation

__all__ = ["LocalCloud", "Operation"]


def __getattr__(name: str) -> Any:
    # Every pytest run imports this package for its plugin, so nothing loads until it is used.
    if name not in __all__:
        raise AttributeError(name)
    from . import _cloud

    return getattr(_cloud, name)
