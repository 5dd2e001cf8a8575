"""Runs a small concurrent program in every way that C++'s weak memory orders allow.

A thread is a generator function that yields `Access`es and is sent their results. Each location
keeps all its values, and each thread has a view: the oldest value of each that it may still read.
A release stores the thread's view with the value, and an acquire joins it to the reader's. Plain
accesses to one location must each be in the view of the next, or they race.

Stores take effect in the order in which they run. That is exact if a location has one writer, or
is changed only by `swap` and `add`. No load reads from a store that runs later, as in RC11.
"""

from functools import cache
from typing import NamedTuple


class Race(AssertionError):
    pass


class Access(NamedTuple):
    kind: str  # load, store, add, swap or wait; or read or write, which are plain
    location: object
    order: str = "relaxed"
    value: object = None
    expected: object = None  # by a swap, which gives whether it was made, or by a wait


class _Done(NamedTuple):
    result: object


def _join(a, b):
    return tuple(map(max, a, b))


def _with(items, index, item):
    return (*items[:index], item, *items[index + 1 :])


def _outcomes(access, at, values, view):
    """Yields each possible result, with the location's values and the thread's view after it."""
    kind, last, nothing = access.kind, len(values) - 1, (0,) * len(view)

    def after_load(index):
        seen = _with(view, at, index)
        return _join(seen, values[index][1]) if access.order == "acquire" else seen

    def store(result, value, seen, carried=nothing):
        seen = _with(seen, at, last + 1)
        carried = _join(carried, seen) if access.order == "release" else carried
        return result, (*values, (value, carried)), seen

    latest, carried = values[last]
    if kind in ("read", "write"):
        if view[at] != last:
            raise Race(f"a {kind} of {access.location} races with an earlier access")
        yield store(latest, latest, view) if kind == "read" else store(None, access.value, view)
    elif kind == "store":
        yield store(None, access.value, view)
    elif kind == "add":
        yield store(latest, latest + access.value, after_load(last), carried)
    elif kind == "swap" and latest == access.expected:
        yield store(True, access.value, after_load(last), carried)
    for index in range(view[at], last + 1):
        value = values[index][0]
        if kind == "load" or (kind == "wait" and value == access.expected):
            yield value, values, after_load(index)
        elif kind == "swap" and value != access.expected:
            yield False, values, after_load(index)


def explore(locations, threads, then=None):
    """The set of what `threads` can return. All `locations` begin as 0.

    `then` is a thread that has joined the others. It is given their results, and returns its own.
    """
    places = {location: place for place, location in enumerate(locations)}

    @cache
    def next_access(thread, arguments, history):
        running = thread(*arguments)
        try:
            access = next(running)
            for result in history:
                access = running.send(result)
        except StopIteration as end:
            return _Done(end.value)
        return access

    def steps(thread, arguments, history, view, memory):
        """One atomic access, and the plain ones after it: a race shows in any order of those."""
        access = next_access(thread, arguments, history)
        at = places[access.location]
        for result, values, seen in _outcomes(access, at, memory[at], view):
            state = (*history, result), seen, _with(memory, at, values)
            if next_access(thread, arguments, state[0])[0] in ("read", "write"):
                yield from steps(thread, arguments, *state)
            else:
                yield state

    def ends(threads, arguments, view, memory):
        first = ((((), view),) * len(threads), memory)
        seen, unexplored = {first}, [first]
        while unexplored:
            states, memory = unexplored.pop()
            results = []
            for i, (thread, (history, view)) in enumerate(zip(threads, states, strict=True)):
                if type(done := next_access(thread, arguments, history)) is _Done:
                    results.append(done.result)
                    continue
                for *state, changed in steps(thread, arguments, history, view, memory):
                    if (following := (_with(states, i, tuple(state)), changed)) not in seen:
                        seen.add(following)
                        unexplored.append(following)
            if len(results) == len(threads):
                yield tuple(results), memory

    nothing = (0,) * len(places)
    found, joined = set(), set()
    for results, memory in ends(threads, (), nothing, (((0, nothing),),) * len(places)):
        latest = tuple(((values[-1][0], nothing),) for values in memory)
        if then is None:
            found.add(results)
        elif (results, latest) not in joined:
            joined.add((results, latest))
            found |= {result for (result,), _ in ends([then], results, nothing, latest)}
    return found
