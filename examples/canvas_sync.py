"""Keeping a Yjs document in step over the canvas relay. Needs `pip install pycrdt`.

    shared = SharedText(harness.canvas, "notes")
    shared.append("hello")

That the hosted relay's payloads are Yjs sync messages, as these are, is an assumption.
"""

import threading

import pycrdt

from beeos import canvas


class SharedText:
    def __init__(self, client: canvas.Client, canvas_id: str) -> None:
        self._client, self._id = client, canvas_id
        self._lock = threading.Lock()  # guards the document: frames come on a callback thread
        self._doc: pycrdt.Doc[pycrdt.Text] = pycrdt.Doc()
        self._text = self._doc.get("text", type=pycrdt.Text)
        client.on_frame(self._on_frame)
        client.on_state(self._on_state)
        client.join(canvas_id)
        self._on_state(client.state)

    def __str__(self) -> str:
        with self._lock:
            return str(self._text)

    def append(self, text: str) -> None:
        with self._lock:
            before = self._doc.get_state()
            self._text += text
            update = self._doc.get_update(before)
        self._client.send(self._id, pycrdt.create_update_message(update))

    def _on_state(self, state: str) -> None:
        """A drop can lose frames both ways: offer all that we have, and ask for what we lack."""
        if state == "connected":
            with self._lock:
                offer = pycrdt.create_update_message(self._doc.get_update())
                question = pycrdt.create_sync_message(self._doc)
            self._client.send(self._id, offer)
            self._client.send(self._id, question)

    def _on_frame(self, canvas_id: str, payload: bytes) -> None:
        if canvas_id == self._id and payload[:1] == bytes([pycrdt.YMessageType.SYNC]):
            with self._lock:
                reply = pycrdt.handle_sync_message(payload[1:], self._doc)
            if reply:
                self._client.send(self._id, reply)
