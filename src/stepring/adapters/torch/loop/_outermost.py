"""Sees a loop's own calls of modules begin and return, at no cost to the calls inside them.

Any global hook slows every module's call, so ours is out of the table while a call is under way.
A hook on the module would change how it pickles and which kernels it takes. So the return is seen
as the release of a token that is left among the locals of PyTorch's frame for the call.
"""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from time import monotonic_ns
from types import FrameType
from typing import Any

_KEY = -0x57E9  # in PyTorch's tables of hooks, whose own keys count up from 0


class Outermost:
    def __init__(self, table: dict[int, Any], hook: Callable[..., object]) -> None:
        self.watch = partial(table.__setitem__, _KEY, hook)
        self.unwatch = partial(table.pop, _KEY, None)
        self.returned = [0]  # when the latest call did, or 0 while it is under way
        self._token: object = None  # a weak reference, whose callback goes when it does
        self.on_return = self.and_then(int)

    def and_then(self, action: Callable[[], object]) -> Callable[[Any], object]:
        """What to do at a return. It runs no Python, where an interrupt would be swallowed."""
        stamps = map(self.returned.__setitem__, repeat(0), _calls(monotonic_ns))
        return partial(next, zip(stamps, _calls(self.watch), _calls(action), strict=False))

    def enter(self, frame: FrameType, on_return: Callable[[Any], object]) -> None:
        self.returned[0] = 0
        token: set[None] = set()
        self._token = weakref.ref(token, on_return)
        frame.f_locals["stepring_token"] = token
        self.unwatch()

    def leave(self) -> int:
        """When the call returned. Now, if it has not, or if something keeps its frame alive."""
        self._token = None
        return self.returned[0] or monotonic_ns()


def _calls(function: Callable[[], object]) -> Iterator[Any]:
    return iter(function, NotImplemented)
