"""Which of the instance's agents is addressed."""

from __future__ import annotations

from functools import partial

from .._net.caller import Caller, ForeignAnswer, is_temporary
from .._net.scope import persistent_for
from ..errors import ApiError
from ..wire._assumed import NO_SUCH_ROUTE
from ..wire._json import as_object

_REMEMBERED = 1_024
_WHILE_A_PAGE_MAY_PASS = persistent_for(3)


class Agent:
    """Has an `id` and a `name`. Each is None where Cloud does not tell."""

    def __init__(self, id: object, caller: Caller) -> None:
        self.id: str | None = id if id and isinstance(id, str) else None
        self._caller = Caller(caller.http, caller.scope._replace(detect_proxies=True))

    @property
    def name(self) -> str | None:
        """The name that it was declared under. The first use for each agent waits for Cloud."""
        if self.id is None:
            return None
        names = self._caller.http.agent_names
        if self.id in names:
            return names[self.id]
        return self._caller.persist(partial(self._look_up, self.id))

    def __repr__(self) -> str:
        return f"<Agent {self.id}>"

    def _look_up(self, id: str) -> str | None:
        """Only Cloud's own answer is remembered."""
        try:
            fields = as_object(self._caller.call("agentGet", id, retry=_WHILE_A_PAGE_MAY_PASS))
        except ForeignAnswer as error:
            if error.answered not in NO_SUCH_ROUTE:
                raise
            return None  # this Cloud seems to lack the route
        except ApiError as error:
            if is_temporary(error):
                raise
            fields = {}
        found = (as_object(fields.get("data")) or fields).get("name")
        name, names = found if isinstance(found, str) else None, self._caller.http.agent_names
        if len(names) < _REMEMBERED:
            names[id] = name
        return name
