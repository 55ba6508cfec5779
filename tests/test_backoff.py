import itertools
import math
import threading

import pytest

from beeos import BeeOSError, backoff
from beeos.errors import Cancelled, ConfigError
from support import VECTORS


class Clock:
    """Stands in for both the clock and the stop event."""

    def __init__(self):
        self.time, self.attempts = 0.0, []

    def wait(self, seconds):
        self.time += seconds

    def run(self, policy, error):
        def operation():
            self.attempts.append(self.time)
            raise error

        with pytest.raises(type(error)):
            backoff.retry(operation, policy, stop=self, now=lambda: self.time)
        return self.attempts


@pytest.mark.parametrize(("name", "delays"), VECTORS["backoffDelaysMsBeforeJitter"].items())
def test_named_policies_match_the_vectors(name, delays):
    policy = getattr(backoff, name.upper())
    assert [policy.delay_ms(n + 1) for n in range(len(delays))] == delays


def test_delays_do_not_overflow():
    assert backoff.RECONNECT.delay_ms(1) == 500
    assert backoff.RECONNECT.delay_ms(10_000) == backoff.RECONNECT.delay_ms(1023) == 30_000


def test_jitter_stays_in_the_upper_half():
    delays = list(itertools.islice(backoff.RECONNECT.delays(), 10, 200))
    assert 15 <= min(delays) < max(delays) <= 30


def test_attempts_are_counted_and_only_transient_errors_retried():
    assert len(Clock().run(backoff.TRANSIENT, BeeOSError("x", transient=True))) == 3
    assert len(Clock().run(backoff.TRANSIENT, BeeOSError("x"))) == 1
    assert len(Clock().run(backoff.TRANSIENT, KeyError())) == 1


def test_no_attempt_starts_after_the_budget():
    assert 105 <= Clock().run(backoff.STARTUP, BeeOSError("x", transient=True))[-1] <= 120


def test_retry_after_is_honoured_or_left_to_the_caller():
    assert Clock().run(backoff.TRANSIENT, BeeOSError("x", transient=True, retry_after=7)) == [
        0,
        7,
        14,
    ]
    assert Clock().run(backoff.TRANSIENT, BeeOSError("x", transient=True, retry_after=900)) == [0]


def test_a_wait_can_be_interrupted():
    stop = threading.Event()
    with pytest.raises(Cancelled):
        backoff.retry(
            lambda: 1 / 0, backoff.FENCED, retryable=bool, on_retry=lambda *_: stop.set(), stop=stop
        )


@pytest.mark.parametrize(
    "fields", [(0, 1, 1, 1), (1, 2, 1, 1), (1, 1, 1, 0.5), (math.nan, 1, 1, 1)]
)
def test_senseless_policies_are_refused(fields):
    with pytest.raises(ConfigError):
        backoff.BackoffPolicy(*fields)
