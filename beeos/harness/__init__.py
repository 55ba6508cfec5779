"""The harness, which joins the clients, and what its handlers receive."""

from typing import TYPE_CHECKING

from .._runtime.lazy import on_first_use

__all__ = ["Call", "Harness", "Prompt"]

if TYPE_CHECKING:
    from ._call import Call, Prompt
    from ._harness import Harness
else:
    __getattr__, __dir__ = on_first_use(
        __name__, {"Call": "._call", "Prompt": "._call", "Harness": "._harness"}
    )
