"""The harness's settings: one table for keyword arguments, variables and flags."""

from __future__ import annotations

import dataclasses
import difflib
import math
import os
import re
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Mapping, Sequence

from .. import backoff
from .._paths import expand
from ..errors import ConfigError
from ..keys import Key
from ..lease._identity import state_folder
from ..process import split_command
from ..wire._json import encode, listed
from ..wire._lease import CONTRACT_REVISION, MANIFEST_DIGEST
from ..wire._routes import base_url

if TYPE_CHECKING:
    import requests

_VARIABLES = {
    "gateway_url": ("AGENT_GATEWAY_URL",),
    "key_file": ("BEEOS_KEY_FILE", "BRIDGE_KEY_FILE"),
}
_SWITCH = {
    **dict.fromkeys(("1", "true", "yes", "on", "enabled"), True),
    **dict.fromkeys(("0", "false", "no", "off", "disabled", "none"), False),
}
_CAN_BE_OFF = ("delivery_key", "agent_name", "terminal", "health_port")


def imposed() -> Mapping[str, Any] | None:
    """While the command or a test imports a user's module, the settings that beat the module's.

    They are kept over there, so that a vendored copy of this folder finds them too.
    """
    command = sys.modules.get("harness_runner._target")
    return command.imposed.get() if command else None


def _instance_id(text: str) -> str:
    if not re.fullmatch("inst_[0-9a-f]{24}", text.lower()):
        raise ConfigError("must be inst_ and 24 hex digits, as Cloud shows it")
    return text.lower()


def _path(text: str) -> Path:
    return Path(expand(text))


def _name(text: str) -> str | None:
    return text or None


def _secret(text: str) -> str:
    if not re.fullmatch("[ -~]+", text):
        raise ConfigError("must be printable ASCII on one line")
    return text


def _number(kind: type, least: float, most: float) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            what = "a whole number" if kind is int else "a number of seconds"
            raise ConfigError(f"must be {what} from {least} to {most}, not {text!r}")
        return value

    return parse


def choice(*options: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in options:
            raise ConfigError(f"must be one of {', '.join(options)}, not {text!r}")
        return text.lower()

    return parse


def _switch(text: str) -> bool:
    return _SWITCH[choice(*_SWITCH)(text)]


def _setting(parse: Callable[[str], Any], help: str, default: Any = None) -> Any:
    metadata = {"parse": parse, "help": help, "switch": parse is _switch}
    return dataclasses.field(default=default, metadata=metadata, repr=parse is not _secret)


@dataclass
class Settings:
    gateway_url: str = _setting(base_url, "the Agent Gateway's URL")
    message_url: str = _setting(base_url, "the Message Service's URL")
    instance_id: str = _setting(_instance_id, "the instance that Cloud bound to this key")
    key_file: Path = _setting(_path, "the Ed25519 key; `harness-runner keygen` makes one")
    state_dir: Path = _setting(
        _path, "folder for the identity and journal (default: ~/.local/state/beeos/INSTANCE)"
    )
    journal: str = _setting(choice("disk", "memory"), "disk, or memory to write nothing", "disk")
    delivery_key: str | None = _setting(_secret, "secret for session-model and cron calls")
    workers: int = _setting(_number(int, 1, 1024), "handlers that run at once", 8)
    prefetch: int = _setting(_number(int, 1, 1024), "deliveries held beyond the workers", 32)
    renew_interval: float = _setting(
        _number(float, 0.01, 3600), "seconds between renewals of held deliveries", 20.0
    )
    drain_timeout: float = _setting(
        _number(float, 0, 86400), "seconds that running handlers get at a stop", 30.0
    )
    cancel_grace: float = _setting(
        _number(float, 0, 86400), "seconds before a handler that ignores a cancel is replaced", 10.0
    )
    grants: str = _setting(
        choice("verify", "require", "off"), "execution grants: verify, require or off", "verify"
    )
    agent_name: str | None = _setting(_name, "declare one agent of this name, and no other")
    realtime: bool | None = _setting(
        _switch, "hold the socket that Stop arrives on (default: with a prompt handler)"
    )
    standby: bool = _setting(_switch, "wait for the state folder if another process has it", False)
    relay: bool = _setting(_switch, "let this user's other processes post with `send`", False)
    terminal: Sequence[str] | None = _setting(
        split_command, "serve this command to whoever Cloud admits to the terminal"
    )
    health_port: int | None = _setting(
        _number(int, 0, 65535), "serve /healthz, /readyz and /metrics on this port"
    )
    health_host: str = _setting(str, "the address for the health port", "127.0.0.1")

    # From code only.
    key: Key | None = None
    session: requests.Session | None = None
    agents: Sequence[Mapping[str, Any]] = ()
    agent_sync: Mapping[str, Any] | None = None
    capabilities: Sequence[str] = ()
    fenced_retry: backoff.BackoffPolicy | None = backoff.FENCED
    handler_identity: str | None = None
    contract_revision: str = CONTRACT_REVISION
    manifest_digest: str = MANIFEST_DIGEST


FIELDS = {field.name: field for field in dataclasses.fields(Settings) if field.metadata}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variables(name: str) -> tuple[str, ...]:
    return _VARIABLES.get(name, (f"BEEOS_{name.upper()}",))


def from_variables(name: str) -> str | None:
    """A variable's value, without the spaces, line end or quotes that env files leave on."""
    for variable in variables(name):
        text = os.environ.get(variable, "").strip().lstrip("\ufeff")
        quoted = re.fullmatch(r"""(["'])([^"']*)\1""", text)
        text = quoted[2] if quoted else text
        if text:
            return text
    return None


def from_environment() -> dict[str, Any]:
    values = {name: from_variables(name) for name in FIELDS}
    return {name: value for name, value in values.items() if value is not None}


def parsed(name: str, value: object, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(str(value).strip())
    except ConfigError as error:
        raise ConfigError(f"{variables(name)[0]} ({flag(name)}) {error}") from None


def _parse(name: str, text: str) -> Any:
    """A word for on or off is never taken for a command, a name, a secret or a path."""
    parse, word = FIELDS[name].metadata["parse"], _SWITCH.get(text.lower())
    if word is None or parse not in (split_command, _name, _secret, _path, str):
        return None if word is False and text != "0" and name in _CAN_BE_OFF else parse(text)
    if word or name not in _CAN_BE_OFF:
        raise ConfigError(f"needs a value, not {text!r}: {FIELDS[name].metadata['help']}")
    return None


def folder_of(given: Mapping[str, Any]) -> Path:
    """The state folder, for a process that needs no other setting."""
    found = {}
    for name in ("state_dir", "instance_id"):
        if text := given.get(name) or from_variables(name):
            found[name] = parsed(name, text, partial(_parse, name))
    if not found:
        raise ConfigError("set BEEOS_STATE_DIR or BEEOS_INSTANCE_ID, as the harness has them")
    return state_folder(found.get("state_dir"), found.get("instance_id", ""))


def _missing(name: str) -> str:
    if from_variables(name):
        return f"pass {name}=, or call Harness.from_env() to read {variables(name)[0]}"
    return f"set {variables(name)[0]} or {flag(name)}: {FIELDS[name].metadata['help']}"


def resolve(given: Mapping[str, Any]) -> Settings:
    """Check every setting, and name all that are wrong at once."""
    values, problems = {**given, **(imposed() or {})}, []
    known = [field.name for field in dataclasses.fields(Settings)]
    for name in ("gateway_url", "message_url", "instance_id", "key_file"):
        if values.get(name) is None and not (name == "key_file" and values.get("key")):
            problems.append(_missing(name))
    for name, value in list(values.items()):
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            problems.append(f"{name} is not a setting" + (f"; try {close[0]}" if close else ""))
        elif name in FIELDS and value is None:
            del values[name]
        elif name in FIELDS and not (name == "terminal" and isinstance(value, (list, tuple))):
            try:
                values[name] = parsed(name, value, partial(_parse, name))
            except ConfigError as error:
                problems.append(str(error))
    if problems:
        raise ConfigError("\n".join(problems))
    settings = Settings(**values)
    on_disk = settings.journal == "disk"
    if (settings.standby or settings.relay) and not on_disk:
        raise ConfigError("--standby and --relay need the state folder, so not --journal memory")
    settings.state_dir = state_folder(settings.state_dir, settings.instance_id, on_disk)
    settings.capabilities = listed(settings.capabilities)
    settings.agents = _agents(settings)
    return settings


def _agents(settings: Settings) -> list[Mapping[str, Any]]:
    """`agent_name` names the first agent, unless that has a name of its own."""
    given, name = settings.agents, settings.agent_name
    agents: list[Any] = [given] if isinstance(given, Mapping) else list(given or [{}] * bool(name))
    if not all(isinstance(agent, Mapping) for agent in agents):
        raise ConfigError('agents is a list of dicts, such as [{"name": "Clerk"}]')
    if name:
        agents[0] = {"name": name, **agents[0]}
    names = [agent.get("name") for agent in agents]
    if not all(name and isinstance(name, str) and names.count(name) == 1 for name in names):
        raise ConfigError("each of the agents needs a name of its own")
    if agents and settings.agent_sync is not None:
        raise ConfigError("agent_sync is the whole body, so leave out agent_name and agents")
    encode([[dict(agent) for agent in agents], settings.agent_sync])  # refuses what is not JSON
    return agents
