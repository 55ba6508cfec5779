"""Choosing the agent: a TARGET, a program, or the built-in one."""

from __future__ import annotations

import argparse
from typing import Any, Callable, Mapping

from beeos import Harness, Prompt
from beeos._command import split_command
from beeos.errors import ConfigError

from . import _logs
from ._program import Program
from ._target import load_target


def load_agent(
    args: argparse.Namespace,
    settings: Mapping[str, Any],
    default: Callable[[Prompt], object] | None = None,
) -> Harness:
    if args.target:
        harness, module = load_target(args.target, settings)
        _logs.configure(args, module)
        return harness
    _logs.configure(args)
    if args.exec is not None:
        try:
            default = Program(split_command(args.exec))
        except ConfigError as error:
            raise ConfigError(f"--exec {error}") from None
    if default is None:
        raise ConfigError("name the agent: a TARGET such as bot.py:answer, or --exec 'CMD'")
    harness = Harness.from_env(**settings)
    harness.on_prompt(default)
    return harness
