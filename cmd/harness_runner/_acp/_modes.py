"""`--acp-mode`: putting a session into one of the agent's modes."""

from __future__ import annotations

from typing import Any

from ._connection import AgentError
from ._protocol import at, choices_of, list_at, text_at
from ._supervisor import Agent


def set_mode(agent: Agent, session_id: str, opened: Any, mode: str) -> None:
    """`opened` is an answer that opened a session, which lists the modes in one of two ways."""
    known = [text_at(each, "id") for each in list_at(opened, "modes", "availableModes")]
    if mode in known:
        agent.call("session/set_mode", {"sessionId": session_id, "modeId": mode})
        return
    for option in list_at(opened, "configOptions"):
        if at(option, "category") == "mode":
            known += [text_at(each, "value") for each in choices_of(option)]
            if mode in known:
                choice = {"sessionId": session_id, "configId": text_at(option, "id"), "value": mode}
                agent.call("session/set_config_option", choice)
                return
    names = ", ".join(dict.fromkeys(known)) or "none"
    raise AgentError(f"--acp-mode {mode!r} is not one of its modes, which are: {names}")
