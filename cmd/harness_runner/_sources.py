"""The user's own source files, which `chat --reload` watches and loads again."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import Iterator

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
