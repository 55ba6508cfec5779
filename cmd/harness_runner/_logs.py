"""Logging to stderr, plain or as JSON lines, unless the TARGET sets up its own."""

from __future__ import annotations

import argparse
import contextlib
import contextvars
import json
import logging
import sys
from types import ModuleType
from typing import Any, Iterator

from beeos import Call, Harness
from beeos._command import TRACE, format_time, settings

from ._escapes import printable

SETTINGS = (
    ("log_level", "error, warning, info, debug, or trace for the redacted wire", None),
    ("log_format", "plain or json", "plain"),
)
_LEVELS = settings.choice("critical", "error", "warning", "warn", "info", "debug", "trace")
_STYLES = settings.choice("plain", "json")
_OPERATION: contextvars.ContextVar[str | None] = contextvars.ContextVar("operation", default=None)


class _Unforgeable(logging.Formatter):
    """Marks each further line of an entry, so that no text in it can pass for another entry."""

    def __init__(self, plain: logging.Formatter) -> None:
        super().__init__()
        self._plain = plain

    def format(self, record: logging.LogRecord) -> str:
        return "\n  | ".join(printable(self._plain.format(record)).splitlines())


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": format_time(record.created),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            "operation_id": getattr(record, "operation_id", _OPERATION.get()),
            "exception": record.exc_info and self.formatException(record.exc_info),
        }
        given = {name: value for name, value in entry.items() if value}
        is_ours = "beeos" in record.name.split(".")  # others may mean anything by `summary`
        return json.dumps({**given, **(getattr(record, "summary", {}) if is_ours else {})})


def begin(args: argparse.Namespace) -> logging.Handler:
    """Ours is the handler of last resort, so any that a TARGET adds takes its place."""
    _given(args, "log_level")
    handler = logging.lastResort = logging.StreamHandler()
    plain = _Unforgeable(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    handler.setFormatter(_JsonFormatter() if _given(args, "log_format") == "json" else plain)
    logging.addLevelName(TRACE, "TRACE")
    return handler


def configure(args: argparse.Namespace, target: ModuleType | None = None) -> None:
    """Call it once the TARGET is imported, since that may set variables and logging too."""
    handler, ours, level = begin(args), logging.getLogger("beeos"), _given(args, "log_level")
    theirs = [each for each in (*ours.handlers, *logging.root.handlers) if _is_real(each)]
    if not theirs:
        level = level or ("info" if args.command == "run" else "warning")
        # On the root, a stray logging.warning() cannot swap the format that was asked for.
        if _given(args, "log_format") == "json" or logging.root.handlers:
            logging.root.addHandler(handler)
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if name.partition(".")[0] == "beeos" and isinstance(logger, logging.Logger):
            logger.disabled = False  # dictConfig turns off all that it does not name
    for logger in (ours, *_loggers_of(target)) if level else ():
        if logger.level == logging.NOTSET:
            logger.setLevel(str(level).upper())


def guard_own_handlers() -> None:
    """Give the TARGET's plain formats the same marks as ours.

    That is done as each entry is made, since a mere `logging.warning()` may add a handler.
    """
    make_record = logging.getLogRecordFactory()

    def make_guarded(name: str, *args: Any, **options: Any) -> logging.LogRecord:
        logger: logging.Logger | None = logging.getLogger(name)
        while logger:
            for handler in logger.handlers:
                plain = handler.formatter or logging.Formatter()
                # A file of one logger's own may hold data, which marks would spoil.
                stream = getattr(handler, "stream", None)
                is_the_log = stream in (sys.stdout, sys.stderr) or (stream and not logger.parent)
                if is_the_log and type(plain) is logging.Formatter:
                    handler.setFormatter(_Unforgeable(plain))
            logger = logger.parent
        return make_record(name, *args, **options)

    logging.setLogRecordFactory(make_guarded)


def label_lines(args: argparse.Namespace, harness: Harness) -> None:
    """In the JSON format, give each line that a handler logs the id of its operation."""
    # A vendored copy of an earlier release has no `around`.
    if _given(args, "log_format") == "json" and hasattr(harness, "around"):
        harness.around(_labelled)


@contextlib.contextmanager
def _labelled(call: Call) -> Iterator[None]:
    token = _OPERATION.set(call.operation_id)
    try:
        yield
    finally:
        _OPERATION.reset(token)


def _given(args: argparse.Namespace, name: str) -> str | None:
    text = getattr(args, name, None) or settings.from_variables(name)
    return text and str(settings.parsed(name, text, _LEVELS if name == "log_level" else _STYLES))


def _is_real(handler: logging.Handler) -> bool:
    return not isinstance(handler, logging.NullHandler)


def _loggers_of(target: ModuleType | None) -> list[logging.Logger]:
    """Its package's, and those that its module holds. Other libraries' output is not redacted."""
    if target is None:
        return []
    held = [each for each in vars(target).values() if type(each) is logging.Logger]
    return [logging.getLogger(target.__name__.partition(".")[0]), *held]
