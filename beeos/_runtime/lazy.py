"""Names of a package that load when they are first used.

Inside the SDK, a function that alone needs a part imports it in its own body. A package does the
same for its users through `on_first_use`. It also imports each name under `if TYPE_CHECKING:`,
which never runs, but which editors, mypy and PyInstaller read.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from typing import Any, Callable, Iterable, Mapping

from ..errors import ConfigError


class PartLeftOut(ConfigError, ModuleNotFoundError):
    """A vendored copy was asked for a part that it does not hold."""


def on_first_use(
    module_name: str, homes: Mapping[str, str], submodules: Iterable[str] = ()
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Make a module's `__getattr__` and `__dir__`.

    `homes` gives the relative name of the module that defines each name. A name in `submodules`
    is the module of that name, unless it has a home or is defined already. Python's import locks
    make it safe for several threads to ask at once.
    """
    module = sys.modules[module_name]
    parts = set(submodules) - set(homes) - set(vars(module))

    def is_present(part: str) -> bool:
        return importlib.util.find_spec(f".{part}", module.__package__) is not None

    def load(name: str) -> Any:
        if name in homes:
            value = getattr(importlib.import_module(homes[name], module.__package__), name)
        elif name not in parts:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        elif is_present(name):
            value = importlib.import_module(f".{name}", module.__package__)
        else:
            raise PartLeftOut(f"this copy of the SDK lacks its {name} part, {module_name}.{name}")
        setattr(module, name, value)  # the next use is an ordinary look-up
        return value

    def names() -> list[str]:
        unloaded = parts - vars(module).keys()
        return sorted({*vars(module), *homes, *filter(is_present, unloaded)})

    return load, names
