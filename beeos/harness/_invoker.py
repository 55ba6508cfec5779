"""Calling a user's handler, whether it blocks or is async, and returns or yields.

Workers come here. The lock guards the making and closing of the event loop, which the first async
handler starts.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Generator, Sequence

from .._runtime.scheduler import MAX_ASIDE
from .._runtime.threads import WatchedEvent, call_user_code, is_async, stack_of
from ..errors import Cancelled

if TYPE_CHECKING:
    from ._event_loop import EventLoop

OnPiece = Callable[[Any], object]
Wrapper = Callable[[Any], ContextManager[object]]


class Invoker:
    def __init__(self, workers: int, wrappers: Sequence[Wrapper]) -> None:
        self._workers, self._wrappers = workers, wrappers
        self._lock = threading.Lock()
        self._loop: EventLoop | None = None
        self._is_closed = False

    @contextlib.contextmanager
    def wrapped(self, call: Any, check: Callable[[], object]) -> Generator[None, None, None]:
        """The user's wrappers. Each may wait, so `check()` follows it and may raise."""
        with contextlib.ExitStack() as wrappers:
            for factory in self._wrappers:
                wrappers.enter_context(_never_swallowing(factory(call)))
                check()
            yield

    def call(self, function: Callable[[Any], Any], call: Any, cancelled: WatchedEvent) -> Any:
        """Gives what the handler returns."""
        result = call_user_code(function, call)
        if inspect.isawaitable(result):
            return self._event_loop().run(result, None, cancelled)
        return result

    def stream(
        self, function: Callable[[Any], Any], call: Any, cancelled: WatchedEvent, on_piece: OnPiece
    ) -> str | None:
        """Pass on each piece that the handler yields, and give the text that it returns."""
        result = call_user_code(function, call)
        if not _has_pieces(result) and (
            inspect.isawaitable(result) or hasattr(result, "__aiter__")
        ):
            result = self._event_loop().run(result, on_piece, cancelled)
        if _has_pieces(result):
            return call_user_code(_pass_on, result, on_piece)  # which runs a generator's body
        if result is None or isinstance(result, str):
            return result
        raise TypeError(f"this handler returns str or yields pieces, not {type(result).__name__}")

    def prepare(self, functions: Iterable[object]) -> None:
        """Start the loop now if it will be needed, while threads and descriptors can be had."""
        if any(map(is_async, functions)):
            self._event_loop()

    def stack_of(self, worker: threading.Thread) -> str:
        """Where the handler is that this worker runs or waits for."""
        return (self._loop and self._loop.stack_of(worker)) or stack_of(worker)

    def close(self) -> None:
        with self._lock:
            loop, self._is_closed = self._loop, True
        if loop:
            loop.close()

    def _event_loop(self) -> EventLoop:
        from ._event_loop import EventLoop  # loaded at the start, and not before

        with self._lock:
            if self._is_closed:
                raise Cancelled("the harness has stopped")
            if self._loop is None:
                # Each handler that waits for another agent holds one of these threads.
                threads = 32 + 4 * self._workers + MAX_ASIDE
                self._loop = EventLoop(threads, has_thread=self._workers > 0)
            return self._loop


@contextlib.contextmanager
def _never_swallowing(wrapper: ContextManager[object]) -> Generator[None, None, None]:
    """A wrapper may log a failure or raise another, but cannot turn it into a success."""
    failure = None
    with wrapper:
        try:
            yield
        except BaseException as error:
            failure = error
            raise
    if failure is not None:
        raise failure


def _has_pieces(result: Any) -> bool:
    is_whole = isinstance(result, (str, bytes, dict)) or inspect.isawaitable(result)
    return isinstance(result, Iterable) and not is_whole


def _pass_on(pieces: Any, on_piece: OnPiece) -> str | None:
    returned = None

    def keeping_return() -> Generator[Any, None, None]:
        nonlocal returned
        returned = yield from pieces

    try:
        for piece in keeping_return():
            on_piece(piece)
    finally:
        if hasattr(pieces, "close"):
            pieces.close()  # so that a stream's own clean-up runs now
    return returned if isinstance(returned, str) else None
