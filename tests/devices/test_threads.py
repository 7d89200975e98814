import threading

import pytest

from kh_jax.devices.threads import prefetch


def test_the_next_item_is_worked_on_while_the_caller_holds_the_last():
    started = [threading.Event() for _ in range(3)]
    results = prefetch(lambda number: started[number].set() or number, range(3))
    assert next(results) == 0 and started[1].wait(60) and not started[2].is_set()
    assert list(results) == [1, 2]


def test_an_error_in_the_work_is_raised_at_its_item():
    results = prefetch(lambda number: 1 / number, [1, 0, 2], depth=3)
    assert next(results) == 1
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_earlier_results_come_before_an_error_in_the_items():
    results = prefetch(str, (1 // number for number in (1, 0)))
    assert next(results) == "1"
    with pytest.raises(ZeroDivisionError):
        next(results)
