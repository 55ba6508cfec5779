"""The body of an agent sync. Its shape is assumed."""

from __future__ import annotations

from typing import Any, Iterable, Mapping

from ._types import JsonObject


def sync_body(
    agents: Iterable[Mapping[str, Any]], *, prompts: bool, a2a: bool, terminal: bool, models: bool
) -> JsonObject:
    """Each agent's own fields win over the five that are always sent."""
    able = {"streaming": prompts, "a2a": a2a, "terminal": terminal, "modelsList": models}
    usual = {"name": "", "description": "", "version": "1.0.0", "capabilities": {}, "skills": []}
    return {
        "agents": [
            {**usual, **agent, "capabilities": {**able, **agent.get("capabilities", {})}}
            for agent in agents
        ]
    }
