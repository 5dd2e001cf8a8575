"""The fetches and calls that a loop is seen to make. Times are `monotonic_ns()`."""

import weakref
from dataclasses import dataclass

from stepring.adapters.torch.loop._modules import Model
from stepring.recording import PassBase


class Pass(PassBase):
    """One pass over a loader."""

    def __init__(self, iterator: object, began: int = 0) -> None:
        self.iterator, self.began = weakref.ref(iterator), began
        self.batch, self.in_step = -1, True
        self.called_in = False  # a module has been called while it went on
        self.used = 0  # the items that evaluation was seen to take
        self.last_used = -1

    def is_over(self) -> bool:
        return self.exhausted or self.iterator() is None

    def is_glimpse(self) -> bool:
        """As in `next(iter(loader))`, which may as well be training's own way to fetch."""
        return self.items == 1 and not self.exhausted

    def is_spent(self) -> bool:
        """Whether it is over, and never fed training."""
        return not self.feeds and self.is_over()


@dataclass(slots=True, eq=False)
class Fetch:
    start: int
    end: int
    source: Pass
    got: bool
    grad: bool


@dataclass(slots=True, eq=False)
class Streak:
    """One model's calls on one source since the last batch."""

    source: Pass | None
    item: int
    count: int = 0
    reads_on: bool = False  # it went on to another item, with no backward pass


@dataclass(slots=True, eq=False)
class Call:
    start: int
    end: int
    model: Model | None
    grad: bool  # it may feed a backward pass
    training: bool
    source: Pass | None  # of the latest fetch, unless a batch has taken that
    item: int  # how many fetches there had been
    node: int  # the number of autograd's next node
    streak: Streak
    size: int  # of its input


Act = Fetch | Call
