"""Holds the C++ encoder to the official decoder, for whatever the public interface can record."""

import itertools
import struct

from hypothesis import example, given, settings
from hypothesis import strategies as st

import stepring
from stepring.config._destinations import resolve_destinations
from stepring.otlp._delivery import send_run
from support.collector import Collector

STATUS_ERROR = 2
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
run_numbers = itertools.count()

characters = st.characters(exclude_categories=["Cs"])
# The brackets keep clear of names with a meaning, and of the _START and _END suffixes.
names = st.text(characters, max_size=40).map("<{}>".format)
steps = st.integers(0, 2**40 - 2)
values = st.one_of(
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(),
    st.text(characters, max_size=50),
    # Near 128 bytes, each enclosing length prefix in turn grows by a byte.
    st.integers(0, 200).map("x".__mul__),
)
events = st.tuples(names, steps, st.dictionaries(names, values, max_size=8))

any_text = st.one_of(
    st.text(st.characters(exclude_categories=())),
    st.builds(
        lambda pad, character, count: "x" * pad + character * count,
        st.integers(0, 3),
        st.sampled_from("é€😀\ud800"),
        st.sampled_from([70, 5000]),
    ),
)
any_value = st.one_of(any_text, st.integers(), st.none(), st.binary(), st.lists(st.integers()))


def exported(record):
    """Run `record(recorder)`, and return the collector that has decoded the run."""
    options = {"exporters": [], "flusher": "inline", "on_full": "wait"}
    with stepring.start(run=f"run{next(run_numbers)}", **options) as recorder:
        record(recorder)
    with Collector() as collector:
        destinations = resolve_destinations(collector.endpoint, None, {})
        totals = send_run(str(recorder.path), destinations, lambda *_: None)
    assert totals == (len(collector.logs) + len(collector.spans), 0, "")
    for request in collector.requests:
        size = request.message.ByteSize()
        request.message.DiscardUnknownFields()
        assert request.message.ByteSize() == size, "a field has a wrong number or wire type"
    return collector


def exact(attributes):
    """Tells 1 from 1.0 and True, and 0.0 from -0.0, and lets NaN equal itself."""
    return {
        key: struct.pack("d", value) if isinstance(value, float) else (type(value), value)
        for key, value in attributes.items()
        if key.startswith("<")
    }


def seen(items):
    return [
        (item.name, item.attributes["stepring.step"], exact(item.attributes))
        for item in items
        if item.name.startswith("<")
    ]


@seeded
@given(st.lists(events, min_size=1, max_size=10))
@example([("<>", 0, {"<a>": 0, "<b>": False, "<c>": "", "<d>": -0.0, "<e>": -(2**63)})])
@example([("<long>", 1, {"<a>": "x" * 8000, "<b>": "y" * 7000})])
def test_events_decode_to_what_was_recorded(recorded):
    def record(recorder):
        for name, step, attributes in recorded:
            recorder.emit(name, step, **attributes)

    logs = exported(record).logs
    assert seen(logs) == [(name, step, exact(attributes)) for name, step, attributes in recorded]
    for log in logs:
        assert log.body == log.event_name
        assert log.time_unix_nano > 0
        assert log.observed_time_unix_nano > 0


@seeded
@given(st.lists(events, min_size=1, max_size=6), st.booleans(), st.booleans())
def test_nested_spans_decode_to_what_was_recorded(recorded, one_step, fails):
    if one_step:
        recorded = [(name, recorded[0][1], attributes) for name, _, attributes in recorded]

    def nest(recorder, remaining):
        name, step, attributes = remaining[0]
        with recorder.span(name, step, **attributes):
            if remaining[1:]:
                nest(recorder, remaining[1:])
            elif fails:
                raise LookupError

    def record(recorder):
        try:
            nest(recorder, recorded)
        except LookupError:
            assert fails

    spans = exported(record).spans[::-1]  # the outermost ends last
    assert seen(spans) == [(name, step, exact(attributes)) for name, step, attributes in recorded]
    assert [span.status.code == STATUS_ERROR for span in spans] == [fails] * len(spans)
    for parent, child in itertools.pairwise(spans):
        links = [(link.trace_id, link.span_id) for link in child.links]
        if child.attributes["stepring.step"] == parent.attributes["stepring.step"]:
            assert (child.trace_id, child.parent_span_id) == (parent.trace_id, parent.span_id)
            assert links == []
        else:
            assert child.trace_id != parent.trace_id
            assert child.parent_span_id == b""
            assert links == [(parent.trace_id, parent.span_id)]


@seeded
@given(any_text, st.integers(), st.dictionaries(any_text, any_value, max_size=4))
@example("\ud800", -1, {"\udfff": "\ud800", "stepring.step": "mine", "global_step": 2**64})
def test_bad_names_steps_and_attributes_spoil_no_request(name, step, attributes):
    attributes.pop("step", None)

    def record(recorder):
        with recorder.span(name, step, **attributes):
            recorder.emit(name, step, **attributes)
        recorder.emit("AFTER")

    collector = exported(record)
    assert [log.name for log in collector.logs][-2:] == ["AFTER", "PROCESS_END"]
    for item in collector.logs + collector.spans:
        assert item.name
        assert all(item.attributes)  # which also requires the keys to be unique


def test_a_span_keeps_its_name_and_attributes_at_each_size_where_the_encoding_changes():
    wanted = [
        ("<" + "abcdefghijklmnopq"[:size], dict.fromkeys("abcd", "x" * (4000 + 5 * size)))
        for size in range(18)
    ]

    def record(recorder):
        for name, texts in wanted:
            recorder.emit(f"{name}_START", 1, a=texts["a"], b=texts["b"])
            recorder.emit(f"{name}_END", 1, c=texts["c"], d=texts["d"])

    spans = exported(record).spans
    assert [(s.name, {key: s.attributes[key] for key in "abcd"}) for s in spans] == wanted
