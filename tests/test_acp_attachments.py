"""Attachments belong to their conversation, and last until it is cleared."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from harness_runner._acp import _files
from support import IS_POSIX, TESTDATA, needs, path_of, posix_only
from test_acp import ask, heard, serve  # noqa: F401

# ruff: noqa: F811

LOOK = "!say(json.dumps({p.name: p.read_text() for p in Path().glob('.beeos-*/[!.]*')}))"


@pytest.fixture
def seen(ask):
    """The attachments that the agent finds in its folder during a turn."""
    return lambda **options: json.loads(ask(LOOK, **options).text)


def test_text_is_embedded_and_other_files_lie_unseen_by_git(serve, ask, monkeypatch, tmp_path):
    needs(shutil.which("git"), "git")
    serve("embed")
    subprocess.run(["git", "init", "-q"], check=True)
    ask("", files={"a.txt": b"\xef\xbb\xbf/init", "b.bin": b"\xff\0"})
    lead, text, link = heard("session/prompt")[0]["prompt"]
    path = path_of(link["uri"])
    assert lead["text"][0].isalpha() and text["resource"]["text"] == "/init"
    assert tmp_path in path.parents and not list(tmp_path.glob(".beeos*"))
    status = "os.popen('git status --porcelain').read()"
    look = f"!say([Path({str(path)!r}).read_bytes(), '.beeos' in {status}])"
    assert ask(look).text == str([b"\xff\0", False])


def test_they_outlast_errors_and_restarts_and_no_other_conversation_sees_them(
    serve, ask, seen, cloud
):
    serve()
    ask("keep", files={"a.txt": b"mine"})
    assert seen(conversation_id="other") == {}
    assert [ask("!1/0").outcome for _ in range(2)] == ["failed"] * 2
    assert seen() == {"a.txt": "mine"}
    serve()
    assert seen() == {"a.txt": "mine"}
    assert "attached are in" in heard("session/prompt")[-1]["prompt"][0]["text"]
    assert not IS_POSIX or not [p for p in cloud.state_dir.rglob("*") if p.stat().st_mode & 0o077]


@pytest.mark.parametrize("how", ["delivered", "unannounced", "after the session was given up"])
def test_a_clear_ends_them(serve, ask, seen, cloud, how):
    serve()
    ask("keep", files={"a.txt": b"mine"})
    for _ in range(2 if "given up" in how else 0):
        ask("!1/0")
    if how == "delivered":
        cloud.call("session/clear").wait()
    else:
        cloud.clear()
    assert seen() == {} and not list(cloud.state_dir.rglob("a.txt"))


def test_the_agents_own_work_there_is_kept_and_hides_no_new_file(serve, ask, seen):
    serve()
    ask("keep", files={"a.txt": b"first"})
    ask("!(lent,) = Path().glob('.beeos-*')\nfor n in 'ab': (lent / f'{n}.txt').write_text('its')")
    assert seen(conversation_id="other") == {"b.txt": "its"}  # as any file that it makes
    ask("more", files={"b.txt": b"second"})
    assert sorted(seen().values()) == ["its", "its", "second"]


@posix_only("links")
def test_a_link_in_the_place_of_a_copy_brings_nothing_in(serve, ask, cloud):
    serve()
    key = cloud.key_file.read_bytes()
    ask("keep", files={"a.txt": b"first"})
    ask(f"!(p,) = Path().glob('.beeos-*/a.txt'); p.unlink(); p.symlink_to({str(cloud.key_file)!r})")
    ask("again")
    (kept,) = cloud.state_dir.rglob("a.txt")
    assert (kept.read_bytes(), cloud.key_file.read_bytes()) == (b"first", key)


def test_the_stored_sample_opens_and_what_a_crash_left_is_taken_back(serve, seen, cloud):
    sample = TESTDATA / _files.FOLDER_NAME
    shutil.copytree(sample, cloud.state_dir / sample.name)
    (name,) = os.listdir(sample)
    Path(f".beeos-attachments-{name}").mkdir()
    shutil.copy(sample / name / "notes.txt", f".beeos-attachments-{name}")
    serve()
    assert seen(conversation_id="other") == {}
    assert seen(conversation_id="c") == {"notes.txt": "kept\n"}


@pytest.mark.parametrize("limit", ["MAX_EACH", "MAX_ALL"])
def test_past_the_bound_the_oldest_go(serve, ask, seen, monkeypatch, limit):
    monkeypatch.setattr(_files, limit, 2 * _files._LEAST_SIZE)
    serve()
    for name in "abc":
        ask("keep", files={name: b"x"})
    ask("keep", files={"huge": b"x" * (3 * _files._LEAST_SIZE)})
    assert sorted(seen()) == ["b", "c"]


@pytest.mark.parametrize("name", ["a.zip", "a.xlsx", "a.tiff", "a.mid", "a.pdf", "a.png"])
def test_a_kind_that_models_refuse_goes_as_a_bare_link(serve, ask, name):
    serve("image", "embed")
    ask("look", files={name: b"\0\xff"})
    _, link = heard("session/prompt")[0]["prompt"]
    assert (link.pop("uri").rpartition("/")[2], link) == (
        name,
        {"type": "resource_link", "name": name},
    )


def test_a_file_that_has_spoilt_its_session_spoils_no_later_turn(serve, ask):
    serve("resume", "close", "image")
    ask("hello")
    Path("lost").write_text(json.dumps({heard("session/prompt")[0]["sessionId"]: "error"}))
    assert ask("look", files={"broken.png": b"\x89PNG"}).outcome == "failed"
    assert ask("again").text == "1: again"
    assert "Files that were attached are in" in heard("session/prompt")[-1]["prompt"][0]["text"]
