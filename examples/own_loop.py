"""A harness inside a program's own loop. Its core is not thread-safe, and needs no lock."""

import signal
import sqlite3
import time

from beeos import Harness, Prompt


class Core:
    """Stands for your program. SQLite lets only the thread that made a connection use it."""

    def __init__(self) -> None:
        self.running = True
        self._notes = sqlite3.connect(":memory:")
        self._notes.execute("CREATE TABLE notes (sender, text, noted_at)")

    def tick(self) -> None:
        self._notes.execute("DELETE FROM notes WHERE noted_at < ?", (time.time() - 3600,))

    def answer(self, prompt: Prompt) -> str:
        note = prompt.sender, prompt.text, time.time()
        self._notes.execute("INSERT INTO notes VALUES (?, ?, ?)", note)
        query = "SELECT count(*) FROM notes WHERE sender IS ?"
        (count,) = self._notes.execute(query, (prompt.sender,)).fetchone()
        return f"That is your note number {count} this hour."

    def quit(self, *_: object) -> None:
        self.running = False


core = Core()
harness = Harness.from_env(agent_name="Notes", workers=0)
harness.on_prompt(core.answer)

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, core.quit)
    with harness:
        while core.running:
            core.tick()
            harness.run_next(timeout=0.1)
