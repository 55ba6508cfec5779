"""Choosing the agent: a TARGET, a program, an ACP agent, or the built-in one."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import Any, Callable, Mapping

from beeos import Harness, Prompt, _command, process
from beeos.errors import ConfigError

from . import _logs
from ._target import load_target

OPTIONS = {
    "--exec-files": ("exec", "give it the history, and attach the files it writes"),
    "--allow-tools": ("acp", "grant each permission that it asks for"),
    "--no-sandbox": ("acp", "run it without bubblewrap, so that it can read the key and the state"),
    "--ask-tools": ("acp", "ask in the chat for each permission that it wants"),
    "--acp-connectors": ("acp", "give it the connectors' tools, which act on the owner's accounts"),
    "--allow-slash-commands": ("acp", "let chat users give it commands, such as /review"),
}
ACP_VALUES = {
    "--acp-mode": ("ID", "put each session into this one of the agent's modes"),
    "--acp-auth": ("ID", "authenticate by this one of the agent's methods"),
    "--workspaces": ("DIR", "give each conversation a folder of its own in this one"),
}


def load_agent(
    args: argparse.Namespace,
    settings: Mapping[str, Any],
    stack: contextlib.ExitStack,
    default: Callable[[Prompt], object] | None = None,
) -> Harness:
    """`stack` ends what was started for the agent. Close it after the harness has stopped."""
    for flag, (kind, _) in OPTIONS.items():
        if getattr(args, flag[2:].replace("-", "_")) and getattr(args, kind) is None:
            raise ConfigError(f"{flag} goes with --{kind}")
    for flag in ACP_VALUES:
        if getattr(args, flag[2:].replace("-", "_")) is not None and args.acp is None:
            raise ConfigError(f"{flag} goes with --acp")
    if args.target:
        harness, module = load_target(args.target, settings)
        _logs.configure(args, module)
        _logs.label_lines(args, harness)
        return harness
    _logs.configure(args)
    if args.acp is not None:
        return _acp_agent(args, settings, stack)
    if args.exec is not None:
        from ._program import Program

        default = Program(_split("--exec", args.exec), files=args.exec_files)
    if default is None:
        raise ConfigError(
            "name the agent: a TARGET such as bot.py:answer, --exec 'CMD' or --acp 'CMD'"
        )
    harness = Harness.from_env(**settings)
    harness.on_prompt(default)
    return harness


def _acp_agent(
    args: argparse.Namespace, settings: Mapping[str, Any], stack: contextlib.ExitStack
) -> Harness:
    from ._acp import Options, Tools, serve

    if args.ask_tools and args.allow_tools:
        raise ConfigError("give --ask-tools or --allow-tools, not both")
    tools = Tools.ASK if args.ask_tools else Tools.ALLOW if args.allow_tools else Tools.REFUSE
    options = Options(
        tools=tools,
        allow_commands=args.allow_slash_commands,
        connectors=args.acp_connectors,
        is_confined=args.command == "run" and not args.no_sandbox,  # a chat's key is a throwaway
        mode=args.acp_mode and args.acp_mode.strip(),
        auth=args.acp_auth and args.acp_auth.strip(),
        workspaces=args.workspaces,
    )
    command = _split("--acp", args.acp)
    trial = Harness.from_env(**settings)  # so that a bad setting shows before the slow start
    chosen = _command.settings_of(trial)

    def make_harness(flags: dict[str, bool]) -> Harness:
        agents = [{**agent, "capabilities": flags} for agent in chosen.agents]
        return Harness.from_env(**{**settings, "agents": agents})

    leaving = set(_command.stop_signals()) - {signal.SIGINT}
    with _command.handling_signals(lambda *_: sys.exit(0), *leaving):  # a start can be slow
        serving = serve(command, options, make_harness, trial.state_dir, secret_paths(chosen))
        return stack.enter_context(serving)


def secret_paths(settings: _command.settings.Settings) -> list[Path]:
    usual_key = Path(os.path.expanduser(_command.settings.DEFAULT_KEY_FILE))
    return [settings.key_file, usual_key, settings.state_dir]


def _split(flag: str, command: str) -> list[str]:
    try:
        return process.split_command(command)
    except ConfigError as error:
        raise ConfigError(f"{flag} {error}") from None
