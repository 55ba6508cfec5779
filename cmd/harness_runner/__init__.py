"""The `harness-runner` command: flags, signals, logging and exit codes."""

__all__: "list[str]" = []
