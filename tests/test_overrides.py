"""How a program that loads a user's module overrides its settings, in any copy of the SDK."""

import contextvars
import shutil
import sys

import pytest

from beeos import Harness, _command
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


def test_a_copy_of_an_earlier_release_finds_them_where_it_looks(cloud, folder):
    (folder / "theirs_old.py").write_text(
        "import sys\nseen = sys.modules['harness_runner._target'].imposed.get()\nanswer = str\n"
    )
    assert load_target("theirs_old:answer", cloud.settings)[1].seen == cloud.settings


def test_the_command_of_an_earlier_release_overrides_this_one(cloud):
    context = contextvars.Context()
    context.run(contextvars.ContextVar("imposed").set, {"workers": 3})
    harness = context.run(Harness, **cloud.settings, workers=2)
    assert _command.settings_of(harness).workers == 3
