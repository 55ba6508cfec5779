"""The harness's settings: one table for keyword arguments, variables and flags."""

from __future__ import annotations

import contextvars
import dataclasses
import difflib
import math
import os
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Mapping, Sequence

from typing_extensions import Literal, TypedDict

from .. import backoff
from .._runtime.host import expand, require_posix
from .._runtime.threads import blocking
from ..errors import ConfigError
from ..keys import Key
from ..lease._identity import state_folder
from ..wire._answers import CONTRACT_REVISION, MANIFEST_DIGEST, Lease
from ..wire._json import copied, listed
from ..wire._routes import base_url

if TYPE_CHECKING:
    import requests

DEFAULT_KEY_FILE = "~/.config/beeos/key.json"
_VARIABLES = {
    "gateway_url": ("AGENT_GATEWAY_URL",),
    "key_file": ("BEEOS_KEY_FILE", "BRIDGE_KEY_FILE"),
}
_SWITCH = {
    **dict.fromkeys(("1", "true", "yes", "on", "enabled"), True),
    **dict.fromkeys(("0", "false", "no", "off", "disabled", "none"), False),
}
_CAN_BE_OFF = ("delivery_key", "agent_name", "terminal", "health_port")


# A program that loads a user's module in order to run its harness sets this while it does so.
OVERRIDES: contextvars.ContextVar[Mapping[str, Any] | None] = contextvars.ContextVar(
    "beeos.overrides", default=None
)


def overrides() -> Mapping[str, Any] | None:
    """The settings that beat the user's own, or None if no program is loading the user's module.

    The module may use a vendored copy of this folder, whose `OVERRIDES` is another object than the
    one that was set. So the variable is found by its name.
    """
    for variable, value in contextvars.copy_context().items():
        if variable.name == OVERRIDES.name and isinstance(value, Mapping):
            return value
    return None


def _instance_id(text: str) -> str:
    if not re.fullmatch("inst_[0-9a-f]{24}", text.lower()):
        raise ConfigError("must be inst_ and 24 hex digits, as Cloud shows it")
    return text.lower()


def _path(text: str) -> Path:
    return Path(expand(text))


def _command(text: str) -> list[str]:
    from ..process import split_command

    return split_command(text) if os.name == "posix" else [text]  # refused in `resolve`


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
    key_file: Path = _setting(
        _path, f"the Ed25519 key (default: {DEFAULT_KEY_FILE}); `harness-runner keygen` makes one"
    )
    state_dir: Path = _setting(
        _path, "folder for the identity and journal (default: ~/.local/state/beeos/INSTANCE)"
    )
    journal: str = _setting(choice("disk", "memory"), "disk, or memory to write nothing", "disk")
    delivery_key: str | Callable[[], str] | None = _setting(
        _secret, "secret for session-model and cron calls"
    )
    allow_http: bool = _setting(_switch, "allow http:// and ws:// to other hosts", False)
    workers: int = _setting(
        _number(int, 0, 1024), "handlers that run at once; with 0, one on the main thread", 8
    )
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
    request_timeout: float = _setting(
        _number(float, 0.01, 604800), "seconds that another agent's request may take in all", 3600.0
    )
    patch_interval: float = _setting(
        _number(float, 0, 60), "least seconds between a reply's patches; 0 turns pacing off", 0.1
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
        _command, "serve this command to whoever Cloud admits to the terminal"
    )
    health_port: int | None = _setting(
        _number(int, 0, 65535), "serve /healthz, /readyz and /metrics on this port"
    )
    health_host: str = _setting(str, "the address for the health port", "127.0.0.1")

    # From code only.
    key: Key | None = None
    session: requests.Session | None = None
    agents: Sequence[Mapping[str, Any]] = ()
    agent_sync: Mapping[str, Any] | Callable[[Lease], Mapping[str, Any]] | None = None
    capabilities: Sequence[str] = ()
    fenced_retry: backoff.BackoffPolicy | None = backoff.FENCED
    handler_identity: str | None = None
    contract_revision: str = CONTRACT_REVISION
    manifest_digest: str = MANIFEST_DIGEST

    has_default_folder = False  # no setting: `resolve` notes that `state_dir` was not given


# The settings that also have a variable and a flag.
FIELDS = {field.name: field for field in dataclasses.fields(Settings) if field.metadata}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variables(name: str) -> tuple[str, ...]:
    return _VARIABLES.get(name, (f"BEEOS_{name.upper()}",))


def from_variables(name: str) -> str | None:
    """A variable's value, without the spaces, line end or quotes that env files leave on."""
    for variable in variables(name):
        text = os.environ.get(variable, "").strip().lstrip("\ufeff")
        if _ends_in_comment(name, text):
            raise ConfigError(
                f"{variable} seems to end in a comment, which systemd and Docker leave in the "
                "value. Move it to a line of its own, or if the # belongs there, put quotes "
                "around the value"
            )
        quoted = re.fullmatch(r"""(["'])([^"']*)\1""", text)
        text = quoted[2] if quoted else text
        if text:
            return text
    return None


def as_variables(flags: Mapping[str, str]) -> dict[str, str]:
    """Variables that mean what these flags do, in any folder."""
    found = {}
    for name, text in flags.items():
        if FIELDS[name].metadata["parse"] is _path:
            text = str(parsed(name, text, partial(_parse, name)).absolute())
        found[variables(name)[0]] = f'"{text}"' if _ends_in_comment(name, text) else text
    return found


def _ends_in_comment(name: str, text: str) -> bool:
    """`#1` is a number anywhere, and in a name, `#general` is a word."""
    unquoted = re.sub(r"""(?<!\w)("[^"]*"|'[^']*')""", '"', text)
    own = r"\w" if name == "agent_name" else r"\d+\b"
    return bool(re.search(rf'^#\s|(\s\s|\t|"\s*)#|\s#(?!{own})', unquoted))


def from_environment(given: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The variables' values, under those that are `given`, whose variables are not read."""
    given = given or {}
    values = {name: from_variables(name) for name in FIELDS if name not in given}
    return {**{name: value for name, value in values.items() if value is not None}, **given}


def parsed(name: str, value: object, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(str(value).strip())
    except ConfigError as error:
        raise ConfigError(f"{variables(name)[0]} ({flag(name)}) {error}") from None


def _parse(name: str, text: str) -> Any:
    """A word for on or off is never taken for a command, a name, a secret or a path."""
    parse, word = FIELDS[name].metadata["parse"], _SWITCH.get(text.lower())
    if word is False and name in _CAN_BE_OFF and (name, text) != ("health_port", "0"):
        return None  # port 0 is not "off": it means any free port
    takes_free_text = parse in (_command, _name, _secret, _path, str)
    if word is not None and takes_free_text:
        raise ConfigError(f"needs a value, not {text!r}: {FIELDS[name].metadata['help']}")
    return parse(text)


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


def _checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """Parse each setting by itself, and name all that are wrong at once."""
    required = ["gateway_url", "message_url", "instance_id"]
    if given.get("key") is None and given.get("key_file") is None:
        required.append("key_file")
        if os.path.exists(os.path.expanduser(DEFAULT_KEY_FILE)) and not from_variables("key_file"):
            given = {**given, "key_file": DEFAULT_KEY_FILE}
    problems = [_missing(name) for name in required if given.get(name) is None]
    known = [field.name for field in dataclasses.fields(Settings)]
    values = {}
    for name, value in given.items():
        is_split_command = name == "terminal" and isinstance(value, (list, tuple))
        is_key_function = name == "delivery_key" and callable(value)
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            problems.append(f"{name} is not a setting" + (f"; try {close[0]}" if close else ""))
        elif name not in FIELDS or is_split_command or is_key_function:
            values[name] = value
        elif value is not None:
            try:
                values[name] = parsed(name, value, partial(_parse, name))
            except ConfigError as error:
                problems.append(str(error))
    if problems:
        raise ConfigError("\n".join(problems))
    return values


def resolve(given: Mapping[str, Any]) -> Settings:
    """Check the settings, also against each other, and fill in those that follow from others."""
    settings = Settings(**_checked({**given, **(overrides() or {})}))
    if settings.relay or settings.terminal:
        require_posix()
    on_disk = settings.journal == "disk"
    if (settings.standby or settings.relay) and not on_disk:
        raise ConfigError("--standby and --relay need the state folder, so not --journal memory")
    settings.has_default_folder = settings.state_dir is None
    settings.state_dir = state_folder(settings.state_dir, settings.instance_id, on_disk)
    settings.capabilities = listed(settings.capabilities)
    settings.agents = _agents(settings)
    body = settings.agent_sync
    if not (body is None or callable(body) or isinstance(body, Mapping)):
        raise ConfigError("agent_sync is the whole body as a dict, or a function that gives it")
    settings.agent_sync = blocking(body, "agent_sync") if callable(body) else copied(body)
    return settings


def _agents(settings: Settings) -> list[Mapping[str, Any]]:
    """`agent_name` names the first agent, unless that has a name of its own."""
    given, name = settings.agents, settings.agent_name
    agents: list[Any] = [given] if isinstance(given, Mapping) else list(given or ())
    if name and not agents:
        agents = [{}]
    if not all(isinstance(agent, Mapping) for agent in agents):
        raise ConfigError('agents is a list of dicts, such as [{"name": "Clerk"}]')
    if name:
        agents[0] = {"name": name, **agents[0]}
    names = [agent.get("name") for agent in agents]
    if not all(name and isinstance(name, str) and names.count(name) == 1 for name in names):
        raise ConfigError("each of the agents needs a name of its own")
    if agents and settings.agent_sync is not None:
        raise ConfigError("agent_sync is the whole body, so leave out agent_name and agents")
    return [copied(dict(agent)) for agent in agents]


class Keywords(TypedDict, total=False):
    """The keywords of `Harness`, for editors and type checkers."""

    gateway_url: str | None
    message_url: str | None
    instance_id: str | None
    key_file: str | os.PathLike[str] | None
    state_dir: str | os.PathLike[str] | None
    journal: Literal["disk", "memory"] | None
    delivery_key: str | Callable[[], str] | None
    allow_http: bool | None
    workers: int | None
    prefetch: int | None
    renew_interval: float | None
    drain_timeout: float | None
    cancel_grace: float | None
    request_timeout: float | None
    patch_interval: float | None
    grants: Literal["verify", "require", "off"] | None
    agent_name: str | None
    realtime: bool | None
    standby: bool | None
    relay: bool | None
    terminal: str | Sequence[str] | Literal[False] | None
    health_port: int | None
    health_host: str | None
    key: Key | None
    session: requests.Session | None
    agents: Sequence[Mapping[str, Any]]
    agent_sync: Mapping[str, Any] | Callable[[Lease], Mapping[str, Any]] | None
    capabilities: Sequence[str]
    fenced_retry: backoff.BackoffPolicy | None
    handler_identity: str | None
    contract_revision: str
    manifest_digest: str
