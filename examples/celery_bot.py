"""Answer prompts on other machines. Celery carries the task, and Redis brings the text back.

Put your agent in `work`. Install `celery[redis]`, set REDIS_URL (Redis 6.2 or later), and run:

    celery -A celery_bot worker --without-gossip --without-mingle    # on each machine
    harness-runner run celery_bot.py:answer --workers 64             # on one

A job is a key that holds the prompt, and that lives for as long as the harness waits for the
answer. Beside it is a list of events, which the task fills and the harness empties. Both pass
through Redis unencrypted, and the queue holds only ids.

Each queued or running task holds one of the harness's workers, so give it at least as many as
Celery has processes in all. A Stop reaches a running task in about half a second, and a queued one
never starts. Nothing is retried: a task that raises, or whose worker dies or holds the GIL for
DEAD_AFTER, fails the reply, which keeps its text. If the harness dies, its tasks stop after KEEP.
"""

import json
import os
import threading
import time
import uuid
from typing import Any, Iterator

from celery import Celery
from redis import Redis

from beeos import OperationError, Prompt

# All in seconds.
BEAT = 0.25  # how often each side shows that it is there
DEAD_AFTER = 10  # the reply fails if its worker misses every beat for this long
START_WITHIN = 120  # the reply fails if no worker starts on it in this time
KEEP = 30  # Redis forgets what nobody has renewed for this long

QUEUE = "beeos:queue"
URL = os.environ["REDIS_URL"]
TIMEOUTS = {"socket_timeout": 5, "socket_connect_timeout": 5}

redis: Any = Redis.from_url(URL, **TIMEOUTS)
app = Celery(broker=URL)
app.conf.update(
    task_default_queue=QUEUE, broker_transport_options=TIMEOUTS, worker_prefetch_multiplier=1
)


def work(text: str, stopped: threading.Event) -> Iterator[str]:
    """Your agent. It ends at its next yield after a Stop, or sooner if it watches `stopped`."""
    for word in text.split():
        if stopped.wait(0.05):
            return
        yield f"{word.upper()} "


def send(job: str, kind: str, piece: Any = None) -> None:
    events = f"{job}:events"
    redis.pipeline().rpush(events, json.dumps([kind, piece])).expire(events, KEEP).execute()


def beat(job: str, stopped: threading.Event) -> None:
    """Runs on a thread of its own, so that a silent task is not taken for a dead one."""
    try:
        while redis.exists(job) and not stopped.is_set():
            send(job, "alive")
            stopped.wait(BEAT)
    finally:
        stopped.set()


@app.task(name="beeos.run")  # type: ignore[untyped-decorator]
def run(job: str) -> None:
    # Celery may deliver a task twice. Only one delivery can swap the prompt for a blank.
    prompt = redis.set(job, "", xx=True, get=True, keepttl=True)
    if not prompt:  # taken already, or stopped while it was queued
        return
    stopped = threading.Event()
    heart = threading.Thread(target=beat, args=(job, stopped))
    heart.start()
    try:
        for piece in work(json.loads(prompt), stopped):
            if stopped.is_set():
                break
            send(job, "piece", piece)
        send(job, "failed" if stopped.is_set() else "done")
    except Exception:
        send(job, "failed")
        raise
    finally:
        stopped.set()
        heart.join()


def answer(prompt: Prompt) -> Iterator[str]:
    job = f"beeos:job:{uuid.uuid4()}"
    events = f"{job}:events"
    redis.set(job, json.dumps(prompt.text), ex=KEEP)
    try:
        run.delay(job)
        deadline, trouble = time.monotonic() + START_WITHIN, "No worker took the prompt"
        while not prompt.cancelled.is_set():
            # The queue expires too, or it would keep its tasks for ever if no worker came.
            redis.pipeline().expire(job, KEEP).expire(QUEUE, KEEP).execute()
            if event := redis.blpop(events, timeout=BEAT):
                deadline, trouble = time.monotonic() + DEAD_AFTER, "The worker was lost"
                kind, piece = json.loads(event[1])
                if kind == "piece":
                    yield piece
                elif kind == "done":
                    return
                elif kind == "failed":
                    raise OperationError("RUNTIME_EXECUTION_FAILED", "The task failed")
            elif time.monotonic() > deadline:
                raise OperationError("RUNTIME_EXECUTION_FAILED", trouble)
    finally:
        # The task stops when its job is gone.
        redis.pipeline().delete(job, events).expire(QUEUE, KEEP).execute()
