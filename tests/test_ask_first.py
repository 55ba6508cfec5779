import runpy

import pytest

from beeos import Harness
from support import ROOT

EXAMPLE = str(ROOT / "examples" / "ask_first.py")


@pytest.fixture
def note(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").mkdir()
    (path := tmp_path / "notes" / "plan").touch()
    return path


def started(cloud):
    harness = Harness(**cloud.settings)
    harness.on_prompt(runpy.run_path(EXAMPLE)["answer"])
    return harness


def test_a_yes_after_a_restart_runs_the_step_once(cloud, note):
    with started(cloud):
        assert cloud.prompt("delete plan").wait().text.startswith("Delete plan")
    with started(cloud):
        assert cloud.prompt("Yes!").wait().text == "I deleted plan." and not note.exists()
        note.touch()
        assert cloud.prompt("yes").wait().outcome == "succeeded" and note.exists()


def test_a_yes_that_was_sent_before_the_question_is_asked_again(cloud, note):
    early = [cloud.prompt(text) for text in ("delete plan", "yes", "yes")]
    with started(cloud):
        assert all(each.wait().text.startswith("Delete plan") for each in early) and note.exists()
        assert cloud.prompt("yes").wait().text == "I deleted plan."


def test_nothing_else_approves(cloud, note):
    with started(cloud):
        for text in ("delete plan", "yes but wait", "yes", "delete ../notes/plan", "yes"):
            assert cloud.prompt(text).wait().outcome == "succeeded"
        cloud.prompt("delete plan").wait()
        cloud.prompt("yes", conversation_id="another").wait()
        cloud.clear(cloud.conversation_id)
        assert cloud.prompt("yes").wait().text.startswith("Delete plan") and note.exists()
