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
    cloud.prompt("", files={"a.txt": b"a"}).wait()
    assert given[1][1:] == [{"role": "assistant", "content": "Fine."}, user("[attached: a file]")]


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
