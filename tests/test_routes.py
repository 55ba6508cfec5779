"""Every operation of the route table, through its public method, against its golden file."""

import pytest

from beeos import Transport, lease, load_key
from beeos.wire._routes import ROUTES
from beeos_localcloud._testbed import Testbed
from route_cases import call_everything, stable
from support import PATIENCE, TESTDATA, golden


@pytest.fixture(scope="module")
def first_requests(tmp_path_factory):
    with Testbed(tmp_path_factory.mktemp("routes")) as cloud:
        urls = {"gateway_url": cloud.gateway_url, "message_url": cloud.message_url}
        with Transport(key=load_key(cloud.key_file), **urls) as transport:
            where = {"instance_id": cloud.instance_id, "state_dir": cloud.state_dir}
            with lease.Client(transport, methods=["session/prompt"], **where) as leases:
                leases.wait(PATIENCE)
                call_everything(cloud, transport, leases)
        return {request.operation: request for request in reversed(cloud.requests())}


@pytest.mark.parametrize("operation", ROUTES)
def test_the_request_matches_its_golden_file(first_requests, operation):
    assert operation in first_requests, "route_cases.py has no case for this operation"
    request = first_requests[operation]
    assert 200 <= request.status < 300
    signed, bearer = "x-agent-signature" in request.headers, "authorization" in request.headers
    assert (signed, bearer) == (
        ROUTES[operation].auth == "signed",
        ROUTES[operation].auth == "lease",
    )
    golden(f"routes/{operation}.json", stable(request))


def test_no_golden_file_is_left_over():
    assert {path.stem for path in (TESTDATA / "golden" / "routes").iterdir()} == ROUTES.keys()
