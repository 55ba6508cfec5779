"""The wire, with no I/O. Its TypedDicts are public; the codecs beside them are not."""

from ._types import *  # noqa: F403
from ._types import __all__ as __all__
