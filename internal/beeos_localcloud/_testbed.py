"""A local cloud together with a key, a state folder and the harnesses that it serves."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from pathlib import Path
from typing import Any, Callable, Iterator, cast

from beeos import Harness, backoff, keygen
from harness_runner._target import load_target, sdk_of

from ._cloud import LocalCloud
from ._optional import has_sockets

_PATIENCE = 20  # seconds for each step of a harness's start, which a busy machine draws out
_BEHIND_A_FAULT = 3  # seconds for a step that the test may mean to fail


class Testbed(LocalCloud):
    __test__ = False  # pytest collects by the name

    def __init__(self, folder: Path, **options: Any) -> None:
        super().__init__(**options)
        self.key_file, self.state_dir = folder / "key.json", folder / "state"
        self._harnesses = contextlib.ExitStack()
        keygen(self.key_file)

    @property
    def environment(self) -> dict[str, str]:
        own = {"BEEOS_KEY_FILE": str(self.key_file), "BEEOS_STATE_DIR": str(self.state_dir)}
        return {**super().environment, **own}

    @property
    def settings(self) -> dict[str, Any]:
        """Keyword arguments that point a `Harness` here, whatever else it was given."""
        return {
            "gateway_url": self.gateway_url,
            "message_url": self.message_url,
            "instance_id": self.instance_id,
            "delivery_key": self.delivery_key,
            "key": None,
            "key_file": self.key_file,
            "state_dir": self.state_dir,
            "fenced_retry": backoff.BackoffPolicy(math.inf, 50, 1_000, 2),
        }

    def serve(self, agent: Callable[..., Any] | Harness | str, **settings: Any) -> Harness:
        """Run a prompt function, a `Harness`, or a TARGET such as "bot:harness", until the end."""
        settings = {**self.settings, **settings}
        if isinstance(agent, str):
            harness, _ = load_target(agent, settings, fresh=True)
        elif sdk_of(agent):
            harness = cast(Harness, agent)
        else:
            harness = Harness(**settings)
            harness.on_prompt(cast(Any, agent))
        chosen = sdk_of(harness).settings_of(harness)
        if chosen.instance_id != self.instance_id:
            raise ValueError(
                "this Harness is set up for another Cloud. Make it inside the test, "
                'or pass its name, as in serve("bot:harness")'
            )
        began = time.monotonic()
        with _having_an_agent():
            harness.start()
        self._harnesses.callback(harness.stop)
        harness.lease.wait(_PATIENCE)
        if chosen.agents or chosen.agent_sync is not None:
            self._wait_for_sync(began)
        if sdk_of(harness).is_dialling(harness) and has_sockets():
            with contextlib.suppress(Exception):  # so that a Stop pressed at once is heard
                harness.realtime.wait(self._patience_for("runtimeRealtimeTokenCreate"))
        return harness

    def _wait_for_sync(self, since: float) -> None:
        """So that a prompt sent at once goes to no agent that is about to be deactivated."""

        def is_answered() -> bool:
            return any(each.status and each.at >= since for each in self.requests("agentSync"))

        with contextlib.suppress(TimeoutError):
            self.wait_until(is_answered, self._patience_for("agentSync"))

    def _patience_for(self, operation: str) -> float:
        return _BEHIND_A_FAULT if self._has_fault(operation) else _PATIENCE

    def _has_fault(self, operation: str) -> bool:
        return any(each.operation in ("*", operation) for each in self._router.faults)

    def stop(self) -> None:
        try:
            self._harnesses.close()
        finally:
            super().stop()


@contextlib.contextmanager
def _having_an_agent() -> Iterator[None]:
    """The local cloud has one of its own, so the warning that none is declared would mislead."""
    log = logging.getLogger("beeos.agents")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
