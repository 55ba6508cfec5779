"""What is kept of turns, file names and tools' values."""

import collections.abc
import dataclasses
import datetime
import enum
import itertools
import random
import uuid
from pathlib import PurePosixPath
from types import SimpleNamespace

import pytest

from beeos.chat._tool import MAX_SHOWN, _as_json
from beeos.chat._turn import create_file
from beeos.wire._json import MARK, clip_json, decode, encode
from support import random_json

DAY = datetime.date(2024, 2, 29)


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Order:
    items: object
    token: str = dataclasses.field(default="secret", repr=False)


def test_empty_turns_do_not_count_towards_the_limit(cloud):
    for text in ("a", "b", "", " \n", "c", ""):
        cloud.add_turn("assistant", text)
    cloud.serve(lambda prompt: "".join(turn.text for turn in prompt.history(3)))
    assert cloud.prompt("now").wait().text == "abc"


@pytest.mark.parametrize("name", ["हिन्दी.txt", "น้ำ.pdf", "re\u0301sume\u0301", "می\u200cروم.md"])
def test_a_saved_name_keeps_its_marks_but_no_controls(tmp_path, name):
    path, file = create_file(tmp_path, f"\u202e\u2066\x1b\x85\ud800{name}")
    file.close()
    assert path.name == f"_____{name}"


def test_nested_objects_show_as_json(cloud):
    id = uuid.UUID(int=1)

    def answer(prompt):
        value = Order({DAY: [Colour.RED, {2, 1}, PurePosixPath("/a")], id: float("nan")})
        prompt.reply.tool("order", {"on": DAY}).result(value)

    cloud.serve(answer)
    use, result = cloud.prompt("go").wait().reply["parts"]
    assert use["arguments"] == {"on": "2024-02-29"}
    assert result["content"] == {"items": {"2024-02-29": ["red", [1, 2], "/a"], str(id): "nan"}}


def test_a_pydantic_model_shows_as_json_without_its_secrets():
    pydantic = pytest.importorskip("pydantic")
    model = pydantic.create_model("M", on=(datetime.date, ...), key=(pydantic.SecretStr, ...))
    assert _as_json([model(on=DAY, key="k")]) == [{"on": "2024-02-29", "key": "*" * 10}]


def test_an_object_that_holds_itself_is_clipped():
    order = Order([])
    order.items += [order, order]
    assert _as_json(order) == {"items": [MARK, MARK]}


@pytest.mark.parametrize("kind", [Order, lambda items: SimpleNamespace(items=items), list])
def test_objects_that_all_refer_to_each_other_are_clipped_on_the_way(kind):
    team = [kind([]) for _ in range(30)]
    for member in team:
        getattr(member, "items", member).extend(team)
    assert MAX_SHOWN < len(encode(_as_json(team[0]))) < 20 * MAX_SHOWN


def test_only_the_start_of_a_huge_value_is_read():
    class Endless(collections.abc.Mapping):
        __getitem__, __len__ = staticmethod(str), None

        def __iter__(self):
            return itertools.count()

    for value in (Endless(), ["x" * (9 << 20)] * 10_000, {"data": bytes(9 << 20)}):
        assert MAX_SHOWN < len(encode(_as_json(value))) < 20 * MAX_SHOWN


def test_what_is_kept_is_the_start_of_the_whole():
    rng = random.Random(5)
    for count in (10, 3_000, 20_000):
        value = [random_json(rng, 2) for _ in range(count)]
        whole = decode(encode(value), exact=True)
        assert clip_json(_as_json(value), MAX_SHOWN) == clip_json(whole, MAX_SHOWN)
