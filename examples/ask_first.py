"""Ask the user before a risky step, and take the answer from their next message.

It deletes a file in the folder `notes` when told "delete NAME" and then "yes". No handler waits
for the answer, and the open question is kept in `questions.db`, so it survives a restart.

    harness-runner chat examples/ask_first.py:answer
"""

from __future__ import annotations

import sqlite3
from contextlib import closing
from pathlib import Path

from beeos import Prompt

NOTES, DATABASE = Path("notes"), "questions.db"
TABLE = "CREATE TABLE IF NOT EXISTS questions (conversation PRIMARY KEY, name, last_row)"


def answer(prompt: Prompt) -> str | None:
    # Any message uses the question up, and does so before the step: one yes never runs it twice.
    question = sql("SELECT name, last_row FROM questions WHERE conversation = ?", prompt)
    sql("DELETE FROM questions WHERE conversation = ?", prompt)
    command, _, name = prompt.text.strip().partition(" ")
    if command.lower() == "delete":
        return ask(prompt, name.strip())
    if not question:
        return 'Say "delete NAME" to delete a note.'
    name, last_row = question
    if prompt.text.strip().rstrip(".!").lower() != "yes":
        return f"I kept {name}."
    if not was_sent_after(prompt, last_row):
        return ask(prompt, name)
    (NOTES / name).unlink(missing_ok=True)
    return f"I deleted {name}."


def ask(prompt: Prompt, name: str) -> str | None:
    if name not in [path.name for path in NOTES.glob("*") if path.is_file()]:
        return "There is no such note."
    prompt.reply.write(f'Delete {name} for good? Say "yes" to go ahead.')
    prompt.reply.flush()
    # The question is shown now. A message that is already there cannot be an answer to it.
    sql("INSERT INTO questions VALUES (?, ?, ?)", prompt, name, row_ids(prompt)[-1])
    return None


def was_sent_after(prompt: Prompt, row_id: str) -> bool:
    """It is false too if the conversation was cleared since that row."""
    ids = row_ids(prompt)
    return row_id in ids and prompt.params["taskRequestMessageId"] in ids[ids.index(row_id) + 1 :]


def row_ids(prompt: Prompt) -> list[str]:
    return [row["id"] for row in prompt.chat.messages(prompt.conversation_id)]


def sql(statement: str, prompt: Prompt, *values: str) -> tuple[str, str] | None:
    """Run and commit a statement about this conversation, and give its first row."""
    with closing(sqlite3.connect(DATABASE, isolation_level=None)) as database:
        database.execute(TABLE)
        rows = database.execute(statement, (prompt.conversation_id, *values)).fetchall()
    return rows[0] if rows else None
