"""The example's backend, under the real Errbot and a plugin that knows nothing of us."""

import pytest

from support import PATIENCE, ROOT, needs, posix_only

ERRBOT = ROOT / ".tools" / "errbot" / "bin" / "errbot"
CONFIG = f"""
import logging
BACKEND, BOT_EXTRA_BACKEND_DIR = "BeeOS", {str(ROOT / "examples" / "errbot_backend")!r}
BOT_DATA_DIR, BOT_EXTRA_PLUGIN_DIR, AUTOINSTALL_DEPS = "data", "plugins", False
BOT_LOG_FILE, BOT_LOG_LEVEL, BOT_ADMINS = None, logging.WARNING, ("user:owner",)
CORE_PLUGINS = ("ACLs", "Help", "Utils", "CommandNotFoundFilter")  # the others go online
"""
PLUGIN = """
import threading, time
from errbot import BotPlugin, botcmd

class Shop(BotPlugin):
    @botcmd
    def count(self, msg, args):
        '''Count to two.'''
        yield "one"
        yield f"two, on main: {threading.current_thread() is threading.main_thread()}"

    @botcmd
    def forever(self, msg, args):
        while True:
            yield "more"
            time.sleep(0.01)

    @botcmd(admin_only=True)
    def remember(self, msg, args):
        self["who"] = msg.frm
        return "remembered"

    @botcmd
    def remind(self, msg, args):
        self.send(self["who"], "a reminder")
        return "sent"
"""


@posix_only("SIGTERM")
@pytest.mark.parametrize("is_async", [True, False])
def test_an_unchanged_bot_is_online(cloud, spawn, tmp_path, is_async):
    needs(ERRBOT.exists(), "Errbot; run make errbot")
    for folder in ("data", "plugins"):
        (tmp_path / folder).mkdir()
    (tmp_path / "config.py").write_text(f"{CONFIG}BOT_ASYNC = {is_async}\n")
    (tmp_path / "plugins" / "shop.py").write_text(PLUGIN)
    (tmp_path / "plugins" / "shop.plug").write_text("[Core]\nName = Shop\nModule = shop\n")
    with open(tmp_path / "log", "w") as log:
        process = spawn(program=[ERRBOT], stdout=log, stderr=log)
    assert cloud.wait_until(lambda: cloud.agents, 60)[0]["name"] == "Errbot"
    assert cloud.prompt("!count").wait().text == f"one\n\ntwo, on main: {not is_async}"
    endless = cloud.prompt("!forever")
    cloud.wait_until(lambda: endless.text)
    cloud.press_stop(endless)
    assert "Count to two." in cloud.prompt("!help").wait().text
    assert "admin" in cloud.prompt("!remember").wait().text
    owners = cloud.prompt("!remember", sender="user:owner", conversation_id="owner")
    assert owners.wait().text == "remembered" and cloud.prompt("!remind").wait().text == "sent"
    assert cloud.messages("owner")[-1]["content"] == {"text": "a reminder"}
    process.terminate()
    assert process.wait(PATIENCE) == 0 and "Traceback" not in (tmp_path / "log").read_text()
