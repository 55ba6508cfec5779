"""The user's own code: a TARGET, `pkg.module:name` or `file.py:name`, as a harness."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import sys
import sysconfig
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any, Iterator, Mapping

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


# Its source files, which `chat --reload` watches and loads again.


_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


class Sources:
    """Make it before the TARGET is loaded: what is imported by then is not the user's."""

    def __init__(self) -> None:
        self._ours = {name.partition(".")[0] for name in sys.modules}
        self._standard = Path(sysconfig.get_path("stdlib"))
        self._stamps: dict[str, object] = {}
        self._is_broken = False
        # Python trusts its cache of a file that has the same size and was saved in the same second.
        sys.dont_write_bytecode = True

    def watch(self) -> None:
        """Take note of the files that have been imported since the last call."""
        for module in self._modules().values():
            self._stamps.setdefault(str(module.__file__), _stamp(str(module.__file__)))

    def have_changed(self) -> bool:
        return self._is_broken or any(_stamp(path) != was for path, was in self._stamps.items())

    @contextlib.contextmanager
    def forgotten(self) -> Iterator[None]:
        """Imports in here run the files again. If that fails, the old modules stay in use."""
        old = self._modules()
        # A folder with no __init__.py has no file, but keeps its modules as attributes.
        for name in list(old):
            while (name := name.rpartition(".")[0]) in sys.modules:
                old[name] = sys.modules[name]
        for name in old:
            del sys.modules[name]
        importlib.invalidate_caches()
        self._is_broken = True
        try:
            yield
        except BaseException:
            sys.modules.update(old)
            raise
        self._stamps, self._is_broken = {}, False
        self.watch()

    def _modules(self) -> dict[str, ModuleType]:
        return {
            name: module
            for name, module in sys.modules.copy().items()
            if name.partition(".")[0] not in self._ours and self._is_users(module)
        }

    def _is_users(self, module: ModuleType) -> bool:
        path = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        is_library = self._standard in path.parents or _LIBRARY_FOLDERS.intersection(path.parts)
        return path.suffix.lower() == ".py" and not is_library


def _stamp(path: str) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
