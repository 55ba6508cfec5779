"""Turning a TARGET, `pkg.module:name` or `file.py:name`, into a harness."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any, Mapping

from beeos import Harness, __version__, _command
from beeos.errors import ConfigError


def sdk_of(harness: object) -> Any:
    """The `_command` module of the copy of the SDK that made a harness. None for all else."""
    for kind in type(harness).__mro__:
        package, found, _ = kind.__module__.rpartition(".harness._harness")
        if found and kind.__name__ == "Harness":
            _check_version(package)
            try:
                return importlib.import_module(f"{package}._command")
            except ImportError:
                raise ConfigError(f"the vendored copy {package} lacks its _command.py") from None
    return None


def _check_version(package: str) -> None:
    version = getattr(sys.modules[package], "__version__", "unknown")
    if version != __version__:
        raise ConfigError(
            f"the vendored copy {package} is of version {version}, and this command of "
            f"{__version__}. Use one version for both, or run the program by itself"
        )


def load_target(
    target: str, settings: Mapping[str, Any], *, fresh: bool = False
) -> tuple[Harness, ModuleType]:
    """`settings` beat those in the module. `fresh` runs the module again if it is loaded."""
    where, _, name = (part.strip() for part in target.rpartition(":"))
    is_drive = name.startswith(("\\", "/"))  # the colon of C:\bot.py
    if not (where and name) or is_drive:
        raise ConfigError(f"TARGET {target!r} must be file.py:name or package.module:name")
    token = _command.settings.OVERRIDES.set(settings)  # every copy of the SDK sees these
    try:
        module = _import(where, fresh)
        agent: Any = module
        for part in name.split("."):
            if not hasattr(agent, part):
                raise ConfigError(f"TARGET {target!r}: {where} has no {name!r}{_offers(module)}")
            agent = getattr(agent, part)
        if sdk_of(agent):
            return agent, module
        if not callable(agent):
            raise ConfigError(f"TARGET {target!r} is neither a prompt function nor a Harness")
        # A function that the module gave to its own harness needs that harness running.
        for harness in vars(module).values():
            with contextlib.suppress(ConfigError):
                if (sdk := sdk_of(harness)) and sdk.handles(harness, agent):
                    return harness, module
        harness = Harness.from_env()
        harness.on_prompt(agent)
        return harness, module
    finally:
        _command.settings.OVERRIDES.reset(token)


def _import(where: str, fresh: bool) -> ModuleType:
    is_file = where.lower().endswith(".py")
    if is_file and not os.path.isfile(_command.expand(where)):
        raise ConfigError(f"TARGET names the file {where}, which is not there (in {os.getcwd()})")
    path = Path(_command.expand(where)).resolve()
    home = str(path.parent) if is_file else os.getcwd()
    if home not in sys.path:
        sys.path.insert(0, home)
    try:
        if not is_file and not (fresh and where in sys.modules):
            return importlib.import_module(where)
        if not is_file:
            return importlib.reload(sys.modules[where])
        name = path.stem if path.stem not in sys.modules else f"_beeos_target_{path.stem}"
        spec = importlib.util.spec_from_file_location(name, path)
        if not (spec and spec.loader):
            raise ImportError("its name must end in .py")
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:
        for name in list(sys.modules):  # a copy of another version may fail in any way
            if name.endswith(".harness._harness"):
                _check_version(name.rsplit(".", 2)[0])
        frames = traceback.extract_tb(error.__traceback__)[1:]
        theirs = [frame for frame in frames if "importlib" not in frame.filename]
        place = f" ({theirs[-1].filename}, line {theirs[-1].lineno})" if theirs else ""
        raise ConfigError(
            f"TARGET {where} does not import: {type(error).__name__}: {error}{place}"
        ) from error


def _offers(module: ModuleType) -> str:
    names = [
        name
        for name, value in vars(module).items()
        if isinstance(value, Harness) or getattr(value, "__module__", None) == module.__name__
    ]
    return f"; it has {', '.join(names)}" if names else ""
