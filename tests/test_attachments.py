"""Where a prompt's attachments are looked for, and what is checked of them."""

import base64
import hashlib

import pytest

from beeos import BeeOSError

INPUTS, AGENTS = "runtimeInputFilesResolve", "agentFileResolve"
NOTES = {"notes.txt": b"three small words"}
only_by_operation = pytest.mark.cloud(agent_finds_inputs=False)


def describe(prompt):
    try:
        file = prompt.attachments[0]
        return f"{file.name} {file.mime_type} {file.read().decode()}"
    except BeeOSError as error:
        return f"{type(error).__name__}: {error}"


def ask(cloud):
    cloud.serve(describe)
    return cloud.prompt("read", files=NOTES).wait().text


@only_by_operation
def test_the_operations_route_is_asked_first_with_the_bare_id_and_the_grant(cloud):
    assert ask(cloud) == "notes.txt text/plain three small words"
    assert cloud.requests(AGENTS) == []
    request = cloud.requests(INPUTS)[0]
    assert "/" not in request.json["fileIds"][0] and request.headers["x-beeos-execution-grant"]
    assert "x-storage-key" in cloud.requests("storageGet")[0].headers


@pytest.mark.parametrize(
    "answer",
    [
        *({"status": status} for status in (400, 401, 403, 404, 409, 500, 501)),
        {"status": 404, "body": b"404 page not found"},
        {"status": 200, "body": {"files": []}},
    ],
)
def test_where_it_is_refused_the_agents_files_are_asked(cloud, answer):
    cloud.inject(INPUTS, times=99, **answer)
    assert ask(cloud) == "notes.txt text/plain three small words"


@only_by_operation
@pytest.mark.parametrize("status", [503, 403])
def test_a_proxys_bad_moment_does_not_cost_the_file(cloud, status):
    cloud.proxy_page(INPUTS, status, times=4)
    assert ask(cloud) == "notes.txt text/plain three small words"


def test_one_hiccup_is_no_refusal(cloud):
    cloud.inject(INPUTS, status=503)
    assert ask(cloud).endswith("words") and cloud.requests(AGENTS) == []


@only_by_operation
def test_an_earlier_turns_file_comes_from_the_agents_files(cloud):
    def recall(prompt):
        return "".join(f.read().decode() for turn in prompt.history() for f in turn.attachments)

    cloud.serve(recall)
    cloud.prompt("keep", files=NOTES).wait()
    assert cloud.prompt("again").wait().text == "three small words"
    assert cloud.requests(INPUTS) == []


def link(cloud, data):
    return cloud._files._resolved(cloud.add_file(data, "f"))["downloadUrl"]


DIGEST = hashlib.sha256(b"abc").digest()


@pytest.mark.parametrize("is_listed", [True, False])
@pytest.mark.parametrize(
    "more",
    [
        None,
        {"size_bytes": "3", "checksum_sha256": DIGEST.hex().upper()},
        {"checksum_sha256": base64.b64encode(DIGEST).decode()},
    ],
)
def test_each_shape_of_the_answer_is_read(cloud, is_listed, more):
    url, named = link(cloud, b"abc"), {"filename": "a.md", "content_type": "text/x"}
    found = {"file": named, "download": {"url": url, **more}} if more else {"downloadUrl": url}
    cloud.inject(INPUTS, status=200, body={"files": [found]} if is_listed else found, times=99)
    assert ask(cloud) == ("a.md text/x abc" if more else "notes.txt text/plain abc")


@pytest.mark.parametrize(
    ("stated", "said"),
    [({"size_bytes": 4}, "has 3 bytes"), ({"checksum_sha256": "0" * 64}, "SHA-256")],
)
def test_a_file_that_is_not_the_stated_one_is_refused(cloud, stated, said):
    download = {"url": link(cloud, b"abc"), **stated}
    cloud.inject(INPUTS, status=200, body={"download": download}, times=99)
    assert said in ask(cloud)


def test_read_takes_at_most_32_mib_by_default(cloud):
    download = {"url": link(cloud, b"abc"), "size_bytes": (32 << 20) + 1}
    cloud.inject(INPUTS, status=200, body={"download": download}, times=99)
    assert ask(cloud) == "LimitError: read() takes at most 33,554,432 bytes; use save()"


def test_a_links_headers_reach_no_log_and_no_error(cloud, caplog):
    caplog.set_level(1, "beeos")
    key = cloud._files._storage_key
    cloud.inject("storageGet", status=403, body=f"bad key {key}".encode(), times=99)
    text = ask(cloud)
    assert "403 bad key" in text and key not in text
    assert "x-storage-key" in caplog.text
    assert key not in caplog.text


def test_the_local_cloud_resolves_only_an_operations_own_inputs(cloud):
    other = cloud.add_file(b"x", "x")

    def answer(prompt):
        with pytest.raises(BeeOSError, match="no input of this operation"):
            prompt.files.resolve_input({"fileIds": [other]})
        return "refused"

    cloud.serve(answer)
    assert cloud.prompt("hi", files=NOTES).wait().text == "refused"
