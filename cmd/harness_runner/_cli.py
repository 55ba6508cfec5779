"""The command line, and what each error means for the exit code."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import sys
from typing import Any, Callable, Sequence

import beeos
from beeos._command import settings

from . import _host, _logs
from ._agent import ACP_VALUES, OPTIONS, load_agent
from ._escapes import printable

_CONNECTION = ("gateway_url", "message_url", "instance_id", "key_file", "state_dir", "delivery_key")
_EPILOG = (
    "A flag beats its variable, which beats the default. "
    "Exit codes: 0 for a clean stop, 2 for bad settings, 1 for a fatal refusal."
)
_NO_THREADS = (
    "the system refuses another thread. Raise the limit on processes or memory, "
    "or make each thread's stack smaller, as with `ulimit -s 256`"
)


def main(argv: Sequence[str] | None = None) -> int:
    if _host.IS_FROZEN and sys.argv[1:2] == [_host.PIPE_COMMAND]:
        from ._acp import _pipe

        _pipe.main(*sys.argv[2:])
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe's encoding may be a narrow one
    args = _parser().parse_args(argv)
    # A blank flag, as an unset shell variable leaves it, counts as not given.
    flags = {name: getattr(args, name, None) for name in settings.FIELDS}
    args.flags = {name: value for name, value in flags.items() if value and value.strip()}
    code = 0
    try:
        code = _obey(args)
    except KeyboardInterrupt:
        pass
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except SystemExit as leaving:
        code = leaving.code if isinstance(leaving.code, int) else 1
    except Exception as error:
        kinds = [kind.__name__ for kind in type(error).__mro__]  # a vendored copy has its own
        lacks_threads = str(error) == "can't start new thread"
        if "BeeOSError" not in kinds and not lacks_threads:
            raise
        for line in printable(_NO_THREADS if lacks_threads else str(error)).splitlines():
            print(f"harness-runner: {line}", file=sys.stderr)
        code = 2 if "ConfigError" in kinds else 1
    if args.command in ("run", "chat"):
        _host.exit_soon(code)
    return code


def _obey(args: argparse.Namespace) -> int:
    if args.command in ("run", "chat"):
        _prepare_for_handlers(args)
    else:
        _logs.configure(args)
    if args.command != "run":
        return _main_of(args)(args)
    _host.step_aside_as_pid_one()
    with contextlib.ExitStack() as stack:
        load_agent(args, args.flags, stack).run()
    return 0


def _prepare_for_handlers(args: argparse.Namespace) -> None:
    _logs.begin(args)
    _logs.guard_own_handlers()
    for stream in (sys.stdout, sys.stderr):  # or what they print to a file waits, and dies with us
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True)
    # A process that a handler spawns imports the TARGET again, and has only the variables.
    os.environ.update(settings.as_variables(args.flags))


def _main_of(args: argparse.Namespace) -> Callable[[argparse.Namespace], int]:
    """Imported late, so that `run` never loads the local cloud, and by name, for PyInstaller."""
    if args.command == "chat":
        from ._chat import main
    elif args.command == "cloud":
        from ._cloud import main
    elif args.command == "status":
        from ._admin import show_status as main
    elif args.command == "dismiss":
        from ._admin import dismiss as main
    elif args.command == "send":
        from ._admin import send as main
    elif args.command == "keygen":
        from ._admin import keygen as main
    elif args.report:
        from ._report import main
    else:
        from ._doctor import main
    return main


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="harness-runner",
        description="Make a Python function, a program or a coding agent a BeeOS agent.",
        epilog="To try it with no account: echo hello | harness-runner chat",
    )
    parser.add_argument("--version", action="version", version=beeos.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, more: str = "") -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}. {more}"
        return commands.add_parser(
            name, help=summary, description=description, epilog=_EPILOG, allow_abbrev=False
        )

    run = command("run", "serve an agent on the configured Cloud", "SIGTERM or Ctrl-C drains it.")
    _add_agent(run)
    _add_settings(run)

    chat = command(
        "chat",
        "chat with an agent through a local cloud",
        "Each line of input is a prompt; /help lists the commands. Ctrl-C cancels a reply. "
        "Without an agent, a small built-in one answers.",
    )
    _add_agent(chat)
    chat.add_argument(
        "--agent", metavar="NAME", help="the declared agent to talk to (default: the first)"
    )
    chat.add_argument(
        "--reload", action="store_true", help="load the TARGET again after each edit of your files"
    )
    _add_settings(chat, without=_CONNECTION)

    send = command("send", "post a message through the live harness", "That needs --relay.")
    send.add_argument("conversation", metavar="CONVERSATION", help="the conversation's id")
    send.add_argument("text", metavar="TEXT", help="the message, or - to read it from stdin")
    send.add_argument("--id", help="the message's id; the same one again posts nothing new")
    status = command("status", "say who holds the state folder, and what is unsettled")
    status.add_argument("--stacks", action="store_true", help="show where each handler is")
    status.add_argument("--json", action="store_true", help="print one JSON line")
    dismiss = command(
        "dismiss",
        "take an operation off the list of the unsettled",
        "It tells Cloud nothing, and lets nothing run twice.",
    )
    dismiss.add_argument("operation", metavar="OPERATION", help="its id, as `status` shows it")
    for each in (send, status, dismiss):
        _add_settings(each, without=list(settings.FIELDS.keys() - {"state_dir", "instance_id"}))

    cloud = command(
        "cloud",
        "run the local cloud alone, for development",
        "Prints the settings to connect with, and trusts the first key that it sees.",
    )
    cloud.add_argument("--json", action="store_true", help="print one JSON line, not exports")
    cloud.add_argument("--port", type=int, default=0, help="the gateway's port (default: any)")
    cloud.add_argument(
        "--lease-ttl", type=float, default=60, metavar="SECONDS", help="(default: 60)"
    )

    keygen = command("keygen", "make a key file and print its public key", "Never overwrites.")
    keygen.add_argument(
        "path", nargs="?", help=f"default: $BEEOS_KEY_FILE, or {settings.DEFAULT_KEY_FILE}"
    )
    keygen.add_argument("--key-file", metavar="PATH", help="the same as path")

    doctor = command(
        "doctor",
        "check a set-up and say what to fix",
        "It never registers, unless it is asked for a report.",
    )
    doctor.add_argument(
        "--report",
        nargs="?",
        const="beeos-report.txt",
        metavar="FILE",
        help="take the lease, serve your test messages, and write which assumed shapes Cloud took",
    )
    doctor.add_argument("--acp", metavar="CMD", help="fail if this agent could get no sandbox")
    doctor.add_argument("--no-sandbox", action="store_true", help="do not check the sandbox")
    _add_settings(doctor)
    return parser


def _add_agent(parser: argparse.ArgumentParser) -> None:
    agent = parser.add_mutually_exclusive_group()
    agent.add_argument(
        "target",
        nargs="?",
        metavar="TARGET",
        help="file.py:name or package.module:name, of a prompt function or a Harness",
    )
    agent.add_argument(
        "--exec",
        metavar="CMD",
        help="a program, run for each prompt with no shell: prompt on stdin, reply on stdout",
    )
    agent.add_argument(
        "--acp",
        metavar="CMD",
        help="an agent that speaks the Agent Client Protocol on stdio, such as 'opencode acp'",
    )
    for flag, (kind, help) in OPTIONS.items():
        parser.add_argument(flag, action="store_true", help=f"with --{kind}: {help}")
    for flag, (metavar, help) in ACP_VALUES.items():
        parser.add_argument(flag, metavar=metavar, help=f"with --acp: {help}")


def _add_settings(parser: argparse.ArgumentParser, without: Sequence[str] = ()) -> None:
    group = parser.add_argument_group("settings")
    rows = [(name, each.metadata["help"], each.default) for name, each in settings.FIELDS.items()]
    for name, help, default in (*rows, *_logs.SETTINGS):
        if name not in without:
            usual = f" (default: {default})" if default else ""
            kind: dict[str, Any] = {"metavar": name.rpartition("_")[2].upper()}
            if name in settings.FIELDS and settings.FIELDS[name].metadata["switch"]:
                kind = {"action": "store_const", "const": "1"}
                off = settings.flag(f"no_{name}")
                group.add_argument(
                    off, dest=name, action="store_const", const="0", help="turn it off"
                )
            help = f"{help}{usual} [{', '.join(settings.variables(name))}]"
            group.add_argument(settings.flag(name), help=help, **kind)
