"""`prompt.history`, and the files of prompts and turns."""

import copy
import json
import pickle
import random

import pytest

from beeos.chat import _history
from beeos.errors import LimitError, NetworkError
from beeos.wire import _answers, _turns
from support import PATIENCE, until

LIST = "runtimeConversationMessagesList"
both_orders = pytest.mark.parametrize(
    "order", [pytest.param(way, marks=pytest.mark.cloud(newest_first=way)) for way in (False, True)]
)


def remembering(prompt):
    return (
        " ".join(turn.text.split()[0] for turn in prompt.history(int(prompt.text.split()[1])))
        or "-"
    )


@both_orders
def test_it_leaves_out_this_prompt_the_queued_and_the_cleared(cloud, harness, order):
    harness.on_prompt(remembering)
    harness.accept_clear()
    cloud.add_turn("user", "a")
    cloud.add_turn("assistant", "b")
    prompts = [cloud.prompt(text) for text in ("c 9", "d 3", "e 0")]
    cloud.serve(harness)
    assert [prompt.wait().text for prompt in prompts] == ["a b", "b c a", "-"]
    cloud.call("session/clear").wait()
    assert [cloud.prompt(text).wait().text for text in ("f 9", "g 9")] == ["-", "f -"]


@both_orders
@pytest.mark.parametrize("limit", [20, 400])
def test_in_3000_rows_the_next_prompt_reads_only_the_pages_that_it_needs(cloud, order, limit):
    for number in range(3000):
        cloud.add_turn(("user", "assistant")[number % 2], str(number))
    cloud.serve(remembering)
    assert cloud.prompt(f"x {limit}").wait().text.split() == [*map(str, range(3000 - limit, 3000))]
    for _ in range(3):
        before = len(cloud.requests(LIST))
        assert len(cloud.prompt(f"x {limit}").wait().text.split()) == limit
        assert len(cloud.requests(LIST)) - before <= limit // 100 + 3


def pages(rows, size, newest_first, tells_latest):
    def fetch(cursor):
        rest = rows[::-1] if newest_first else rows
        rest = rest[[row["id"] for row in rest].index(cursor) + 1 :] if cursor else rest
        page = {"messages": copy.deepcopy(rest[:size]), "has_more": len(rest) > size}
        page.update(
            next_cursor=rest[:size][-1]["id"], latest_offset=len(rows) if tells_latest else None
        )
        return _answers.history_page(page)

    return fetch


@pytest.mark.parametrize("pages_kept", [1, 3, 99])
def test_what_is_remembered_never_changes_the_answer(monkeypatch, pages_kept):
    monkeypatch.setattr(_history, "_MAX_PAGES", pages_kept)
    rng = random.Random(13)
    for _ in range(150):
        rows, queue, history = [], [], _history.History()
        fetch = pages(rows, rng.randint(1, 9), rng.random() < 0.5, rng.random() < 0.5)

        def add(**row):
            rows.append({"id": f"m{len(rows)}", "offset": len(rows) + 1, **row})  # noqa: B023
            return rows[-1]  # noqa: B023

        for _ in range(30):
            for _ in range(rng.randrange(not queue, 3)):
                asked = add(type="chat_message", body="Hello")
                queue.append(
                    (asked, add(type="agent_reply", state="streaming", reply_to=asked["id"]))
                )
                for _ in range(rng.randrange(3)):
                    add(type="agent_reasoning")
            if rng.random() < 0.3:  # a look for the Stop of any prompt in line
                history.read(fetch, "c", rng.choice(queue)[0]["id"], 0, to_end=True)
            (asked, reply), limit = queue.pop(0), rng.choice([0, 1, 2, 2, 2, 7, 99])
            if rng.random() < 0.8:
                turns = [row["id"] for row in rows[: asked["offset"] - 1] if _turns.is_turn(row)]
                found = history.read(fetch, "c", asked["id"], limit).last_turns()
                assert [row["id"] for row in found] == turns[len(turns) - min(limit, len(turns)) :]
            reply["body"] = rng.choice(["Fine.", "Fine.", ""])
            reply["state"] = rng.choice(["completed", "completed", "failed"])


@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize("looked_ahead", [False, True])
@pytest.mark.parametrize(("in_line", "size"), [(2, 5), (3, 600_000), (120, 5)])
def test_the_prompts_in_line_are_no_history_when_a_reply_opens_late(
    newest_first, looked_ahead, in_line, size
):
    names = ["old", "asked", *map(str, range(in_line))]
    rows = [{"id": name, "type": "chat_message", "body": "x" * size} for name in names]
    rows.append({"id": "reply", "type": "agent_reply", "state": "streaming", "reply_to": "asked"})
    rows = [{**row, "offset": offset} for offset, row in enumerate(rows, 1)]
    fetch, history = pages(rows, 2, newest_first, True), _history.History()
    if looked_ahead:
        history.read(fetch, "c", names[-1], 0, to_end=True)
    assert [row["id"] for row in history.read(fetch, "c", "asked", 1).last_turns()] == ["old"]


@pytest.mark.parametrize("newest_first", [False, True])
def test_only_the_end_is_read_again_where_a_reply_stands_in_for_its_prompt(newest_first):
    rows, asked_for, history = [], [], _history.History()
    fetch = pages(rows, 10, newest_first, True)
    for number in range(200):
        reply = {"type": "agent_reply", "state": "streaming", "reply_to": f"p{number}"}
        rows.append({**reply, "id": f"r{number}", "offset": number + 1})
        asked_for.clear()
        past = history.read(lambda at: asked_for.append(at) or fetch(at), "c", f"p{number}", 1)
        rows[-1].update(state="completed", body="Fine.")
    assert [row["id"] for row in past.last_turns()] == ["r198"] and len(asked_for) <= 2


def test_a_row_that_one_conversation_hides_moves_no_cut_in_another():
    def read(name, row_id, *names):
        rows = [
            {
                "id": id,
                "offset": at,
                "body": id,
                "type": "agent_reply" if to else "chat_message",
                "state": "completed",
                "reply_to": to,
            }
            for at, (id, _, to) in enumerate((each.partition(">") for each in names), 1)
        ]
        return history.read(pages(rows, 2, True, True), name, row_id, 1).last_turns()

    history = _history.History()
    read("odd", "gone", "a", "b", "r>gone")
    past = read("c", "asked", "a", "ra>a", "asked", "q1", "q2", "q3", "r>asked")
    assert [row["id"] for row in past] == ["ra"]


def test_a_row_just_before_the_bookmark_costs_no_walk_from_the_start():
    rows = [{"id": str(n), "offset": n + 1, "type": "chat_message", "body": "x"} for n in range(99)]
    fetch, history, asked_for = pages(rows, 10, False, True), _history.History(), []
    history.read(fetch, "c", "95", 0)
    assert history.read(lambda at: asked_for.append(at) or fetch(at), "c", "85", 0).row
    assert asked_for == ["89", "79", "89"]


def test_what_is_remembered_is_bounded(monkeypatch):
    monkeypatch.setattr(_history, "_MAX_BOOKMARKS", 10)
    history = _history.History()
    rows = [{"id": str(n), "offset": n + 1, "type": "chat_message", "body": "x"} for n in range(99)]
    for name in range(100):
        history.read(pages(rows, 2, False, True), str(name), "98", 5)
    assert [len(each.pages) for each in history._bookmarks.values()] == [16] * 10


@pytest.mark.parametrize("newest_first", [False, True])
def test_each_row_is_looked_at_a_fixed_number_of_times(monkeypatch, newest_first):
    looks, offset = [], _history._offset
    monkeypatch.setattr(_history, "_offset", lambda row: looks.append(1) or offset(row))
    rows = [
        {"id": str(n), "offset": n + 1, "type": "chat_message", "body": "x"} for n in range(999)
    ]
    walk = _history.History().read(pages(rows, 10, newest_first, True), "c", "998", 10**6)
    assert len(walk.last_turns()) == 998 and len(looks) < 5 * len(rows)


@pytest.mark.parametrize(
    ("row", "role", "text", "files"),
    [
        ({"type": "chat_message", "content": {"message": "m"}, "body": "b"}, "user", "m", []),
        ({"type": "agent_request", "content": None, "body": "b"}, "user", "b", []),
        (
            {
                "type": "chat_message",
                "content": {"parts": [{"text": "a"}, {"file_url": "1"}, {"text": "b"}]},
            },
            "user",
            "a\nb",
            ["1"],
        ),
        (
            {
                "type": "chat_message",
                "content": {"files": ["1", {"uri": "2"}], "attachments": [{"download_url": "3"}]},
            },
            "user",
            "",
            ["1", "2", "3"],
        ),
        ({"type": "agent_reply", "state": "", "content": {"text": "t"}}, "assistant", "t", []),
        ({"type": "agent_reply", "parts": [{"type": "file", "url": "1"}]}, "assistant", "", ["1"]),
        ({"type": "agent_reply", "state": "failed"}, None, "", []),
        ({"type": "agent_reply_error"}, None, "", []),
    ],
)
def test_rows_as_turns(row, role, text, files):
    found = [_turns.file_source(file) for file in _turns.files(row)]
    assert (_turns.role(row), _turns.text(row), found) == (role, text, files)


@pytest.fixture
def prompt_with(cloud, stack):
    """A prompt as its handler has it."""
    seen = []
    cloud.serve(
        lambda prompt: seen.append(prompt) or str(prompt.cancelled.wait(PATIENCE)), drain_timeout=0
    )

    def send(**options):
        cloud.prompt("hi", **options)

        return until(lambda: seen)[0]

    return send


def test_an_attachment_is_still_its_dict(cloud, prompt_with):
    (file,) = prompt_with(files={"é.png": b"PNG"}).attachments
    plain = {"type": "file", "blobRef": file["blobRef"]}
    assert file == pickle.loads(pickle.dumps(file)) == copy.deepcopy(file) == plain
    assert json.loads(json.dumps(file)) == plain
    cloud.proxy_page("agentFileResolve", 404, times=4)
    assert (file.name, file.mime_type, file.read()) == ("é.png", "image/png", b"PNG")


def test_save_stays_in_its_folder_and_overwrites_nothing(prompt_with, tmp_path):
    names = [
        "../../a.txt",
        "/etc/a.txt",
        "..\\a.txt",
        "..",
        ".bashrc",
        "-rf\n\0",
        "é" * 999,
        "link",
    ]
    folder = tmp_path / "inbox"
    folder.mkdir()
    (folder / "link").symlink_to(tmp_path / "elsewhere")
    files = prompt_with(files={name: name.encode() for name in names}).attachments
    paths = [file.save(folder) for file in files]
    assert [path.read_bytes().decode() for path in paths] == names
    assert [path.name for path in paths[:5]] == [
        "a.txt",
        "a-2.txt",
        "a-3.txt",
        "attachment",
        "bashrc",
    ]
    assert {path.parent for path in paths} == {folder} and not (tmp_path / "elsewhere").exists()


def test_read_has_a_cap_and_a_failed_save_leaves_nothing(cloud, prompt_with, monkeypatch, tmp_path):
    monkeypatch.setattr("beeos.harness._report._MOST_PATIENCE", 0)
    (file,) = prompt_with(files={"big": bytes(11)}).attachments
    with pytest.raises(LimitError, match="use save"):
        file.read(10)
    cloud.inject("storageGet", truncate=True)
    with pytest.raises(NetworkError):
        file.save(tmp_path / "inbox")
    assert not list((tmp_path / "inbox").iterdir())


def test_turns_have_their_files_too(cloud, prompt_with):
    cloud.add_turn("user", "mine", files={"a.txt": b"a"})
    cloud.add_turn("assistant", "yours", files={"b.csv": b"b"})
    url = cloud._files._url("GET", cloud.add_file(b"c", "c"))
    next(iter(cloud._chat.conversation(cloud.conversation_id).messages.values())).fields["content"][
        "files"
    ] = [url]
    files = [file for turn in prompt_with().history(5) for file in turn.attachments]
    assert [file.read() for file in files] == [b"c", b"a", b"b"] and files[
        2
    ].mime_type == "text/csv"


def test_a_sender_is_the_stored_rows_and_is_looked_up_only_when_asked_for(cloud):
    def answer(prompt):
        if prompt.text == "who":
            return f"{prompt.sender} {prompt.sender} {[turn.sender for turn in prompt.history()]}"
        return "nobody asked"

    get = "runtimeConversationMessageGet"
    cloud.serve(answer)
    assert cloud.prompt("hi", sender="user:1").wait() and not cloud.requests(get)
    cloud.proxy_page(get, 404)
    said = cloud.prompt("who", sender="user:2").wait().text
    assert (
        said == f"user:2 user:2 {['user:1', cloud.instance_id]}" and len(cloud.requests(get)) == 2
    )
    for hidden in ({"status": 404}, {"status": 200, "body": {"id": "m", "sender": 7}}):
        cloud.inject(get, **hidden)
        assert cloud.prompt("who").wait().text.startswith("None None")
