"""`Prefetcher`. A test that fails would wait for ever, so each wait has a limit."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rbstorage.threads import Prefetcher

SECONDS = 30


@pytest.fixture
def prefetcher():
    yield (made := Prefetcher(2))
    made.stop()


def numbered():
    numbers = itertools.count()
    return lambda: next(numbers).__int__


def test_results_come_in_order_and_a_drop_forgets_those_made_ahead(prefetcher):
    make_call = numbered()
    assert [prefetcher.next(make_call) for _ in range(3)] == [0, 1, 2]
    prefetcher.drop()
    assert prefetcher.next(make_call) == 5


def test_an_error_is_raised_without_waiting_for_the_next_call(prefetcher):
    released, waits = threading.Event(), []
    calls = iter([lambda: 1 / 0] + [lambda: waits.append(released.wait(SECONDS))] * 2)
    with pytest.raises(ZeroDivisionError):
        prefetcher.next(calls.__next__)
    released.set()
    prefetcher.drop()
    assert all(waits) and prefetcher.next(numbered()) == 0


def test_an_interruption_leaves_nothing_to_wait_for(prefetcher):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prefetcher.next(interrupt)
    assert not prefetcher._futures and prefetcher.next(numbered()) == 0


def test_a_call_that_meets_a_stop_is_made_directly(prefetcher):
    def stop_and_make_call():
        prefetcher.stop()
        return threading.current_thread

    with ThreadPoolExecutor(1, "caller") as caller:
        made_in = caller.submit(prefetcher.next, stop_and_make_call).result(SECONDS)
    assert made_in.name.startswith("caller")
