"""What is known of one tool call, gathered from its updates, and how it reads. No I/O."""

from __future__ import annotations

import difflib
import hashlib
import json
import re
from dataclasses import dataclass, field, replace
from typing import Any

from .._escapes import LATEST_LINES, MARK, as_text, clipped
from ._protocol import at, block_text, list_at, text_at

_MAX_OUTPUT = 70_000  # characters, which is more than a reply shows of one result
_LONG_RESULT = 60_000  # characters, past which its middle is left out, and not its end
_LATEST_SIZE = 2_000
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_ENDS = ("completed", "failed")
_SIDES = ("oldText", "newText")
_MAX_DIFFED, _MAX_EXCERPT = 50_000, 200  # lines
_NAMES_A_TEXT = re.compile(r"(old|new|file)?_?(contents?|text|str|string)", re.I)


@dataclass
class ToolCall:
    title: str = ""
    kind: str = ""
    arguments: Any = None
    status: str = "pending"
    paths: list[str] = field(default_factory=list)
    diffs: str = ""
    text: str = ""
    output: str = ""  # of a command, as it ran
    tail: str = ""  # the end of all that it has put out
    raw_output: Any = None
    verdict: str = ""  # the runner's own account of its end, which beats the agent's
    sides: set[int] = field(default_factory=set)  # the hashes of the texts that were compared
    images: set[int] = field(default_factory=set)  # the hashes of those that were attached

    def update(self, fields: Any) -> None:
        """An update holds only what has changed."""
        self.kind = text_at(fields, "kind") or self.kind
        self.title = text_at(fields, "title") or self.title or self.kind
        self.status = text_at(fields, "status")[:20] or self.status
        if at(fields, "rawInput") or self.arguments is None:  # an empty one replaces nothing
            self.arguments = at(fields, "rawInput")
        if at(fields, "rawOutput") is not None:
            self.raw_output = at(fields, "rawOutput")
        content = list_at(fields, "content")
        self.paths = [text_at(each, "path") for each in list_at(fields, "locations")] or self.paths
        edits = [each for each in content if at(each, "type") == "diff"]
        if edits:
            self.diffs = clipped(_joined([_unified(each) for each in edits]), _MAX_OUTPUT)
            self.sides = {hash(text_at(each, side)) for each in edits for side in _SIDES}
        text = _joined([block_text(at(each, "content")) for each in content])
        self.text = clipped(text, _MAX_OUTPUT) or self.text
        if text and self.status != "pending" and at(fields, "sessionUpdate"):
            self.tail = text[-_LATEST_SIZE:]  # any other text describes the call
        for name in ("terminal_output_delta", "terminal_output"):
            more = text_at(fields, "_meta", name, "data") or text_at(fields, "_meta", name)
            self.output = clipped(self.output + more, _MAX_OUTPUT)
            self.tail = (self.tail + more)[-_LATEST_SIZE:]

    def revised(self, fields: Any) -> ToolCall:
        """A copy with this update, which keeps the arguments that the update leaves out."""
        call = replace(self)
        call.update(fields)
        if isinstance(self.arguments, dict) and isinstance(call.arguments, dict):
            call.arguments = {**self.arguments, **call.arguments}
        return call

    def only_adds_to(self, earlier: ToolCall) -> bool:
        if isinstance(earlier.arguments, dict) and earlier.arguments:
            is_same = all(at(self.arguments, key) == was for key, was in earlier.arguments.items())
        else:  # its title is then all that was asked
            is_same = not earlier.arguments and self.title == earlier.title
        return is_same and earlier.diffs in ("", self.diffs) and {*earlier.paths} <= {*self.paths}

    def reopen(self) -> None:
        """Forget how an earlier try under the same id ended."""
        if self.status in _ENDS:
            self.status, self.text, self.output, self.raw_output = "pending", "", "", None
            self.tail = ""
        self.verdict = ""

    @property
    def is_over(self) -> bool:
        return bool(self.verdict) or self.status in _ENDS

    @property
    def latest(self) -> str:
        """The last lines of its output."""
        return "\n".join(_as_on_a_terminal(self.tail).rstrip().split("\n")[-LATEST_LINES:])

    @property
    def result(self) -> Any:
        said = _joined([self.text, "" if self.output in self.text else self.output])
        shown = _joined([self.diffs, _as_on_a_terminal(said)])
        if len(said) > _LONG_RESULT:  # a build's verdict comes last
            shown = _joined([clipped(shown, _LONG_RESULT - 5 * _LATEST_SIZE), self.latest])
        from_mcp = map(block_text, list_at(self.raw_output, "result", "content"))  # as Codex has it
        return self.verdict or shown or _joined(list(from_mcp)) or self.raw_output or ""

    @property
    def proposal(self) -> str:
        """What it would do: the command, the diff or the plan, and nothing that runs left out."""
        if isinstance(self.arguments, dict):
            named = {name: as_text(value) for name, value in self.arguments.items()}
            lines = [f"{name}: {self._shortened(name, text)}" for name, text in named.items()]
        else:
            named, lines = {}, [] if self.arguments is None else [as_text(self.arguments)]
        places = [f"location: {path}" for path in self.paths if path not in named.values()]
        return _joined([self.title or "a tool", *places, *lines, self.diffs, self.text])

    @property
    def fingerprint(self) -> bytes | None:
        """The same for that very call again. None if the agent tells too little to know that.

        An agent that sends no input at all puts it into the title. An empty one may be late.
        """
        has_telling_title = self.arguments is None and self.title != self.kind
        if not (self.arguments or self.diffs or has_telling_title) or self.text.endswith(MARK):
            return None
        known = self.kind, self.title, self.arguments, self.paths, self.diffs, self.text
        return hashlib.sha256(
            json.dumps([known, sorted(self.sides)], sort_keys=True).encode()
        ).digest()

    def _shortened(self, name: str, argument: str) -> str:
        """An edit's arguments often hold whole files again, which would bury the diff."""
        if "\n" in argument:
            if _NAMES_A_TEXT.fullmatch(name) and hash(argument) in self.sides:
                return "(see the diff)"
            if self.text and argument.strip() == self.text.strip():
                return "(see below)"
        return argument


def _as_on_a_terminal(text: str) -> str:
    """Without colours, and with only the last state of a progress bar."""
    lines = _COLOUR.sub("", text).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


def _unified(diff: Any) -> str:
    path = text_at(diff, "path")
    old, new = (text_at(diff, side).splitlines(keepends=True) for side in _SIDES)
    if old == new:
        lines = [f"{path}: no line changes" if new else f"{path}: an empty file"]
    elif len(old) + len(new) > _MAX_DIFFED:
        lines = _excerpt(path, old, new)
    else:
        lines = list(difflib.unified_diff(old, new, path, path))
        if old and new and old[-1].endswith("\n") != new[-1].endswith("\n"):
            change = "gains" if new[-1].endswith("\n") else "loses"
            lines.append(f"The file {change} the line feed at its end.")
    return "".join(line if line.endswith("\n") else line + "\n" for line in lines).rstrip("\n")


def _excerpt(path: str, old: list[str], new: list[str]) -> list[str]:
    """The start of the new text, from the first line that differs."""
    differing = (number for number, (was, now) in enumerate(zip(old, new)) if was != now)
    start = next(differing, min(len(old), len(new)))
    shown = new[start : start + _MAX_EXCERPT]
    return [
        f"{path}: {len(old)} lines become {len(new)}, which is too many to compare.",
        f"The first {start} stay as they are. Of the others, {len(shown)} follow "
        f"and {len(new) - start - len(shown)} are left out:",
        *(f"+{line}" for line in shown),
    ]


def _joined(texts: list[str]) -> str:
    return "\n".join(filter(None, texts))
