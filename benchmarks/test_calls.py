"""What each call costs the training loop."""

from benchmarks.gates import Gate, Work

# A round fills the default ring twice or more, so the flusher has to keep up within it.
EVENTS = 600_000
SPANS = EVENTS // 2


def spans_in(report):
    return {row["name"]: row["count"] for row in report["spans"]}


def test_emit(recorder, journalled, measure, clock_call):
    def loop(count):
        for step in range(count):
            recorder.emit("TICK", step)

    before = recorder.stats()["recorded"]
    done = measure(Work("emit(name, step)", loop, EVENTS), Gate(clock_call, 0.65))
    assert journalled()["events"]["recorded"] >= before + done


def test_kept_span(recorder, journalled, measure, clock_call):
    def loop(count):
        span = recorder.span("FORWARD")
        for _ in range(count):
            with span:
                pass

    done = measure(Work("with a kept span", loop, SPANS), Gate(clock_call, 1.15))
    assert spans_in(journalled()) == {"FORWARD": done}


def test_span(recorder, journalled, measure, clock_call, sdk_span):
    def loop(count):
        for step in range(count):
            with recorder.span("FORWARD", step):
                pass

    work = Work("with span(name, step)", loop, SPANS)
    done = measure(work, Gate(clock_call, 1.45), Gate(sdk_span, 1 / 220))
    assert spans_in(journalled()) == {"FORWARD": done}


def test_span_with_three_attributes(recorder, journalled, measure, clock_call):
    def loop(count):
        for step in range(count):
            with recorder.span("FORWARD", step, tokens=4096, loss=0.25, split="train"):
                pass

    done = measure(Work("span with three attributes", loop, SPANS), Gate(clock_call, 4.4))
    assert spans_in(journalled()) == {"FORWARD": done}


def test_decorated_call(recorder, journalled, measure, clock_call):
    @recorder.span("FORWARD")
    def forward(batch):
        return batch

    def loop(count):
        for batch in range(count):
            forward(batch)

    done = measure(Work("decorated call", loop, SPANS), Gate(clock_call, 3.6))
    assert spans_in(journalled()) == {"FORWARD": done}


def test_iterate_item(recorder, journalled, measure, clock_call):
    def loop(count):
        for _ in recorder.iterate(range(count)):
            pass

    done = measure(Work("iterate item", loop, SPANS), Gate(clock_call, 1.0))
    assert spans_in(journalled()) == {"DATA": done}


def test_log(recorder, journalled, measure, clock_call):
    def loop(count):
        for _ in range(count):
            recorder.log(samples=8, tokens=4096, loss=0.25)

    measure(Work("log with three numbers", loop, SPANS), Gate(clock_call, 4.4))
    assert journalled()["readings"]["loss"]["last"] == 0.25
