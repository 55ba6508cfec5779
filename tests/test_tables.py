"""The pure tables: the phases of an operation, and the lease's steps."""

import pytest

from beeos.errors import ApiError, ConfigError, NetworkError
from beeos.harness._operation import NEXT, Event, Phase
from beeos.lease._identity import Identity
from beeos.lease._state import after_heartbeat, after_register
from support import INSTANCE, LEASE, NOW

PHASES = """
EVENT      WAITING    STARTING   ABORTING   RUNNING    REPORTING
TAKE       STARTING   -          -          -          -
STARTED    -          RUNNING    -          -          -
FINISH     -          REPORTING  REPORTING  REPORTING  -
POSTPONE   RETURNED   RETURNED   REPORTING  -          -
INTERRUPT  REPORTING  ABORTING   -          REPORTING  -
DRAIN      RETURNED   RETURNED   -          -          -
REPORTED   -          -          -          -          ACKNOWLEDGED
RELEASE    RETURNED   RETURNED   RETURNED   RETURNED   RETURNED
"""


def test_each_pair_leads_to_its_phase():
    (_, *phases), *rows = map(str.split, PHASES.strip().splitlines())
    assert {
        (Phase[phase], Event[event]): Phase[cell]
        for event, *cells in rows
        for phase, cell in zip(phases, cells)
        if cell != "-"
    } == NEXT


def test_every_path_ends_runs_at_most_once_and_acknowledges_only_after_a_report():
    def paths(path):
        onward = [NEXT[path[-1], event] for event in Event if (path[-1], event) in NEXT]
        assert not set(onward) & set(path)
        return [whole for phase in onward for whole in paths([*path, phase])] or [path]

    found = paths([Phase.WAITING])
    assert {phase for path in found for phase in path} == set(Phase)
    for path in found:
        assert path[-1] is Phase.RETURNED or path[-2:] == [Phase.REPORTING, Phase.ACKNOWLEDGED]
        assert not {Phase.ABORTING, Phase.RUNNING} <= set(path)


TERMS = {"leaseExpiresAt": "2100-01-01T00:00:00Z", "runtimeLeaseCredential": "next"}
ACTIVE = {"status": "active", "instanceId": INSTANCE, "runtimeEpoch": 7, "leaseId": "l", **TERMS}
ACTIVE.update(journalStoreId="store", journalGeneration="1")
GENERATION = "journal generation must advance exactly once"
OWNER_RESET = "journal store change requires owner reset authorization"


def refusal(status, text="", **fields):
    return ApiError(text, status=status, code="refused", **fields)


@pytest.mark.parametrize(
    ("answer", "first", "action", "wait", "generation"),
    [
        (ACTIVE, True, "HOLD", None, None),
        ({**ACTIVE, "leaseExpiresAt": "2020-01-01T00:00:00Z"}, True, "ROLL", None, None),
        ({**ACTIVE, "journalStoreId": "another"}, True, "RETRY", None, None),
        ({"status": "pending_activation", "retryAfterMs": 500}, True, "PENDING", 0.5, None),
        ({"status": "fenced"}, True, "FENCED", None, None),
        ({"status": "new"}, True, "RETRY", None, None),
        (None, True, "RETRY", None, None),
        (refusal(409, "Registration id intent conflict"), True, "ROLL", None, None),
        (refusal(409, f"{GENERATION} current=4"), False, "ROLL", None, 5),
        (refusal(409, OWNER_RESET), False, "RESET", None, None),
        (refusal(409, "active runtime lease requires explicit handoff"), True, "RETRY", None, None),
        (refusal(429, retry_after=9), True, "RETRY", 9, None),
        (NetworkError("", code="certificate"), True, "FAIL", None, None),
        (NetworkError("", code="certificate"), False, "RETRY", None, None),
        (ConfigError("no such CA bundle"), True, "FAIL", None, None),
        (OSError("the signer is busy"), True, "RETRY", None, None),
    ],
)  # fmt: skip
def test_the_step_after_a_registration(answer, first, action, wait, generation):
    step = after_register(answer, Identity("r", "h", "store", "1"), INSTANCE, now=NOW, first=first)
    assert (step.action.name, step.wait, step.generation) == (action, wait, generation)
    assert bool(step.lease) == (action == "HOLD")


@pytest.mark.parametrize(
    ("answer", "action"),
    [
        ({"status": "renewed", **TERMS}, "HOLD"),
        ({"status": "renewed"}, "RETRY"),
        ({"status": "fenced"}, "FENCED"),
        ({"status": "expired"}, "ROLL"),
        (refusal(403), "REGISTER"),
        (refusal(429, transient=True), "RETRY"),
        (refusal(302), "RETRY"),
        (ApiError("a proxy", status=403), "RETRY"),
        (NetworkError("", transient=True), "RETRY"),
    ],
)
def test_the_step_after_a_heartbeat(answer, action):
    step = after_heartbeat(answer, LEASE)
    assert step.action.name == action
    if action == "HOLD":
        assert step.lease == LEASE and step.lease.credential == "next"
