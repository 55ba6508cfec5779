"""The libraries of the `local` extra, without which the local cloud does less."""

from __future__ import annotations

import functools
import importlib
import logging

log = logging.getLogger("beeos_localcloud")


def has_sockets() -> bool:
    return _imports("websockets.sync.server", "sockets")


def can_sign() -> bool:
    return _imports("cryptography.hazmat.primitives.asymmetric.rsa", "grants")


@functools.lru_cache(maxsize=None)
def _imports(module: str, feature: str) -> bool:
    """A library that is broken or too old counts as missing, but is worth a warning."""
    library = module.partition(".")[0]
    try:
        importlib.import_module(module)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # a panic in cryptography's Rust is no Exception
        if not (isinstance(error, ModuleNotFoundError) and error.name == library):
            said = "the local cloud has no %s, because %s is broken or too old: %r"
            log.warning(said, feature, library, error)
        return False
    return True
