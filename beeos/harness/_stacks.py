"""Where a handler is, as text for an operator. It shows lines of code, and never values."""

from __future__ import annotations

import gc
import inspect
import sys
import threading
import traceback
from types import FrameType
from typing import Any, Iterator


def of_thread(thread: threading.Thread) -> str:
    frame = sys._current_frames().get(thread.ident or 0)
    return "".join(traceback.format_stack(frame)) if frame else ""


def of_coroutine(pending: Any, loop_thread: threading.Thread) -> str:
    """One that is running is holding up the loop, whose thread then shows more."""
    frames = list(_frames(pending))
    if frames and frames[0].f_back:
        return of_thread(loop_thread)
    summary = traceback.StackSummary.extract((frame, frame.f_lineno) for frame in frames)
    return "".join(summary.format())


def _frames(pending: Any) -> Iterator[FrameType]:
    """A coroutine or an async generator, and all that it awaits, outermost first."""
    while frame := getattr(pending, "cr_frame", None) or getattr(pending, "ag_frame", None):
        yield frame
        pending = getattr(pending, "cr_await", None) or getattr(pending, "ag_await", None)
        if type(pending).__name__ == "async_generator_asend":  # no attribute names its generator
            pending = next(filter(inspect.isasyncgen, gc.get_referents(pending)), None)
