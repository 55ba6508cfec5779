"""What was released keeps working, and what it stored keeps opening."""

import json
import shutil

from beeos import journal
from support import TESTDATA
from surface import surface


def test_the_surface_file_has_all_that_is_public_and_nothing_of_it_is_gone():
    """`make surface` adds new lines to the file. No line is ever taken out."""
    listed = set((TESTDATA / "golden" / "surface.txt").read_text("utf-8").splitlines())
    public = set(surface())
    assert {"gone": sorted(listed - public), "unlisted": sorted(public - listed)} == {
        "gone": [],
        "unlisted": [],
    }


def test_a_folder_that_the_first_release_left_at_a_kill_is_taken_over(cloud):
    """The sample is of 24343c7, with one run in each state. cloud.json is what Cloud held."""
    sample, prompts = TESTDATA / "state" / "killed", {}
    shutil.copytree(sample, cloud.state_dir)
    for name, held in json.loads((sample / "cloud.json").read_text("utf-8")).items():
        prompts[name] = prompt = cloud.prompt(name, conversation_id=name)
        prompt.record.update(operationId=held["id"], requestMessageId=held["requestMessageId"])
        cloud._operations.ledgers[held["id"]] = ledger = prompt._ledger
        ledger.run, ledger.responses = {**held["run"], "epoch": "0"}, held["responses"]
        prompt._reply.body += held["body"].encode()
        prompt._reply.fields["state"] = held["state"]
    before = {entry.state for entry in journal.unsettled(cloud.state_dir)}
    identity = json.loads((sample / "runtime-registration-identity.json").read_text())
    ran = []
    harness = cloud.serve(ran.append)
    assert {
        name: (prompt.wait().outcome, prompt.text, prompt.reply["state"])
        for name, prompt in prompts.items()
    } == {
        "settled": ("succeeded", "settled: héllo 🐝", "completed"),
        "finished": ("succeeded", "finished: héllo 🐝", "completed"),
        "running": ("outcome_unknown", "running: ", "failed"),
    }
    assert before == {"finished", "began"} and not ran and not journal.unsettled(cloud.state_dir)
    assert all(len(prompt._ledger.responses) == 1 for prompt in prompts.values())
    assert harness.lease.current().journal_store_id == identity["journalStoreId"]
