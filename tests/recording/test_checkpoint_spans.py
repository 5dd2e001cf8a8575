"""Checkpoints that go on in the background."""

import concurrent.futures
import threading

import stepring
from support.journal import spans


def test_a_checkpoints_background_part_has_its_futures_outcome():
    slow, failing, done = (concurrent.futures.Future() for _ in range(3))
    done.set_result(None)
    with stepring.start() as recorder:
        for step, future in enumerate((slow, failing, done, concurrent.futures.Future())):
            with recorder.span("BATCH"), recorder.checkpoint(step) as saving:
                saving.until(future)
        with recorder.checkpoint():
            pass
        failing.set_exception(OSError("disk full"))
        finisher = threading.Thread(target=slow.set_result, args=(None,))
        finisher.start()
        finisher.join()
    recorded = spans(recorder.path)
    assert [span[1:] for span in recorded if span[0] == "CHECKPOINT_ASYNC"] == [
        *((0, "ok"), (1, "failed"), (2, "ok"), (3, "aborted")),
    ]
    assert [span[1:] for span in recorded if span[0] == "CHECKPOINT"] == [
        (step, "ok") for step in (0, 1, 2, 3, 3)
    ]


def test_an_async_end_with_no_step_ends_the_oldest_checkpoint():
    with stepring.start() as recorder:
        for step in (5, 6):
            recorder.emit("CHECKPOINT_START", step)
            recorder.emit("CHECKPOINT_SYNC_END")
        recorder.emit("CHECKPOINT_ASYNC_END")
    assert [span for span in spans(recorder.path) if "ASYNC" in span[0]] == [
        ("CHECKPOINT_ASYNC", 5, "ok")
    ]
