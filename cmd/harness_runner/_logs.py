"""Logging to stderr, plain or as JSON lines."""

from __future__ import annotations

import argparse
import json
import logging

from beeos._command import TRACE, format_time, settings

SETTINGS = (
    ("log_level", "error, warning, info, debug, or trace for the redacted wire", None),
    ("log_format", "plain or json", "plain"),
)
_LEVELS = settings.choice("critical", "error", "warning", "warn", "info", "debug", "trace")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": format_time(record.created),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            "operation_id": getattr(record, "operation_id", None),
            "exception": record.exc_info and self.formatException(record.exc_info),
        }
        return json.dumps({name: value for name, value in entry.items() if value})


def configure(args: argparse.Namespace) -> None:
    def given(name: str, default: str) -> str:
        return getattr(args, name, None) or settings.from_variables(name) or default

    usual = "info" if args.command == "run" else "warning"
    level = settings.parsed("log_level", given("log_level", usual), _LEVELS)
    style = settings.parsed(
        "log_format", given("log_format", "plain"), settings.choice("plain", "json")
    )
    handler = logging.StreamHandler()
    plain = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s")
    handler.setFormatter(_JsonFormatter() if style == "json" else plain)
    logging.addLevelName(TRACE, "TRACE")
    number = logging.getLevelName(level.upper())
    # Other libraries' debug output is not redacted, so only ours goes below INFO.
    logging.basicConfig(level=max(number, logging.INFO), handlers=[handler])
    logging.getLogger("beeos").setLevel(number)
