"""The body of an agent sync. Its shape is assumed."""

from __future__ import annotations

from typing import Any, Iterable, Mapping

from ._types import JsonObject

# The flag that tells Cloud's callers of a method, or of all the methods of one kind.
_FLAGS = {
    "session/prompt": "streaming",
    "models/list": "modelsList",
    "session/set_model": "modelsSet",
    "skills/list": "skillsList",
    "skills/install": "skillsInstall",
    "skills/update": "skillsUpdate",
    "skills/uninstall": "skillsUninstall",
    "cron": "cron",
    "mcp": "mcp",
    "canvas": "canvas",
}


def sync_body(
    agents: Iterable[Mapping[str, Any]], methods: Iterable[str], *, a2a: bool, terminal: bool
) -> JsonObject:
    """Each agent's own fields win over the five that are always sent."""
    able = {"streaming": False, "a2a": a2a, "terminal": terminal, "modelsList": False}
    for method in sorted(methods):
        flag = _FLAGS.get(method) or _FLAGS.get(method.partition("/")[0])
        if flag:
            able[flag] = True
    usual = {"name": "", "description": "", "version": "1.0.0", "capabilities": {}, "skills": []}
    return {
        "agents": [
            {**usual, **agent, "capabilities": {**able, **agent.get("capabilities", {})}}
            for agent in agents
        ]
    }
