"""What watching for collections adds to each."""

import gc

from benchmarks.gates import Gate, Work

COLLECTIONS = 100_000


def collect(count):
    for _ in range(count):
        gc.collect(0)


def collect_with(callbacks):
    def loop(count):
        ours, gc.callbacks[:] = gc.callbacks[:], callbacks
        collect(count)
        gc.callbacks[:] = ours

    return loop


def test_short_collection(recorder, journalled, measure, clock_call):
    assert [each.__name__ for each in gc.callbacks].count("record_collection") == 1
    ours = [each for each in gc.callbacks if each.__name__ == "record_collection"]
    idle = Work(
        "one with a callback that does nothing", collect_with([lambda *_: None]), COLLECTIONS
    )
    done = measure(
        Work("a short collection", collect_with(ours), COLLECTIONS),
        Gate(clock_call),
        Gate(idle, 1),
        over=Work("one with no callback", collect_with([]), COLLECTIONS),
    )
    assert journalled()["events"]["recorded"] < done / 1000
