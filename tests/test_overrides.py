"""How a program that loads a user's module overrides its settings, in any copy of the SDK."""

import shutil
import sys

import pytest

from beeos.errors import ConfigError
from harness_runner._target import load_target, sdk_of
from support import ROOT


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("theirs")]:
        del sys.modules[name]


def test_a_vendored_copy_is_overridden_and_not_run_only_while_it_loads(cloud, folder):
    shutil.copytree(ROOT / "beeos", folder / "theirs")
    (folder / "theirs_bot.py").write_text(
        "from theirs import Harness\nharness = Harness(workers=2)\nharness.run()\n"
    )
    harness, module = load_target("theirs_bot:harness", {**cloud.settings, "workers": 3})
    sdk = sdk_of(harness)
    assert sdk.settings_of(harness).workers == 3 and not sdk.is_running(harness)
    assert sdk.settings_of(module.Harness(**cloud.settings, workers=2)).workers == 2


def test_a_copy_of_another_version_is_refused(cloud, folder):
    shutil.copytree(ROOT / "beeos", folder / "theirs")
    (folder / "theirs_bot.py").write_text(
        "import theirs\ntheirs.__version__ = '0.1.0'\nharness = theirs.Harness()\n"
    )
    with pytest.raises(ConfigError, match=r"copy theirs is of version 0\.1\.0"):
        load_target("theirs_bot:harness", cloud.settings)
