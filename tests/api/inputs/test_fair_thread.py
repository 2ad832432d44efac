import threading

import pytest

from heddle.api.inputs.fair_thread import FairThread


def test_callers_take_turns_and_work_that_fails_or_is_cancelled_harms_no_other():
    thread, gate, order = FairThread("test"), threading.Event(), []
    thread.submit(gate.wait)
    futures = {
        name: thread.submit_for(name[0], lambda name=name: order.append(name)) for name in ("a1", "a2", "a3", "b1")
    }
    failing = thread.submit_for("c", lambda: 1 / 0)
    futures["a2"].cancel()
    gate.set()
    futures["a3"].result()
    assert order == ["a1", "b1", "a3"]
    with pytest.raises(ZeroDivisionError):
        failing.result()
