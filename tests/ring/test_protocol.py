"""A small model of csrc/ring/, run in every way that weak memory allows.

The steps are written out here, and the memory order of each is read from the C++ source.
"""

import re
from pathlib import Path

import pytest

from support.weak_memory import Access, Race, explore

RING = Path(__file__).parents[2] / "csrc/ring"
SITES = {
    "publish": ("writer.h", "head_->store("),
    "first look": ("reader.cpp", "settled[lane] = header().heads[lane].position.load("),
    "second look": ("reader.cpp", "head = header().heads[lane].position.load("),
    "free": ("reader.cpp", "tails[lane].position.store("),
    "see tail": ("writer.cpp", "tails[owner].position.load("),
    "count release": ("reader.cpp", "releases.fetch_add("),
    "see releases": ("writer.cpp", "releases.load("),
    "publish names": ("writer.cpp", "names_size.store("),
    "see names": ("reader.cpp", "names_size.load("),
    "see tag": ("writer.cpp", "old = layout_.tags[block].load("),
    "claim": ("writer.cpp", "tags[block].compare_exchange_strong("),
    "find block": ("reader.cpp", "tags[block].load("),
}
SLOTS = 2  # of a block. A record takes one or two.
PADDING = "padding"


def order_in_source(file, call):
    (order,) = re.findall(re.escape(call) + r"[^;]*?memory_order_(\w+)", (RING / file).read_text())
    return order


ORDERS = {site: order_in_source(*place) for site, place in SITES.items()}


class Ring:
    """A lane's state is (position, block, the releases at which it last found the ring full)."""

    NEW_LANE = (0, None, None)

    def __init__(self, orders, lanes, blocks):
        self.orders, self.lanes, self.blocks = orders, range(lanes), range(blocks)
        self.locations = [
            *("releases", "names_size", "name", "gil"),
            *((cursor, lane) for cursor in ("head", "tail") for lane in self.lanes),
            *((block, part) for block in self.blocks for part in ("tag", *range(SLOTS))),
        ]

    def atomic(self, site, kind, location, *values):
        return Access(kind, location, self.orders[site], *values)

    def try_claim(self, block, tag):
        if old := (yield self.atomic("see tag", "load", (block, "tag"))):
            owner, start = old
            if (yield self.atomic("see tail", "load", ("tail", owner))) < start + SLOTS:
                return False
        return (yield self.atomic("claim", "swap", (block, "tag"), tag, old))

    def write(self, lane, state, time, size, named=False):
        """Writer::write. Returns the lane's state, and whether there was room."""
        position, block, full_at = state
        if (unused := -position % SLOTS) < size:
            releases = yield self.atomic("see releases", "load", "releases")
            for candidate in self.blocks if releases != full_at else ():
                if (yield from self.try_claim(candidate, (lane, position + unused))):
                    break
            else:
                return (position, block, releases), False
            if unused:
                yield Access("write", (block, position % SLOTS), value=PADDING)
            position, block = position + unused, candidate
        yield Access("write", (block, position % SLOTS), value=(time, size, named))
        yield self.atomic("publish", "store", ("head", lane), position + size)
        return (position + size, block, full_at), True

    def define_name(self):
        yield Access("write", "name", value="defined")
        yield self.atomic("publish names", "store", "names_size", 1)

    def peek(self, lane, tail, head):
        """Reader::peek. Returns the position of the lane's next record, and that or None."""
        while tail != head:
            tag = (lane, tail - tail % SLOTS)
            for block in self.blocks:
                if (yield self.atomic("find block", "load", (block, "tag"))) == tag:
                    break
            else:
                raise AssertionError("a published block was not found")
            if (record := (yield Access("read", (block, tail % SLOTS)))) != PADDING:
                return tail, record
            tail += -tail % SLOTS
        return tail, None

    def drain(self, tails, times):
        """Reader::read, and then release. Returns the tails, and `times` with those it read."""
        tails, settled, heads, records = list(tails), {}, {}, {}
        for lane in self.lanes:
            settled[lane] = yield self.atomic("first look", "load", ("head", lane))
        for lane in self.lanes:
            heads[lane] = yield self.atomic("second look", "load", ("head", lane))
            tails[lane], records[lane] = yield from self.peek(lane, tails[lane], heads[lane])
        knows_name = yield self.atomic("see names", "load", "names_size")
        if knows_name:
            assert (yield Access("read", "name")) == "defined"
        while unread := [lane for lane in self.lanes if records[lane]]:
            lane = min(unread, key=records.get)
            if tails[lane] >= settled[lane]:
                break
            time, size, named = records[lane]
            assert knows_name or not named, "an event came before its name"
            times += (time,)
            tails[lane], records[lane] = yield from self.peek(lane, tails[lane] + size, heads[lane])
        for lane in self.lanes:
            yield self.atomic("free", "store", ("tail", lane), tails[lane])
        yield self.atomic("count release", "add", "releases", 1)
        return tuple(tails), times

    def writer(self, lane, *records):
        def thread():
            state, kept = self.NEW_LANE, ()
            for time, size in records:
                state, written = yield from self.write(lane, state, time, size)
                kept += (time,) * written
            return state, kept

        return thread

    def flusher(self):
        return (yield from self.drain([0 for _ in self.lanes], ()))


def lanes_that_compete_for_blocks_lose_and_repeat_nothing(orders):
    ring = Ring(orders, lanes=2, blocks=2)

    def at_last(first, second, flushed):
        _, times = yield from ring.drain(*flushed)
        assert sorted(times) == sorted(first[1] + second[1])
        for _, kept in (first, second):
            assert tuple(time for time in times if time in kept) == kept
        return len(times)

    writers = ring.writer(0, (1, 1), (2, 2)), ring.writer(1, (3, 2), (4, 1))
    counts = explore(ring.locations, [*writers, ring.flusher], at_last)
    assert max(counts) == 4  # the last two need blocks to be used again


def events_of_threads_that_take_turns_come_in_order_and_with_their_names(orders):
    ring = Ring(orders, lanes=2, blocks=2)

    def first():
        yield from ring.write(0, ring.NEW_LANE, 1, 1)
        yield Access("store", "gil", "release", 1)

    def second():
        yield Access("wait", "gil", "acquire", expected=1)
        yield from ring.define_name()
        yield from ring.write(1, ring.NEW_LANE, 2, 1, named=True)

    read = {times for _, _, (_, times) in explore(ring.locations, [first, second, ring.flusher])}
    assert read == {(), (1,), (1, 2)}


def a_ring_that_was_drained_is_not_taken_for_full(orders):
    ring = Ring(orders, lanes=1, blocks=1)

    def at_last(written, flushed):
        (state, kept), (_, times) = written, flushed
        _, had_room = yield from ring.write(0, state, 3, 2)
        assert had_room == (times == kept)
        return had_room

    threads = [ring.writer(0, (1, 2), (2, 2)), ring.flusher]
    assert explore(ring.locations, threads, at_last) == {False, True}


PROPERTIES = (
    a_ring_that_was_drained_is_not_taken_for_full,
    events_of_threads_that_take_turns_come_in_order_and_with_their_names,
    lanes_that_compete_for_blocks_lose_and_repeat_nothing,
)


def check(orders):
    for holds in PROPERTIES:
        holds(orders)


def test_the_protocol_holds_with_the_orders_in_the_source():
    check(ORDERS)


@pytest.mark.parametrize("site", [site for site, order in ORDERS.items() if order != "relaxed"])
def test_it_breaks_if_any_order_is_weaker(site):
    with pytest.raises(AssertionError):
        check(ORDERS | {site: "relaxed"})


def thread_of(*accesses):
    def thread():
        results = []
        for access in accesses:
            results.append((yield access))
        return tuple(result for result in results if result is not None)

    return thread


@pytest.mark.parametrize(
    ("store", "load", "stale"),
    [("release", "acquire", False), ("relaxed", "acquire", True), ("release", "relaxed", True)],
)
def test_the_explorer_passes_a_message_only_from_a_release_to_an_acquire(store, load, stale):
    sender = thread_of(Access("store", "data", value=1), Access("store", "flag", store, 1))
    receiver = thread_of(Access("load", "flag", load), Access("load", "data"))
    seen = {received for _, received in explore(["data", "flag"], [sender, receiver])}
    assert seen == {(0, 0), (0, 1), (1, 1)} | ({(1, 0)} if stale else set())


def test_the_explorer_buffers_stores_and_finds_a_race():
    threads = [
        thread_of(Access("store", mine, "release", 1), Access("load", other, "acquire"))
        for mine, other in ("xy", "yx")
    ]
    assert ((0,), (0,)) in explore("xy", threads)
    with pytest.raises(Race):
        explore("x", [thread_of(Access("write", "x", value=1)), thread_of(Access("read", "x"))])
