"""An agent as a Django management command.

Save it as `yourapp/management/commands/agent.py`, and run `python manage.py agent`.
With `--reload`, it starts again after each edit, as `runserver` does. Do not start the harness in
`AppConfig.ready`, which runs in the reloader's parent and in every other command too.

Django closes dead database connections only around web requests, so the wrapper does that for our
workers. It does not reach the connections that `sync_to_async` opens for an async handler.
"""

from argparse import ArgumentParser
from contextlib import contextmanager
from typing import Any, Iterator

from django.contrib.auth import get_user_model
from django.core.management.base import BaseCommand
from django.db import close_old_connections
from django.utils import autoreload

from beeos import Call, Harness, Prompt

harness = Harness.from_env()


@harness.around
@contextmanager
def fresh_connections(call: Call) -> Iterator[None]:
    """As Django does for a request. A worker would otherwise keep a dead connection for ever."""
    close_old_connections()
    try:
        yield
    finally:
        close_old_connections()


@harness.on_prompt
def answer(prompt: Prompt) -> str:
    return f"We have {get_user_model().objects.count()} users."


class Command(BaseCommand):  # type: ignore[misc]
    help = "Serve the agent on BeeOS Cloud."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--reload", action="store_true", help="start again after each edit")

    def handle(self, *args: Any, **options: Any) -> None:
        if not options["reload"]:
            harness.run()
            return
        try:
            autoreload.run_with_reloader(harness.start)  # only the child process calls it
        finally:
            harness.stop()
