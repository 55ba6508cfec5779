"""A backend that puts an Errbot online, with its plugins unchanged. In the bot's config.py, set

    BACKEND = "BeeOS"
    BOT_EXTRA_BACKEND_DIR = "path/to/this/folder"

The harness takes its settings from the environment. What a command sends goes into the reply, and
what a plugin sends later is a message of its own. There are no rooms and no file streams.

BOT_ADMINS and the access controls match on the sender that `!whoami` shows, and anyone who can
write to the agent can use the other commands. A message for an admin needs a conversation, so list
`sender/conversation` in BOT_ADMINS_NOTIFICATIONS. Text that is no command gets an empty reply,
unless you set BOT_PREFIX_OPTIONAL_ON_CHAT. With BOT_ASYNC = False, commands run on the main thread.
"""

from __future__ import annotations

import contextlib
import logging
from typing import Any

from errbot.backends.base import Message, Person, RoomDoesNotExistError
from errbot.core import ErrBot

from beeos import Harness, Prompt
from beeos.errors import Cancelled, LeaseLost

log = logging.getLogger(__name__)


class Stopped(BaseException):
    """Ends a command. Errbot would report any Exception as the plugin's crash."""


class Chatter(Person):  # type: ignore[misc]
    """A sender in a conversation. As text, it is `sender/conversation`."""

    def __init__(self, sender: str, conversation_id: str, prompt: Prompt | None = None) -> None:
        self._sender, self._conversation_id, self.prompt = sender, conversation_id, prompt

    @property
    def person(self) -> str:
        return self._sender

    @property
    def client(self) -> str:
        return self._conversation_id

    nick = fullname = aclattr = person  # BOT_ADMINS and the access controls match on the sender

    def __str__(self) -> str:
        return f"{self._sender}/{self._conversation_id}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Chatter, (self._sender, self._conversation_id)  # a plugin may store it


class BeeOSBackend(ErrBot):  # type: ignore[misc]
    mode = "beeos"

    def __init__(self, config: Any) -> None:
        # A reply ends with its handler, so commands run there, and not on Errbot's own pool.
        workers = config.BOT_ASYNC_POOLSIZE if config.BOT_ASYNC else 0
        config.BOT_ASYNC = False
        super().__init__(config)
        self.bot_identifier = Chatter(config.CHATROOM_FN, "")
        self._harness = Harness.from_env(agent_name=config.CHATROOM_FN, workers=workers)
        self._harness.on_prompt(self._answer)

    def serve_forever(self) -> None:
        self.connect_callback()
        try:
            self._harness.run()
        finally:
            self.disconnect_callback()
            self.shutdown()

    def _answer(self, prompt: Prompt) -> None:
        sender = Chatter(prompt.sender or "", prompt.conversation_id, prompt)
        try:
            with contextlib.suppress(Stopped):
                self.callback_message(Message(prompt.text, frm=sender, to=self.bot_identifier))
        finally:
            sender.prompt = None

    def send_message(self, msg: Message) -> None:
        """Into the open reply if there is one, and otherwise as a message of its own."""
        super().send_message(msg)
        if prompt := msg.to.prompt:
            try:
                prompt.reply.write(f"\n\n{msg.body}" if prompt.reply.text else msg.body)
            except (Cancelled, LeaseLost):
                raise Stopped from None
        elif msg.to.client:
            self._harness.chat.send(msg.to.client, {"text": msg.body})
        else:
            log.warning("a message for %s is dropped, as it names no conversation", msg.to)

    def set_message_size_limit(self, limit: int = 1 << 18, hard_limit: int = 1 << 18) -> None:
        super().set_message_size_limit(limit, hard_limit)

    def build_identifier(self, text: str) -> Chatter:
        sender, _, conversation_id = text.partition("/")
        return Chatter(sender, conversation_id)

    def build_reply(self, msg: Message, text: str = "", **_: bool) -> Message:
        return Message(text, frm=self.bot_identifier, to=msg.frm)

    # Cloud's chats have no rooms and no presence.

    def rooms(self) -> list[Any]:
        return []

    def query_room(self, room: str) -> Any:
        raise RoomDoesNotExistError(room)

    def change_presence(self, status: str = "", message: str = "") -> None:
        pass

    def prefix_groupchat_reply(self, message: Message, identifier: Person) -> None:
        pass
