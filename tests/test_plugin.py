"""The `beeos_cloud` fixture, in a user's own suite. test_docs.py runs the manual's tests of it."""

import pytest


def test_a_suite_that_does_not_use_it_is_undisturbed(users_pytest):
    suite = """
import os, sys, threading

def test_nothing_happened():
    assert "beeos_localcloud.plugin" in sys.modules
    assert not {"beeos", "requests", "websockets", "cryptography"} & set(sys.modules)
    assert not [name for name in os.environ if name.startswith("BEEOS_")]
    assert threading.active_count() == 1
"""
    users_pytest(test_theirs=suite).assert_outcomes(passed=1, warnings=0)


def test_each_test_gets_a_cloud_and_a_harness_of_its_own(users_pytest):
    bot = """
from beeos import Harness
harness, heard = Harness.from_env(), []

@harness.on_prompt
def answer(prompt):
    heard.append(prompt.text)
    return " ".join(heard)

harness.run()
"""
    suite = """
import os, threading, pytest

@pytest.mark.parametrize("text", "ab")
def test_it(beeos_cloud, text):
    beeos_cloud.serve("bot:harness")
    assert beeos_cloud.prompt(text).wait().text == text

def test_afterwards():
    assert "BEEOS_KEY_FILE" not in os.environ and threading.active_count() == 1
"""
    users_pytest(bot=bot, test_theirs=suite).assert_outcomes(passed=3)


@pytest.mark.beeos_cloud(clock_offset=600)
def test_a_mark_gives_the_fixture_its_options(beeos_cloud):
    assert beeos_cloud.serve(print).stats()["clock_offset_seconds"] > 590
