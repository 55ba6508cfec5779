"""The pytest fixture `beeos_cloud`. Every pytest run loads this module, so it imports late."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Iterator

import pytest

if TYPE_CHECKING:
    from ._testbed import Testbed

__all__ = ["beeos_cloud"]


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "beeos_cloud(**options): options for the local cloud")


@pytest.fixture
def beeos_cloud(
    request: pytest.FixtureRequest, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> Iterator[Testbed]:
    """A local cloud with `serve(agent)`. The environment points at it during the test."""
    from ._testbed import Testbed

    mark = request.node.get_closest_marker("beeos_cloud")
    options = {"lease_ttl": 10, **(mark.kwargs if mark else {})}
    with Testbed(tmp_path / "beeos", **options) as cloud:
        for name, value in cloud.environment.items():
            monkeypatch.setenv(name, value)
        yield cloud
