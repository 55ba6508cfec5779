"""What makes an agent ask before it acts, since the runner can refuse only what it is asked.

The variables are set for every agent, because a command such as `npx ...` does not show which one
it starts. An agent ignores those of the others.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets

from ._protocol import at


def variables(*, allows_all: bool) -> dict[str, str]:
    """Those that the operator has not set."""
    wanted = {
        "OPENCODE_SERVER_PASSWORD": secrets.token_hex(16),  # its port is open to all local users
        "INITIAL_AGENT_MODE": "read-only",  # codex-acp's
    }
    # This rule beats each "deny" in OpenCode's configuration, so an automatic yes would too.
    if not (allows_all or _opencode_has_a_rule_for_all()):
        wanted["OPENCODE_PERMISSION"] = '{"*":"ask"}'
    return {name: value for name, value in wanted.items() if not os.environ.get(name, "").strip()}


def _opencode_has_a_rule_for_all() -> bool:
    with contextlib.suppress(ValueError):
        rules = at(json.loads(os.environ.get("OPENCODE_CONFIG_CONTENT", "")), "permission")
        return isinstance(rules, str) or at(rules, "*") is not None
    return False
