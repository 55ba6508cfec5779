"""Pools, the scheduler and the callback queue, with no Cloud."""

import contextvars
import math
import queue
import threading
import weakref
from functools import partial

import pytest

from beeos._runtime import threads
from beeos._runtime.host import steady
from beeos._runtime.scheduler import Scheduler, Timers
from beeos._runtime.threads import CallbackQueue, Pool
from support import PATIENCE, until


@pytest.fixture
def new_pool(stack):
    def make(size):
        pool = Pool("test", size)
        stack.callback(pool.join, PATIENCE)
        return pool

    return make


@pytest.fixture
def new_scheduler(stack):
    def make(workers, **options):
        scheduler = Scheduler(workers, **options)
        stack.callback(scheduler.close, PATIENCE)
        return scheduler

    return make


def refuse_thread(*_):
    raise RuntimeError("can't start new thread")


def hold(began, name, gate):
    began.append(name)
    gate.wait(PATIENCE)


def give(scheduler, lane, work):
    slot = scheduler.enter(lane, lane)
    scheduler.run(slot, work)
    return slot


def test_a_pool_grows_to_its_size_and_finishes_its_queue_at_a_join(new_pool, gate):
    pool, began = new_pool(3), []
    for _ in range(10):
        pool.submit(lambda: hold(began, threading.current_thread(), gate))
    until(lambda: len(began) == 3)
    gate.set()
    pool.join(PATIENCE)
    assert (len(began), len(set(began))) == (10, 3)
    assert not any(thread.is_alive() for thread in began)
    pool.submit(partial(began.append, "after the join"))
    until(lambda: began[-1] == "after the join")


def test_a_job_leaves_nothing_to_the_next(new_pool, caplog):
    pool, seen, user = new_pool(1), [], contextvars.ContextVar("user", default=None)

    def first():
        user.set("alice")
        raise SystemExit

    pool.submit(first)
    pool.submit(lambda: seen.append(user.get()))
    pool.join(PATIENCE)
    assert seen == [None]
    assert "first failed" in caplog.text


def test_an_idle_thread_holds_no_job(new_pool):
    job = partial(int)
    reference = weakref.ref(job)
    new_pool(1).submit(job)
    del job
    until(lambda: reference() is None)


def test_begin_gives_the_result_or_the_error(new_pool):
    pool = new_pool(1)
    good, bad = pool.begin(threading.current_thread), pool.begin(lambda: 1 / 0)
    pool.join(PATIENCE)
    assert good.result().name == "beeos-test-1"
    with pytest.raises(ZeroDivisionError):
        bad.result()


def test_a_begun_job_that_no_thread_took_can_be_taken_back(new_pool, gate):
    pool, ran = new_pool(1), []
    pool.submit(gate.wait)
    assert pool.begin(lambda: ran.append(threading.current_thread())).cancel()
    gate.set()
    pool.join(PATIENCE)
    assert not ran


def test_idle_threads_end_but_for_a_kept_one(new_pool, gate, monkeypatch):
    monkeypatch.setattr(threads, "_IDLE_LIFETIME", 0.01)
    pool, began = new_pool(3), []
    pool.keep()
    for _ in range(3):
        pool.submit(lambda: hold(began, threading.current_thread(), gate))
    until(lambda: len(began) == 3)
    gate.set()
    until(lambda: sum(thread.is_alive() for thread in began) == 1)
    monkeypatch.setattr(threads, "spawn", refuse_thread)
    for number in range(3):
        pool.submit(partial(began.append, number))
    until(lambda: began[3:] == [0, 1, 2])


def test_a_lane_runs_in_order_and_holds_up_no_other(new_scheduler):
    scheduler, ran = new_scheduler(1), []
    first = scheduler.enter("a", "first")  # it keeps its place although it has no work yet
    give(scheduler, "a", partial(ran.append, "second"))
    give(scheduler, "b", partial(ran.append, "other"))
    until(lambda: ran == ["other"])
    scheduler.run(first, partial(ran.append, "first"))
    until(lambda: ran == ["other", "first"])
    assert scheduler.waiting == 1
    scheduler.leave(first)
    until(lambda: ran == ["other", "first", "second"])
    assert scheduler.waiting == 0


def test_work_that_is_taken_back_or_left_never_runs(new_scheduler, gate):
    scheduler, ran = new_scheduler(1), []
    give(scheduler, "busy", gate.wait)
    taken_back, left, _ = (give(scheduler, lane, partial(ran.append, lane)) for lane in "abc")
    scheduler.run(taken_back, None)
    scheduler.leave(left)
    scheduler.run(left, partial(ran.append, "too late"))
    gate.set()
    scheduler.close(PATIENCE)
    assert ran == ["c"]


def test_a_stuck_worker_is_replaced_and_its_lane_moves_on(new_scheduler, gate, caplog):
    scheduler, began = new_scheduler(1, grace=0.01), []
    stuck = give(scheduler, "a", partial(hold, began, "stuck", gate))
    give(scheduler, "a", partial(began.append, "next"))
    until(lambda: began)
    scheduler.leave(stuck)
    until(lambda: began == ["stuck", "next"] and "a new worker takes its place" in caplog.text)
    assert scheduler.stuck == {stuck}
    gate.set()
    until(lambda: not scheduler.stuck)


def test_timers_are_replaced_and_cleared_by_key(new_scheduler):
    scheduler, fired, later = new_scheduler(1), queue.Queue(), steady() + 3600
    scheduler.timers.set("moved", later, partial(fired.put, "old"))
    scheduler.timers.set("moved", steady(), partial(fired.put, "new"))
    assert fired.get(timeout=PATIENCE) == "new"

    def set_and_clear():  # on the timer thread, so that nothing can fire in between
        scheduler.timers.set("cleared", steady(), partial(fired.put, "cleared"))
        scheduler.timers.clear("cleared")
        scheduler.timers.set("last", steady(), partial(fired.put, "last"))

    scheduler.timers.set("setup", steady(), set_and_clear)
    assert fired.get(timeout=PATIENCE) == "last"


def test_callbacks_run_in_order_and_each_in_a_fresh_context():
    callbacks, heard = CallbackQueue("test"), []
    last = contextvars.ContextVar("last", default=None)
    for number in range(500):
        callbacks.post([last.set, lambda number: heard.append((number, last.get()))], number)
    callbacks.join(PATIENCE)
    assert heard == [(number, None) for number in range(500)]


def test_a_full_callback_queue_drops_only_for_a_source_that_cannot_pause(gate):
    room, heard = threading.Event(), []
    callbacks = CallbackQueue("test", room.set)
    callbacks.post([gate.wait], PATIENCE, size=5 << 20)
    assert callbacks.full
    callbacks.post_or_drop([heard.append], "dropped")
    callbacks.post([heard.append], "kept")
    gate.set()
    callbacks.join(PATIENCE)
    assert (heard, room.is_set(), callbacks.full) == (["kept"], True, False)


def test_callbacks_outlast_a_refused_thread(monkeypatch):
    callbacks, heard = CallbackQueue("test"), []
    with monkeypatch.context() as patch:
        patch.setattr(threads, "spawn", refuse_thread)
        callbacks.post([heard.append], 1)
    callbacks.post([heard.append], 2)
    callbacks.join(PATIENCE)
    assert heard == [1, 2]


def test_steady_work_lets_the_threads_of_a_burst_end(new_pool, gate, monkeypatch):
    monkeypatch.setattr(threads, "_IDLE_LIFETIME", 0.2)
    pool, began = new_pool(8), []
    for _ in range(8):
        pool.submit(lambda: hold(began, threading.current_thread(), gate))
    until(lambda: len(began) == 8)
    gate.set()
    until(lambda: pool.submit(int) or sum(thread.is_alive() for thread in began) <= 2)


def test_timers_fire_in_order_and_forget_what_is_cleared(gate):
    timers, fired, now = Timers(), [], steady()
    timers.set("hold", now - 1000, gate.wait)
    for number in (3, 1, 2):
        timers.set(number, now - 100 + number, partial(fired.append, number))
    for number in range(10_000):
        timers.set("moved", now + 3600 + number, print)
    timers.clear("moved")
    assert len(timers._timers) <= 4
    gate.set()
    until(lambda: len(fired) == 3)
    timers.close()
    assert fired == [1, 2, 3]


def test_work_that_steps_aside_frees_its_place_but_not_its_lane(new_scheduler, gate):
    scheduler, began = new_scheduler(1), []
    waiting = give(scheduler, "a", partial(hold, began, "waiting", gate))
    give(scheduler, "a", partial(began.append, "same lane"))
    give(scheduler, "b", partial(began.append, "other"))
    until(lambda: began)
    scheduler.step_aside(waiting)
    until(lambda: began == ["waiting", "other"])
    gate.set()
    until(lambda: waiting not in scheduler._aside)


@pytest.mark.parametrize("threads_are_refused", [False, True])
def test_work_steps_back_in_only_when_a_place_is_free(
    new_scheduler, gate, monkeypatch, threads_are_refused
):
    scheduler, began = new_scheduler(1), []
    scheduler.keep_worker()
    if threads_are_refused:
        monkeypatch.setattr(threads, "spawn", refuse_thread)

    def wait_aside():
        give(scheduler, "b", partial(hold, began, "other", gate))
        scheduler.step_aside(slot)
        until(lambda: began or threads_are_refused)
        began.append(scheduler.step_back(slot, threads.WatchedEvent()) > 0)

    slot = scheduler.enter("a", "a")
    scheduler.run(slot, wait_aside)
    if not threads_are_refused:
        until(lambda: scheduler._returning)
        assert began == ["other"]
    gate.set()
    until(lambda: began == ([False, "other"] if threads_are_refused else ["other", True]))


def test_only_the_first_in_line_has_a_moment_and_it_wakes_the_next():
    turns, woken = threads.Turns(), []
    first, second, third = (partial(woken.append, name) for name in "abc")
    assert turns.ask(first) <= steady() and turns.ask(second) == turns.ask(third) == math.inf
    turns.leave(second, 3600)  # it gives up its place, and uses no turn
    assert not woken
    turns.leave(first, 60)
    assert woken == ["c"] and steady() + 50 < turns.ask(third) <= steady() + 60
    turns.hold_back(60, if_longer_than=1)
    assert turns.ask(third) <= steady() + 60
    turns.hold_back(60, if_longer_than=0)
    assert turns.ask(third) > steady() + 100
