"""Putting a session into the mode that `--acp-mode` names, or else into one that asks."""

from __future__ import annotations

from typing import Any, NamedTuple

from ._connection import AgentError
from ._protocol import at, choices_of, list_at, text_at
from ._supervisor import Agent


class _Mode(NamedTuple):
    id: str
    name: str
    option_id: str | None  # of the config option that chooses it, if one does


def set_mode(agent: Agent, session_id: str, opened: Any, chosen: str | None) -> None:
    """`opened` is an answer that opened a session."""
    modes = _modes_in(opened)
    asking = (each for each in modes if "ask" in (each.id.lower(), each.name.lower()))
    mode = next(asking if chosen is None else (each for each in modes if each.id == chosen), None)
    if mode and mode.option_id is None:
        agent.call("session/set_mode", {"sessionId": session_id, "modeId": mode.id})
    elif mode:
        choice = {"sessionId": session_id, "configId": mode.option_id, "value": mode.id}
        agent.call("session/set_config_option", choice)
    elif chosen is not None:
        names = ", ".join(dict.fromkeys(each.id for each in modes)) or "none"
        raise AgentError(f"--acp-mode {chosen!r} is not one of its modes, which are: {names}")


def _modes_in(opened: Any) -> list[_Mode]:
    """The protocol has two ways to list them."""
    listed = list_at(opened, "modes", "availableModes")
    modes = [_Mode(text_at(each, "id"), text_at(each, "name"), None) for each in listed]
    for option in list_at(opened, "configOptions"):
        for each in choices_of(option) if at(option, "category") == "mode" else ():
            modes.append(
                _Mode(text_at(each, "value"), text_at(each, "name"), text_at(option, "id"))
            )
    return modes
