"""The one event loop on which a harness runs async handlers. No other module imports asyncio.

A handler's task runs here while its worker waits, so an operation is started, cancelled and
reported exactly as with a blocking handler. The loop lasts as long as the session, because async
clients keep connections that belong to the loop that opened them.

With no workers, the loop has no thread either: it runs within `run`, on the program's own.

Workers call `run`. All else happens on the loop's own thread, so there is no lock: each worker
writes only its own entry in `_awaited`.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import gc
import inspect
import logging
import threading
import traceback
from concurrent.futures import Future
from functools import partial
from types import FrameType
from typing import Any, Callable, Iterator, NamedTuple

from .._runtime.threads import Pool, WatchedEvent, join, mark_as_event_loop, spawn, stack_of
from ..errors import Cancelled

log = logging.getLogger("beeos.harness")

_LAST_UNWINDING = 1.0  # seconds for the tasks that are left at the end


class _Outcome(NamedTuple):
    result: Any = None
    error: BaseException | None = None


class EventLoop:
    """`threads` is how many calls of `asyncio.to_thread` may run at once."""

    def __init__(self, threads: int, has_thread: bool) -> None:
        self._loop = asyncio.new_event_loop()
        # asyncio's own executor refuses work once the main thread has ended, so ours stands in.
        self._loop.run_in_executor = self._run_in_executor  # type: ignore
        self._is_closing = False
        self._awaited: dict[threading.Thread, Any] = {}  # by the worker that waits for it
        self._helpers = Pool("to-thread", threads)
        with contextlib.ExitStack() as undo:
            undo.callback(self._loop.close)
            undo.callback(self._helpers.join, 1)
            self._helpers.keep()
            self._thread = spawn("loop", self._serve) if has_thread else None
            undo.pop_all()

    def run(
        self, pending: Any, on_piece: Callable[[Any], object] | None, cancelled: WatchedEvent
    ) -> Any:
        """Await what a handler gave, and give its result. A cancel waits for it to unwind."""
        started: Future[asyncio.Task[_Outcome]] = Future()
        ended: Future[_Outcome] = Future()

        def start() -> None:
            task = self._loop.create_task(_complete(pending, on_piece))
            task.add_done_callback(finish)
            started.set_result(task)

        def finish(task: asyncio.Task[_Outcome]) -> None:
            if inspect.iscoroutine(pending):
                pending.close()  # in case the task was cancelled before its first step
            ended.set_result(
                _Outcome(error=asyncio.CancelledError()) if task.cancelled() else task.result()
            )

        # The task sees the worker's context variables, which bind the SDK's clients to its call.
        self._loop.call_soon_threadsafe(start, context=contextvars.copy_context())
        cancel = partial(self._loop.call_soon_threadsafe, _once(lambda: started.result().cancel()))
        self._awaited[threading.current_thread()] = pending
        try:
            with cancelled.watched_by(cancel):
                if cancelled.is_set():
                    cancel()
                if self._thread is None:
                    self._run_here(ended, cancel)
                result, error = ended.result()
        finally:
            del self._awaited[threading.current_thread()]
        if isinstance(error, asyncio.CancelledError) and cancelled.is_set():
            raise Cancelled("the handler's task is cancelled")
        if error is not None:
            raise error
        return result

    def stack_of(self, worker: threading.Thread) -> str:
        """Where the task is that this worker waits for, if it waits for one."""
        frames = list(_frames(self._awaited.get(worker)))
        if frames and frames[0].f_back:  # it is holding up the loop, whose thread shows more
            return stack_of(self._thread or worker)
        summary = traceback.StackSummary.extract((frame, frame.f_lineno) for frame in frames)
        return "".join(summary.format())

    def close(self) -> None:
        """Cancel the tasks that are left, and end the loop."""
        self._is_closing = True
        if self._thread:
            self._loop.call_soon_threadsafe(self._loop.stop)
            join(self._thread, 2 * _LAST_UNWINDING + 1)
        elif not self._loop.is_running():  # or else a handler is stuck in it
            self._unwind()
        self._helpers.join(_LAST_UNWINDING)

    def _run_here(self, ended: Future[_Outcome], cancel: Callable[[], object]) -> None:
        end = asyncio.wrap_future(ended, loop=self._loop)
        try:
            self._loop.run_until_complete(end)
        except BaseException:  # such as Ctrl-C. The task must not go on, nor unwind elsewhere.
            cancel()
            self._loop.run_until_complete(end)
            raise

    def _run_in_executor(self, executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:
        job = partial(func, *args)
        future = self._helpers.begin(job) if executor is None else executor.submit(job)
        return asyncio.wrap_future(future, loop=self._loop)

    def _serve(self) -> None:
        mark_as_event_loop()
        asyncio.set_event_loop(self._loop)
        while not self._is_closing:
            try:
                self._loop.run_forever()
            except (SystemExit, KeyboardInterrupt):  # asyncio lets these out of any task
                log.exception("a task tried to end the event loop")
        self._unwind()

    def _unwind(self) -> None:
        with contextlib.closing(self._loop) as loop:
            loop.call_soon(loop.stop)
            loop.run_forever()  # takes up a request to stop that is still queued
            tasks = asyncio.all_tasks(loop)
            for task in tasks:
                task.cancel()
            if tasks:
                loop.run_until_complete(asyncio.wait(tasks, timeout=_LAST_UNWINDING))
            closing = loop.create_task(loop.shutdown_asyncgens())
            loop.run_until_complete(asyncio.wait([closing], timeout=_LAST_UNWINDING))


async def _complete(pending: Any, on_piece: Callable[[Any], object] | None) -> _Outcome:
    """One task takes a generator from start to end, as libraries with cancel scopes require."""
    try:
        result = await pending if inspect.isawaitable(pending) else pending
        if on_piece is None or not hasattr(result, "__aiter__"):
            return _Outcome(result)
        try:
            async for piece in result:
                on_piece(piece)
        finally:
            if hasattr(result, "aclose"):
                await result.aclose()
        return _Outcome()
    except BaseException as error:  # the worker raises it, so that sys.exit() spares the loop
        return _Outcome(error=error)


def _once(function: Callable[[], object]) -> Callable[[], None]:
    """A second cancel would interrupt the clean-up that the first one began."""
    left = [function]

    def call() -> None:
        if left:
            left.pop()()

    return call


def _frames(pending: Any) -> Iterator[FrameType]:
    """A coroutine or an async generator, and all that it awaits, outermost first."""
    while frame := getattr(pending, "cr_frame", None) or getattr(pending, "ag_frame", None):
        yield frame
        pending = getattr(pending, "cr_await", None) or getattr(pending, "ag_await", None)
        if type(pending).__name__ == "async_generator_asend":  # no attribute names its generator
            pending = next(filter(inspect.isasyncgen, gc.get_referents(pending)), None)
