"""`Recorder.iterate`, which times the wait for input."""

import time

import pytest

import stepring
from support.journal import spans


def test_iterate_stands_in_for_its_iterable():
    class Loader(list):
        sampler = "mine"

    with stepring.start() as recorder:
        loader = recorder.iterate(Loader("abc"))
        assert (len(loader), list(loader), list(loader), loader.sampler) == (
            *(3, list("abc"), list("abc"), "mine"),
        )
        stream = recorder.iterate(1 / n for n in (1, 0))
        assert not hasattr(stream, "__len__")
        assert next(stream) == 1
        with pytest.raises(ZeroDivisionError):
            next(stream)
    statuses = [status for *_, status in spans(recorder.path)]
    assert statuses == ["ok", "ok", "ok", "skipped"] * 2 + ["ok", "failed"]


def test_iterate_leaves_an_iterators_own_protocol_alone():
    class Counter:
        at = 0

        def __iter__(self):
            self.at = 0
            return self

        def __next__(self):
            self.at += 1
            return self.at

        def __len__(self):
            return 9

    with stepring.start() as recorder:
        counter = recorder.iterate(Counter())
        assert [next(counter), next(counter), len(counter)] == [1, 2, 9]
        counter.at = 6
        assert next(counter) == 7
    assert spans(recorder.path) == [("DATA", 0, "ok")] * 3


def test_a_loaders_start_up_is_part_of_the_first_wait():
    class Loader:
        def __iter__(self):
            time.sleep(0.05)
            return iter([1])

    with stepring.start() as recorder:
        for _ in range(3):  # it is only joined to a next() that follows at once
            list(recorder.iterate(Loader()))
    assert stepring.open_run().spans()["duration_ns"].max() >= 50e6
