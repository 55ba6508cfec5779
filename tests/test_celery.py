"""examples/celery_bot.py, with a real Redis and real worker processes."""

import contextlib
import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest

from support import ROOT, SOURCES, TEXT, needs, until

# The example's worker, with an agent that does as it is told and notes what happens to it.
WORKER = """
import celery_bot
from celery_bot import app, redis

shout = celery_bot.work

def work(text, stopped):
    redis.rpush("test:started", text)
    yield from shout(text, stopped)
    if text == "raise":
        raise ValueError("a secret")
    while text == "hold" and not redis.exists("test:go"):
        if stopped.wait(0.01):
            redis.set("test:stopped", 1)
            return

celery_bot.work = work
"""


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def bot(cloud, stack, tmp_path, monkeypatch):
    needs(shutil.which("redis-server"), "redis-server")
    if not importlib.util.find_spec("celery"):
        pytest.skip("needs celery, which `dev` has from Python 3.10")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    stack.enter_context(running(*server, cwd=tmp_path))
    until(lambda: listens(port))
    monkeypatch.setenv("REDIS_URL", f"redis://127.0.0.1:{port}")
    spec = importlib.util.spec_from_file_location("celery_bot", ROOT / "examples/celery_bot.py")
    bot = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(bot)
    stack.callback(bot.redis.close)
    stack.callback(bot.app.close)
    cloud.serve(bot.answer)
    return bot


@pytest.fixture
def start_worker(bot, stack, tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([SOURCES, str(ROOT / "examples")])}
    celery = [sys.executable, "-m", "celery", "-A", "worker", "worker"]
    options = ["--without-gossip", "--without-mingle", "--concurrency=2"]
    return lambda: stack.enter_context(running(*celery, *options, cwd=tmp_path, env=env))


def started(bot):
    return [text.decode() for text in bot.redis.lrange("test:started", 0, -1)]


def lasting_keys(bot):
    """The keys that never expire, apart from the test's own and Celery's routing tables."""
    keys = [key for key in bot.redis.keys("*") if not key.startswith((b"test:", b"_kombu.binding"))]
    return [key for key in keys if bot.redis.ttl(key) == -1]


def test_a_task_streams_stops_fails_and_never_runs_twice(cloud, bot, start_worker):
    queued = cloud.prompt("stopped in the queue")
    until(lambda: bot.redis.llen(bot.QUEUE))
    cloud.cancel(queued)
    until(lambda: not bot.redis.keys("beeos:job:*"))

    held = cloud.prompt("hold")
    until(lambda: bot.redis.llen(bot.QUEUE) == 2)
    bot.redis.lpush(bot.QUEUE, bot.redis.lindex(bot.QUEUE, 0))  # a second delivery
    start_worker()
    until(lambda: held.text == "HOLD ")
    until(lambda: not bot.redis.llen(bot.QUEUE))
    cloud.cancel(held)
    until(lambda: bot.redis.exists("test:stopped"))
    assert queued.wait().code == held.wait().code == "OPERATION_CANCELLED"

    failed = cloud.prompt("raise").wait()
    assert (failed.text, failed.code) == ("RAISE ", "RUNTIME_EXECUTION_FAILED")
    assert "The task failed" in str(failed.response) and "secret" not in str(failed.response)
    last = cloud.prompt(TEXT).wait()
    assert (last.text, last.code) == (f"{TEXT.upper()} ", None)
    assert started(bot) == ["hold", "raise", TEXT]
    until(lambda: not lasting_keys(bot))


def test_a_silent_worker_is_waited_for_and_a_dead_one_is_not(cloud, bot, start_worker):
    bot.DEAD_AFTER = 1.5
    worker = start_worker()
    silent = cloud.prompt("hold")
    until(lambda: silent.text)
    time.sleep(bot.DEAD_AFTER + 2 * bot.BEAT)  # the silence is what is tested
    bot.redis.set("test:go", 1)
    assert silent.wait().code is None

    bot.redis.delete("test:go")
    lost = cloud.prompt("hold")
    until(lambda: lost.text)
    os.killpg(worker.pid, signal.SIGKILL)
    worker.wait()
    assert "The worker was lost" in str(lost.wait().response)
    assert (lost.text, lost.reply["state"]) == ("HOLD ", "failed")
    assert not bot.redis.keys("beeos:*") and not lasting_keys(bot)


def test_without_a_worker_the_reply_fails_and_everything_expires(cloud, bot):
    waiting = cloud.prompt("hello")
    until(lambda: bot.redis.llen(bot.QUEUE))
    until(lambda: not lasting_keys(bot) and bot.redis.keys("beeos:job:*"))  # should the harness die
    cloud.cancel(waiting)
    bot.START_WITHIN = 0.5
    assert "No worker took the prompt" in str(cloud.prompt("hello").wait().response)
    assert bot.redis.keys("beeos:*") == [bot.QUEUE.encode()] and not lasting_keys(bot)
