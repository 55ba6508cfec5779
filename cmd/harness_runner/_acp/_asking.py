"""What makes an agent ask before it acts, since the runner can refuse only what it is asked.

The variables are set for every agent, because a command such as `npx ...` does not show which one
it starts. An agent ignores those of the others.
"""

from __future__ import annotations

import json
import os
import secrets
from typing import Any

from ._protocol import at

_OPENCODE_AGENTS = ("build", "plan", "general", "explore")


def variables(*, allows_all: bool) -> dict[str, str]:
    """To add to the environment. What the operator has set there stays."""
    wanted = {
        "OPENCODE_SERVER_PASSWORD": secrets.token_hex(16),  # its port is open to all local users
        "INITIAL_AGENT_MODE": "read-only",  # codex-acp's
    }
    unset = {name: value for name, value in wanted.items() if not _given(name)}
    # Our rules beat each "deny" in OpenCode's configuration, so an automatic yes would too.
    return unset if allows_all or _given("OPENCODE_PERMISSION") else {**unset, **_opencode_rules()}


def _opencode_rules() -> dict[str, str]:
    """OpenCode merges all its rules by name, and the last that matches wins.

    So "*" loses to what follows it in a configuration file, and to the rules of one of its agents.
    "**" matches the same, but is a new name, and so comes last.
    """
    rules = {"OPENCODE_PERMISSION": '{"*":"ask"}'}
    try:
        config = json.loads(_given("OPENCODE_CONFIG_CONTENT") or "{}")
        if isinstance(at(config, "permission"), str) or at(config, "permission", "*"):
            return {}  # the operator's environment has a rule for everything
        agents = config.setdefault("agent", {})
        levels: list[Any] = [config, *(agents.setdefault(name, {}) for name in _OPENCODE_AGENTS)]
        for level in levels:
            level.setdefault("permission", {})["**"] = "ask"
    except (ValueError, TypeError, AttributeError):  # it is not made of plain JSON objects
        return rules
    return {**rules, "OPENCODE_CONFIG_CONTENT": json.dumps(config)}


def _given(name: str) -> str:
    return os.environ.get(name, "").strip()
