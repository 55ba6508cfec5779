"""Any input gives a value or one of our errors. The rules are in internal/fuzz/targets.py."""

import copy
import json
import random

import pytest

from fuzz.targets import TARGETS
from support import random_bytes, random_json

ODD = [None, "", [], {}, [[]], True, -1, 1e400, "\ud800", "²", "\0", "9" * 5_000, 10**30, "x" * 500]


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], (dict, list)):
            yield from places(value[key])


def line(value):
    return json.dumps(value).encode() + b"\n"


@pytest.mark.parametrize("name", TARGETS)
def test_any_odd_value_in_any_place(name):
    target, samples = TARGETS[name]
    for sample in copy.deepcopy(samples):
        assert target(line(sample))
        for holder, key in list(places(sample)):
            before = holder[key]
            for holder[key] in (*ODD, before):
                target(line(sample))


@pytest.mark.parametrize("name", TARGETS)
def test_random_damage(name):
    rng, (target, samples) = random.Random(name), TARGETS[name]
    for _ in range(1_000):
        sample = copy.deepcopy(rng.choice(samples))
        for holder, key in rng.choices(list(places(sample)), k=2):
            holder[key] = random_json(rng, 2)
        data, at = line(sample), rng.randrange(200)
        target(data)
        target(data[:at] + random_bytes(rng, rng.randrange(4)) + data[at + rng.randrange(9) :])


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("piece", [b"[", b'{"a":', b"9", b'"', b"\\", b" ", b'"type":'])
def test_long_and_deep_input(name, piece):
    TARGETS[name][0](b'{"id":1,"type":"terminal.input","result":' + piece * 200_000 + b"}\n")
