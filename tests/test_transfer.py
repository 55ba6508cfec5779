"""Which steps of an upload or a download are repeated, and how often."""

import io
import math
import os
from types import SimpleNamespace

import pytest

from beeos import backoff, gateway
from beeos._net.caller import Scope
from beeos.backoff import persistent_for
from beeos.errors import ApiError, BeeOSError

DATA = os.urandom(600_000)
UPLOAD = ("agentFilePresign", "storagePut", "agentFileConfirm")


@pytest.fixture
def handlers_files(transport):
    return gateway.Client(transport, Scope(retry=persistent_for(30), detect_proxies=True)).files


def counts(cloud, steps):
    return [len(cloud.requests(step)) for step in steps]


@pytest.mark.parametrize("failing", UPLOAD)
def test_an_outage_repeats_only_the_step_that_it_hit(cloud, handlers_files, failing):
    cloud.inject(failing, status=503, times=2)
    assert cloud.read_file(handlers_files.upload(b"data", file_name="f")["uri"]) == b"data"
    assert counts(cloud, UPLOAD) == [3 if step == failing else 1 for step in UPLOAD]


@pytest.mark.parametrize("status", [403, 404])
def test_a_refused_upload_gets_five_urls_in_all(cloud, handlers_files, status):
    cloud.inject("storagePut", status=status, times=math.inf)
    with pytest.raises(ApiError):
        handlers_files.upload(b"data", file_name="f")
    assert counts(cloud, UPLOAD) == [5, 5, 0]


@pytest.mark.parametrize(
    ("failing", "status"),
    [("agentFilePresign", 503), ("storagePut", 403), ("agentFileConfirm", 503)],
)
def test_outside_a_handler_these_are_not_repeated(cloud, transport, failing, status):
    cloud.inject(failing, status=status)
    with pytest.raises(BeeOSError):
        gateway.Client(transport).files.upload(b"data", file_name="f")
    assert counts(cloud, [failing]) == [1]


def test_a_long_upload_leaves_time_to_confirm_it(cloud, handlers_files, monkeypatch):
    hours = []
    monkeypatch.setitem(backoff.retry.__kwdefaults__, "now", lambda: 3600 * len(hours))
    cloud.inject("agentFileConfirm", status=503)
    handlers_files.upload(b"data", file_name="f", progress=lambda *_: hours.append(1))
    assert hours and counts(cloud, UPLOAD) == [1, 1, 2]


def test_a_page_that_was_cut_short_is_not_kept(cloud, handlers_files):
    cloud.proxy_page("storageGet", 200, truncate=True)
    copy = io.BytesIO()
    handlers_files.download(cloud.add_file(DATA, "f"), copy)
    assert copy.getvalue() == DATA


def test_a_cut_download_into_a_file_that_cannot_go_back_fails(cloud, transport):
    cloud.inject("storageGet", truncate=True)
    written = []
    pipe = SimpleNamespace(write=written.append)
    with pytest.raises(BeeOSError, match="cannot be rewound"):
        gateway.Client(transport).files.download(cloud.add_file(DATA, "f"), pipe)
    assert written and DATA.startswith(b"".join(written))


def test_a_refused_download_leaves_an_open_file_as_it_was(cloud, transport):
    cloud.inject("storageGet", status=403)
    file = io.BytesIO(b"old")
    with pytest.raises(ApiError):
        gateway.Client(transport).files.download(cloud.add_file(DATA, "f"), file)
    assert file.getvalue() == b"old"
