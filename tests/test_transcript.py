"""What a model is given of a conversation."""

import itertools

import pytest

from beeos.chat import Turn
from beeos.chat._turn import messages


def answer(prompt):
    if prompt.text == "fail":
        raise RuntimeError("no")
    if prompt.text == "think":
        prompt.reply.think("Hm.")
    return {"think": "", "blank": " \n"}.get(prompt.text, "Fine.")


@pytest.fixture
def given(cloud):
    """What the last prompt got, by limit."""
    seen = {}

    def remember(prompt):
        seen.update({limit: prompt.messages(limit) for limit in (0, 1, 20)})
        return answer(prompt)

    cloud.serve(remember)
    return seen


def user(content):
    return {"role": "user", "content": content}


def test_prompts_without_an_answer_join_the_next(cloud, given):
    for text in ("hello", "fail", "think", "blank", "last"):
        cloud.prompt(text).wait()
    assert given[20] == [
        user("hello"),
        {"role": "assistant", "content": "Fine."},
        user("fail\n\nthink\n\nblank\n\nlast"),
    ]
    assert given[0] == [user("last")]


def test_a_prompt_without_words_still_says_something(cloud, given):
    cloud.prompt(" ").wait()
    assert given[20] == [user("[empty message]")]
    cloud.prompt("", files={"a.png": b"a"}).wait()
    assert given[1][1:] == [{"role": "assistant", "content": "Fine."}, user("[attached: a.png]")]


def shown(name, text):
    return f"[attached: {name}]\n{text}\n[end of {name}]"


def test_small_text_is_shown_whatever_its_type_and_all_else_is_named(cloud, given):
    texts = {"notes.txt": "\ufeffé\r\n", "Makefile": "all:", "app.ts": "let a", "empty.log": ""}
    others = {"a.pdf": b"%PDF", "old.csv": b"\xe9", "wide.txt": b"a\0", "big.txt": b"a" * 32_769}
    files = {**{name: text.encode() for name, text in texts.items()}, **others}
    cloud.prompt("read", files=files).wait()
    wanted = [shown(name, text.lstrip("\ufeff")) for name, text in texts.items()]
    wanted += [f"[attached: {name}]" for name in others]
    assert given[0] == [user("\n".join([*wanted, "read"]))]
    assert len(cloud.requests("storageGet")) == 6  # once each, but for the PDF and the big one
    cloud.prompt("again").wait()
    assert given[20][0] == user("".join(f"[attached: {name}]\n" for name in files) + "read")


def test_the_bound_holds_for_all_files_together(cloud, given):
    sizes = {"a": 32_768, "b": 32_768, "c": 32_768, "d": 32_000, "e": 769, "f": 768}
    cloud.prompt("read", files={name: b"x" * size for name, size in sizes.items()}).wait()
    content = given[0][0]["content"]
    assert content.count("x") == 128 << 10 and "[attached: e]\n[attached: f]\nx" in content


def test_a_name_stays_on_its_line(cloud, given):
    cloud.prompt("read", files={"a\n\nb.txt": b"text"}).wait()
    assert given[0] == [user(shown("a b.txt", "text") + "\nread")]


@pytest.mark.parametrize("fault", [{"status": 503}, {"delay": 600}])
def test_a_file_that_is_out_of_reach_is_given_up(cloud, monkeypatch, fault):
    def shown_files(prompt):
        return str(prompt.messages(0)[0]["content"].count("[attached: "))

    monkeypatch.setattr("beeos.harness._call._FILES_WITHIN", 0.2)
    cloud.serve(shown_files)
    cloud.inject("storageGet", times=10_000, **fault)
    assert cloud.prompt("read", files={"a.txt": b"a", "b.txt": b"b"}).wait().text == "2"


def test_a_stop_while_a_file_is_read_keeps_the_model_from_being_asked(cloud):
    asked = []
    harness = cloud.serve(lambda prompt: asked.append(prompt.messages(0)))
    stalled = cloud.inject("storageGet", delay=600)
    prompt = cloud.prompt("read", files={"a.txt": b"a"})
    cloud.wait_until(lambda: stalled.hits)
    cloud.press_stop(prompt)
    assert prompt.wait().outcome == "cancelled"
    harness.stop()
    assert asked == []


def test_a_file_that_is_gone_is_named_and_costs_no_reply(cloud, caplog):
    cloud.serve(lambda prompt: prompt.messages(0)[0]["content"])
    cloud.inject("storageGet", status=404, times=99)
    gone = [{"type": "file", "blobRef": ref} for ref in ("gone", "..")]
    asked = cloud.prompt("read", attachments=gone, files={"a.txt": b"a"}).wait()
    assert asked.text == "[attached: a file]\n" * 2 + "[attached: a.txt]\nread"
    assert caplog.text.count("cannot be read") == 3


def test_the_agents_opening_turn_is_kept(cloud, given):
    cloud.add_turn("assistant", "Shall I cancel order 4711?")
    cloud.prompt("yes").wait()
    opening = {"role": "assistant", "content": "Shall I cancel order 4711?"}
    assert given[20] == [user("[no earlier message is shown]"), opening, user("yes")]


def test_any_run_of_turns_alternates_from_user_to_user():
    rows = itertools.product(("chat_message", "agent_reply"), ("word\ud800", " "))
    turns = [Turn({"type": kind, "body": body}, None) for kind, body in rows]
    for earlier, text in itertools.product(itertools.product(turns, repeat=4), ("", "now")):
        found = messages(earlier, text, [])
        roles = [each["role"] for each in found]
        assert roles == ["user", "assistant"] * (len(found) // 2) + ["user"]
        assert all(each["content"].encode().strip() for each in found)
