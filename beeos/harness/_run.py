"""A prompt's run, which Cloud wants registered before the handler and finished after it.

Only the thread that starts or reports the operation comes here, so there is no lock.
"""

from __future__ import annotations

import contextlib
import enum
import threading
from functools import partial
from typing import Any

from .._net.caller import is_temporary
from ..errors import ApiError, OperationError
from ..wire import _assumed
from ..wire._types import Run
from ._link import Link


class Registered(enum.Enum):
    NO = "Cloud has no run for this prompt"
    PERHAPS = "a request went out, here or in an earlier process, and its answer is not known"
    EARLIER = "under an earlier delivery; the journal kept the registration"
    HERE = "under this delivery"


class RunRecord:
    """`run` is what the journal holds of it."""

    def __init__(self, link: Link, run: Run | None, *, may_have_started: bool) -> None:
        self._link, self.run = link, run
        self._registered = Registered.PERHAPS if may_have_started else Registered.NO
        if run:
            self._registered = Registered.EARLIER

    def start(self, stop: threading.Event | None = None) -> None:
        """Raises OperationError if Cloud does not let the prompt run."""
        link = self._link
        if self.run is None:
            self._registered = Registered.PERHAPS
        start = partial(link.chat.start_run, _assumed.run_of(link.invocation))
        with link.optional("runs/start"):
            try:
                self.run = link.persist_unless_missing("runs/start", start, stop)
                self._registered = Registered.HERE
            except ApiError as error:
                if self.run is None and not is_temporary(error):
                    self._registered = Registered.NO
                if error.status not in _assumed.RUN_FORBIDDEN:
                    raise
                link.log.warning("Cloud does not let this prompt run: %s", error)
                code = _assumed.refusal_code(error)
                raise OperationError(code, "Cloud refused to start the run") from None

    def finish(self, ending: _assumed.Ending, *, last_try: bool) -> None:
        source: Any = "runtime" if self._registered is Registered.HERE else "recovery"
        with self._link.optional("runs/finish", even_temporary=last_try):
            if self._registered is Registered.PERHAPS:
                with contextlib.suppress(OperationError):
                    self.start()  # the only way to learn the id that finishing needs
            if self.run:
                state: Any = _assumed.run_state(ending)
                finish = partial(self._link.chat.finish_run, self.run, state, source=source)
                self._link.persist_unless_missing("runs/finish", finish)
